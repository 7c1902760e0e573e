"""The fast decoding loops of the LLM and of the translator."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from ...nn.attention import additive_mask, stored_keys
from ...nn.decoding import ShrinkingDecoding
from ...nn.steps import Steps, keep_rows
from .llm import LLMRunner, body_of
from .packing import Packing, Rows, unread_mask
from .stacks import with_stack


class LLMDecoding(ShrinkingDecoding):
    """Reads the prompts packed, and their shared start only once.

    Args:
        rows: the prompts.
        embeds: their embeddings.
        keep_states: whether `states` will be asked for.
    """

    def __init__(self, runner: LLMRunner, rows: Rows, embeds: Tensor, keep_states: bool) -> None:
        self.runner, self.rows, self.embeds, self.keep_states = runner, rows, embeds, keep_states
        self._states: list[tuple[Tensor, Tensor]] = []

    def start(self, model: PreTrainedModel, input_ids: Tensor, model_inputs: dict[str, Any]) -> Tensor:
        running = torch.arange(len(input_ids), device=input_ids.device)
        prompts = running // (len(input_ids) // len(self.embeds))  # `num_return_sequences` repeats them
        cache = _joined([self._read_prompts(model, group) for group in self.rows.groups()])
        if len(prompts) > len(self.embeds):
            cache.batch_select_indices(prompts)
        visible = self.rows.mask[prompts, 1:]
        llm, runner = self.runner.for_decoding(model), self.runner

        def forward(embeds: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
            mask, positions = additive_mask(seen[:, None, None], embeds.dtype), seen.sum(1, keepdim=True) - 1
            states: list[Tensor] = []
            with runner.tap(llm, states.append):
                output = llm(
                    inputs_embeds=embeds, attention_mask=mask, position_ids=positions, cache=cache, use_cache=True
                )
            return output.logits[:, -1], states[0][:, -1]

        self.steps = Steps(forward, cache, visible, model)
        return self._advance(self.embeds[prompts, visible.sum(1)][:, None], running)

    def step(self, model: PreTrainedModel, tokens: Tensor, running: Tensor) -> Tensor:
        return self._advance(model.get_input_embeddings()(tokens), running)

    def shrink(self, kept: Tensor) -> None:
        self.steps.shrink(kept)

    def states(self) -> Tensor:
        """The states that chose each token, `(rows, seq, hidden)`. Those past a row's length mean nothing."""
        first = self._states[0][1]
        states = first.new_zeros(len(first), len(self._states), first.shape[-1])
        for step, (running, seen) in enumerate(self._states):
            states[running, step] = seen
        return states

    def _read_prompts(self, model: PreTrainedModel, group: slice) -> DynamicCache:
        """Their cache in rows, without their last tokens, which the first step reads again."""
        packing, cache = Packing.of(self.rows[group]), DynamicCache()
        body_of(model)(**packing.model_inputs(self.embeds[group]), cache=cache, use_cache=True)
        tokens = packing.to_grid[:, :-1]
        for layer in cache.layers:
            layer.keys, layer.values = (states[0][:, tokens].transpose(0, 1) for states in (layer.keys, layer.values))
        return cache

    def _advance(self, embeds: Tensor, running: Tensor) -> Tensor:
        self.runner.count_decoding_step(embeds)
        logits, states = self.steps(embeds)
        if self.keep_states:
            self._states.append((running, states.clone()))
        return logits


def _joined(caches: list[DynamicCache]) -> DynamicCache:
    """The first, with the others' rows added."""
    for layers in zip(*(cache.layers for cache in caches), strict=True) if len(caches) > 1 else ():
        layers[0].keys = torch.cat([layer.keys for layer in layers])
        layers[0].values = torch.cat([layer.values for layer in layers])
    return caches[0]


class TranslatorDecoding(ShrinkingDecoding):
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
    """Runs the decoder's layers as `Steps`. Its positions stay outside, since they read the length on the host."""

    def start(self, model: PreTrainedModel, input_ids: Tensor, model_inputs: dict[str, Any]) -> Tensor:
        logits, layers, cache = super().start(model, input_ids, model_inputs), model.get_decoder().layers, self.cache
        for layer in cache.cross_attention_cache.layers:
            layer.keys = stored_keys(layer.keys)

        def forward(hidden: Tensor, seen: Tensor, memory: Tensor, memory_mask: Tensor) -> Tensor:
            mask = additive_mask(seen[:, None, None], hidden.dtype)
            memory_mask = additive_mask(memory_mask[:, None, None].bool(), hidden.dtype)
            for layer in layers:
                hidden = layer(hidden, mask, memory, encoder_attention_mask=memory_mask, cache=cache)
            return hidden

        visible = torch.ones_like(input_ids, dtype=torch.bool)
        self.steps = Steps(forward, cache.self_attention_cache, visible, model, self.memory, self.mask)
        self.model: nn.Module = with_stack(model, "model.decoder.layers", self.steps)
        return logits

    def step(self, model: PreTrainedModel, tokens: Tensor, running: Tensor) -> Tensor:
        unread = unread_mask(self.memory)
        return self._read(self.model, tokens, attention_mask=unread, decoder_attention_mask=unread)

    def shrink(self, kept: Tensor) -> None:
        keep_rows(self.cache.cross_attention_cache.layers, kept)
        self.steps.shrink(kept)
        self.memory, self.mask = self.steps.of_rows
