"""Holds the fast decoding loops of a bridge's LLM and of its translator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import DynamicCache, PreTrainedModel

from ..models.common.modules import body_of
from ..models.common.padding import additive_mask, pad_right
from ..models.xbridge.executor import LLMInput
from .decoding import ShrinkingDecoding
from .kv_cache import DecodeRunner, keep_rows
from .packing import Packing, shared_length, unread_mask, with_stack

# Larger activations leave a CPU's cache, and the allocator hands them back to the system after each layer.
CPU_GROUP_TOKENS, MIN_GROUP_OVER_SHARED = 1024, 16
Tap = Callable[[PreTrainedModel, Callable[[Tensor], None]], RemovableHandle]


class LLMDecoding(ShrinkingDecoding):
    """Prefills the prompts packed, with their shared prefix only once, and keeps the states that chose each token.

    Args:
        llm: what runs the decoding steps, which may be a compiled view of the model that prefills.
        tap: hands over the wanted layer's states in each forward pass.
    """

    def __init__(self, llm: PreTrainedModel, inputs: LLMInput, tap: Tap, keeps_states: bool) -> None:
        self.llm, self.tap, self.keeps_states = llm, tap, keeps_states
        self.inputs = LLMInput(*(pad_right(each, inputs.mask) for each in inputs._replace(mask=inputs.mask.bool())))
        self._states: list[tuple[Tensor, Tensor]] = []

    def start(self, model: PreTrainedModel, input_ids: Tensor, model_inputs: dict[str, Any]) -> Tensor:
        running, embeds = torch.arange(len(input_ids), device=input_ids.device), self.inputs.embeds
        prompts = running // (len(input_ids) // len(embeds))  # `num_return_sequences` repeats them.
        cache = _joined([self._prefill(model, group) for group in self._groups()])
        if len(prompts) > len(embeds):
            cache.batch_select_indices(prompts)
        visible, llm, tap = self.inputs.mask[prompts, 1:], self.llm, self.tap

        def forward(embeds: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
            mask, positions = additive_mask(seen[:, None, None], embeds.dtype), seen.sum(1, keepdim=True) - 1
            states: list[Tensor] = []
            with tap(llm, states.append):
                output = llm(
                    inputs_embeds=embeds, attention_mask=mask, position_ids=positions, cache=cache, use_cache=True
                )
            return output.logits[:, -1], states[0][:, -1]

        self.runner = DecodeRunner(forward, cache, visible, model)
        return self._advance(embeds[prompts, visible.sum(1)][:, None], running)

    def step(self, model: PreTrainedModel, tokens: Tensor, running: Tensor) -> Tensor:
        return self._advance(model.get_input_embeddings()(tokens), running)

    def shrink(self, kept: Tensor) -> None:
        self.runner.shrink(kept)

    def states(self) -> Tensor:
        """Returns the states that chose each token, `(rows, seq, hidden)`. Those past a row's length mean nothing."""
        first = self._states[0][1]
        states = first.new_zeros(len(first), len(self._states), first.shape[-1])
        for step, (running, seen) in enumerate(self._states):
            states[running, step] = seen
        return states

    def _groups(self) -> list[LLMInput]:
        """Returns the prompts to prefill at once. Each group computes the shared prefix anew."""
        inputs, count = self.inputs, 1
        if inputs.ids.is_cpu:
            shared = shared_length(*inputs[1:])
            count = max(int(inputs.mask[:, shared:].sum()) // max(CPU_GROUP_TOKENS, MIN_GROUP_OVER_SHARED * shared), 1)
        return [LLMInput(*group) for group in zip(*(each.chunk(count) for each in inputs), strict=True)]

    def _prefill(self, model: PreTrainedModel, group: LLMInput) -> DynamicCache:
        """Returns the KV cache in rows, without each prompt's last token, which the first step reads again."""
        packing, cache = Packing.of(group.mask, True, shared_length(*group[1:])), DynamicCache()
        body_of(model)(**packing.model_inputs(group.embeds), cache=cache, use_cache=True)
        tokens = packing.to_grid[:, :-1]
        for layer in cache.layers:
            layer.keys, layer.values = (states[0][:, tokens].transpose(0, 1) for states in (layer.keys, layer.values))
        return cache

    def _advance(self, embeds: Tensor, running: Tensor) -> Tensor:
        logits, states = self.runner(embeds)
        if self.keeps_states:
            self._states.append((running, states.clone()))
        return logits


def _joined(caches: list[DynamicCache]) -> DynamicCache:
    """Returns the first cache with the others' rows added."""
    for layers in zip(*(cache.layers for cache in caches), strict=True) if len(caches) > 1 else ():
        layers[0].keys = torch.cat([layer.keys for layer in layers])
        layers[0].values = torch.cat([layer.values for layer in layers])
    return caches[0]


class TranslatorDecoding(ShrinkingDecoding):
    """Works with any encoder-decoder model, over its stock KV cache."""

    def start(self, model: PreTrainedModel, input_ids: Tensor, model_inputs: dict[str, Any]) -> Tensor:
        self.memory, self.mask = model_inputs["encoder_outputs"][0], model_inputs["attention_mask"]
        self.cache = model_inputs["cache"]
        return self._read(model, input_ids, attention_mask=self.mask)

    def step(self, model: PreTrainedModel, tokens: Tensor, running: Tensor) -> Tensor:
        return self._read(model, tokens, attention_mask=self.mask)

    def shrink(self, kept: Tensor) -> None:
        self.cache.batch_select_indices(kept)
        self.memory, self.mask = self.memory[kept], self.mask[kept]

    def _read(self, model: PreTrainedModel, tokens: Tensor, **masks: Tensor) -> Tensor:
        inputs = {"encoder_outputs": (self.memory,), "decoder_input_ids": tokens, **masks}
        return model(**inputs, cache=self.cache, use_cache=True).logits[:, -1]


class StackDecoding(TranslatorDecoding):
    """Runs only the decoder's layers through a `DecodeRunner`, since its positions read the length on the host."""

    def start(self, model: PreTrainedModel, input_ids: Tensor, model_inputs: dict[str, Any]) -> Tensor:
        logits, layers, cache = super().start(model, input_ids, model_inputs), model.get_decoder().layers, self.cache

        def forward(hidden: Tensor, seen: Tensor, memory: Tensor, memory_mask: Tensor) -> Tensor:
            mask = additive_mask(seen[:, None, None], hidden.dtype)
            memory_mask = additive_mask(memory_mask[:, None, None].bool(), hidden.dtype)
            for layer in layers:
                hidden = layer(hidden, mask, memory, encoder_attention_mask=memory_mask, cache=cache)
            return hidden

        visible = torch.ones_like(input_ids, dtype=torch.bool)
        self.runner = DecodeRunner(forward, cache.self_attention_cache, visible, model, self.memory, self.mask)
        self.model: nn.Module = with_stack(model, "model.decoder.layers", self.runner)
        return logits

    def step(self, model: PreTrainedModel, tokens: Tensor, running: Tensor) -> Tensor:
        unread = unread_mask(self.memory)
        return self._read(self.model, tokens, attention_mask=unread, decoder_attention_mask=unread)

    def shrink(self, kept: Tensor) -> None:
        keep_rows(self.cache.cross_attention_cache.layers, kept)
        self.runner.shrink(kept)
        self.memory, self.mask = self.runner.row_inputs
