"""Lets a model see PEFT's adapters arrive, and keeps a merge from changing a tied table on its other side too."""

from collections import Counter
from typing import Any

from torch import nn
from transformers import PreTrainedModel


class Adaptable(PreTrainedModel):
    @property
    def has_adapter(self) -> bool:
        return "peft_config" in self.__dict__

    @property
    def peft_config(self) -> dict[str, Any]:
        """PEFT sets this once it has wrapped the modules, and deletes it when it unwraps them."""
        if not self.has_adapter:
            raise AttributeError("peft_config")
        return self.__dict__["peft_config"]

    @peft_config.setter
    def peft_config(self, configs: dict[str, Any]) -> None:
        self.__dict__["peft_config"] = configs
        self._adapter_added()

    @peft_config.deleter
    def peft_config(self) -> None:
        del self.__dict__["peft_config"]

    def _adapter_added(self) -> None:
        """Gives each adapted layer that shares its weight a copy of its own, for the adapter to be merged into."""
        uses = Counter(weight for _, weight in self.named_parameters(remove_duplicate=False))
        for layer in [module.base_layer for module in self.modules() if hasattr(module, "base_layer")]:
            if isinstance(layer, nn.Linear | nn.Embedding) and uses[layer.weight] > 1:
                uses[layer.weight] -= 1
                layer.weight = nn.Parameter(layer.weight.detach().clone(), layer.weight.requires_grad)
