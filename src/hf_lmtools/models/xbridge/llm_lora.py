"""The bridge's own LoRA on the LLM. It works in a view, so the LLM itself stays bare for the other routes."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ...nn.placement import execution_device, is_spread
from ...nn.pretrained import import_peft
from ...nn.views import with_module, with_modules

DEFAULTS = {"r": 16, "lora_alpha": 16, "target_modules": "all-linear"}
UNSUPPORTED = ("modules_to_save", "bias", "trainable_token_indices", "layer_replication", "target_parameters")


def lora_config(settings: dict[str, Any]) -> Any:
    """Refuses what would train or change the LLM's own weights."""
    changes_weights = str(settings.get("init_lora_weights", True)) not in ("True", "False", "gaussian")
    if refused := [name for name in UNSUPPORTED if name in settings] + ["init_lora_weights"] * changes_weights:
        raise ValueError(f"The LoRA setting {refused[0]!r} would change the frozen LLM itself. Leave it out.")
    try:
        return import_peft().LoraConfig(**settings)
    except TypeError as error:
        raise ValueError(f"{error}. The LoRA settings are the fields of PEFT's LoraConfig.") from None


class LLMLora(nn.ModuleList):
    """Holds the adapter's weights, in fp32, and beside them PEFT's layers, which hold the LLM's weights too."""

    def __init__(self, llm: PreTrainedModel, settings: dict[str, Any]) -> None:
        view = with_modules(llm, {name: module for name, module in llm.named_modules() if not module._modules})
        import_peft().inject_adapter_in_model(lora_config(settings), view)
        layers: dict[str, Any] = {name: module for name, module in view.named_modules() if hasattr(module, "lora_A")}
        own = (
            {name: child for name, child in layer.named_children() if name != "base_layer"} for layer in layers.values()
        )
        super().__init__(nn.ModuleDict(parts).float() for parts in own)
        self.layers = layers
        for parts, layer in zip(self, layers.values(), strict=True) if is_spread(llm) else ():
            # Beside an offloaded weight, PEFT leaves its own empty too.
            parts.to_empty(device=execution_device(layer.base_layer))
            for child in (each for each in parts.modules() if isinstance(each, nn.Linear)):
                child.reset_parameters()
            layer.reset_lora_parameters("default", settings.get("init_lora_weights", True))

    def applied_to(self, llm: PreTrainedModel) -> PreTrainedModel:
        layers = {
            name: with_module(layer, "base_layer", llm.get_submodule(name)) for name, layer in self.layers.items()
        }
        return with_modules(llm, layers)
