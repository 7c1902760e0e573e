"""The fast decoding loops of the LLM and of the translator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import DynamicCache, PreTrainedModel

from ...nn.decoding import ShrinkingDecoding
from .llm import body_of
from .packing import Packing, Rows


class LLMDecoding(ShrinkingDecoding):
    """Reads the prompts packed, and their shared start only once.

    Args:
        rows: the prompts.
        embeds: their embeddings.
        on_step: gets the rows still running, before each forward pass that predicts their next token.
    """

    def __init__(self, rows: Rows, embeds: Tensor, on_step: Callable[[Tensor], None]) -> None:
        self.rows, self.embeds, self.on_step = rows, embeds, on_step

    def start(self, model: PreTrainedModel, input_ids: Tensor, model_inputs: dict[str, Any]) -> Tensor:
        packing, self.cache = Packing.of(self.rows), DynamicCache()
        body_of(model)(**packing.model_inputs(self.embeds), cache=self.cache, use_cache=True)

        # The packed cache is spread into rows without their last tokens, which the first step reads again.
        running = torch.arange(len(input_ids), device=input_ids.device)
        prompts = running // (len(input_ids) // len(self.embeds))  # `num_return_sequences` repeats them
        tokens = packing.to_grid[prompts, :-1]
        for layer in self.cache.layers:
            layer.keys, layer.values = (states[0][:, tokens].transpose(0, 1) for states in (layer.keys, layer.values))
        self.visible = self.rows.mask[prompts, 1:]
        return self._advance(model, running, inputs_embeds=self.embeds[prompts, self.visible.sum(1)][:, None])

    def step(self, model: PreTrainedModel, tokens: Tensor, running: Tensor) -> Tensor:
        return self._advance(model, running, input_ids=tokens)

    def shrink(self, kept: Tensor) -> None:
        self.cache.batch_select_indices(kept)
        self.visible = self.visible[kept]

    def _advance(self, model: PreTrainedModel, running: Tensor, **token: Tensor) -> Tensor:
        self.on_step(running)
        positions, self.visible = self.visible.sum(1, keepdim=True), F.pad(self.visible, (0, 1), value=True)
        mask = self.visible[:, None, None]
        return model(**token, attention_mask=mask, position_ids=positions, cache=self.cache, use_cache=True).logits[
            :, -1
        ]


class TranslatorDecoding(ShrinkingDecoding):
    def start(self, model: PreTrainedModel, input_ids: Tensor, model_inputs: dict[str, Any]) -> Tensor:
        self.memory, self.mask = model_inputs["encoder_outputs"][0], model_inputs["attention_mask"]
        self.cache = model_inputs["cache"]
        return self.step(model, input_ids)

    def step(self, model: PreTrainedModel, tokens: Tensor, running: Tensor | None = None) -> Tensor:
        inputs = {"encoder_outputs": (self.memory,), "attention_mask": self.mask, "decoder_input_ids": tokens}
        return model(**inputs, cache=self.cache, use_cache=True).logits[:, -1]

    def shrink(self, kept: Tensor) -> None:
        self.cache.batch_select_indices(kept)
        self.memory, self.mask = self.memory[kept], self.mask[kept]
