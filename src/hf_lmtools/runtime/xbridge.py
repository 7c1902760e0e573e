"""Runs a bridge's backbones on packed rows, and computes only the states and logits that are needed."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import GenerationConfig, PreTrainedModel

from ..models.common.modules import body_of, is_dispatched, is_on_one_device, name_of, with_module
from ..models.common.padding import IGNORE_INDEX, pad_right
from ..models.xbridge.executor import (
    DecodingTrace,
    ForwardResult,
    LLMInput,
    XBridgeExecutor,
    has_per_layer_inputs,
    with_token_ids,
)
from .attention import attention_for_any_shape
from .compiling import Compiling, fast_layer
from .cross_entropy import chunked_cross_entropy
from .decoding import PROBE_ROWS, PROBE_TOKENS, ShrinkingDecoding, loop_works
from .fallback import works
from .heads import has_separable_head, head_of, head_parameters
from .onednn import with_blocked_weights
from .packing import PACKED_ATTENTION, Packing, can_pack, enable_packing, shared_length, unread_mask, with_stack
from .xbridge_decoding import LLMDecoding, StackDecoding, TranslatorDecoding

PACKABLE_TRANSLATORS = ("m2m_100", "mbart")
"""These add their positions before the layers, which then work on packed rows and in a CUDA graph."""


class _StatesReached(Exception):
    """Ends a forward pass whose remaining layers nobody needs."""


class FastXBridgeExecutor(XBridgeExecutor):
    """Holds what it has learned about the LLM's architecture, but not the LLM, which PEFT or Accelerate may rewrap."""

    @torch.no_grad()
    def attach(self, llm: PreTrainedModel, translator: PreTrainedModel | None, llm_layer: int) -> None:
        body, depth = body_of(llm), llm.config.get_text_config().num_hidden_layers
        stacks = (module for module in body.modules() if isinstance(module, nn.ModuleList) and len(module) == depth)
        if (layers := next(stacks, None)) is None:
            raise ValueError(
                f"{type(llm).__name__} has no single stack of layers to read states from. Use another LLM."
            )
        # Transformers reports the last states after the final norm.
        self.layers_name, self.tapped_name = (
            name_of(layers, llm),
            name_of(body if llm_layer == -1 else layers[llm_layer], llm),
        )
        self.compiling, self.flops_per_token = Compiling(), 2.0 * llm.num_parameters(exclude_embeddings=True)
        # A dispatched LLM's hooks move only the stock inputs, and bring back only the whole model's output.
        self.head_is_separable = not is_dispatched(llm) and has_separable_head(
            llm, torch.arange(3, 7, device=llm.device)[None]
        )
        if not (is_dispatched(llm) or has_per_layer_inputs(llm)):
            enable_packing(llm)
        if (
            translator is not None
            and translator.config.model_type in PACKABLE_TRANSLATORS
            and translator.config._attn_implementation == "sdpa"
        ):
            translator.set_attn_implementation(PACKED_ATTENTION)

    def prompt_tokens(self, ids: Tensor, token_types: Tensor, mask: Tensor) -> int:
        """Returns how many tokens of these prompts the LLM computes."""
        shared = shared_length(*(pad_right(each, mask) for each in (ids, token_types, mask.bool())))
        return int(mask.sum()) - shared * (len(ids) - 1)

    @attention_for_any_shape()
    def run_llm(self, llm: Any, inputs: LLMInput, layer: int, wanted: Tensor, targets: Tensor | None) -> ForwardResult:
        """Without targets, the layers after the chosen one and the head do not run."""
        compile = False
        if can_pack(llm, inputs.mask.shape[1]):
            packing = Packing.of(inputs.mask, True, shared_length(*inputs[1:]))
            self.compiling.add_work(2 * self.flops_per_token * len(packing.to_packed))
            compile = self.compiling.is_on(llm.device) and is_on_one_device(llm)
            arguments, places = packing.model_inputs(inputs.embeds), packing.to_grid[wanted]
        else:
            arguments = {"inputs_embeds": inputs.embeds, "attention_mask": inputs.mask.long()}
            places = wanted.flatten().nonzero()[:, 0]
        view = with_token_ids(self._with_fast_layers(llm, compile), inputs)

        def select(grid: Tensor) -> Tensor:
            return grid.flatten(0, 1).to(places.device).index_select(0, places)

        def keep(states: Tensor) -> None:
            kept.append(select(states))
            if targets is None:
                raise _StatesReached

        kept: list[Tensor] = []
        with self._tap(view, keep), suppress(_StatesReached):
            output = select((body_of(view) if self.head_is_separable else view)(**arguments, use_cache=False)[0])
        if targets is None:
            return ForwardResult(None, kept[0])
        if self.head_is_separable:
            return ForwardResult(
                chunked_cross_entropy(head_of(llm), output, targets, head_parameters(llm), compile=compile), kept[0]
            )
        return ForwardResult(chunked_cross_entropy(nn.Identity(), output, targets), kept[0])

    @attention_for_any_shape()
    def generate_with_llm(
        self, llm: Any, inputs: LLMInput, config: GenerationConfig, trace: DecodingTrace, **kwargs: Any
    ) -> Tensor:
        compile = bool(self.compiling.enabled) and is_on_one_device(llm)
        llm = llm if compile else with_blocked_weights(llm)
        sample = LLMInput(*(each[:PROBE_ROWS, -PROBE_TOKENS:] for each in inputs))
        probe = partial(llm.generate, inputs_embeds=sample.embeds, attention_mask=sample.mask)
        if not (
            can_pack(llm, inputs.mask.shape[1] + config.max_new_tokens)
            and ShrinkingDecoding.supports(config, kwargs)
            and loop_works(llm, probe, partial(LLMDecoding, llm, sample, self._tap, False))
        ):
            return super().generate_with_llm(llm, inputs, config, trace, **kwargs)
        loop = LLMDecoding(self._with_fast_layers(llm, compile), inputs, self._tap, trace.wants_states)
        trace.states = loop.states
        ids = super().generate_with_llm(llm, inputs, config, trace, custom_generate=loop, **kwargs)
        trace.lengths = loop.lengths
        return ids

    @attention_for_any_shape()
    def run_encoder(self, encoder: Any, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        def packed(ids: Tensor, mask: Tensor) -> Tensor:
            # A frozen encoder is then compiled once, and not once more with gradients on.
            compile = self.compiling.is_on(ids.device)
            with torch.set_grad_enabled(
                torch.is_grad_enabled() and any(each.requires_grad for each in encoder.parameters())
            ):
                return self._run_packed(encoder, ids, Packing.of(mask.bool(), is_causal=False), compile)

        plain, ids, mask = partial(super().run_encoder, encoder), input_ids[:PROBE_ROWS], attention_mask[:PROBE_ROWS]
        checks = lambda: packed(ids, mask)[mask.bool()], lambda: plain(ids, mask)[mask.bool()]
        return (packed if _packs(encoder) and _packing_works(encoder, *checks) else plain)(input_ids, attention_mask)

    @attention_for_any_shape()
    def run_decoder(
        self, translator: Any, ids: Tensor, memory: Tensor, memory_mask: Tensor, labels: Tensor
    ) -> ForwardResult:
        decoder, compile = translator.get_decoder(), self.compiling.is_on(ids.device)

        def states(ids: Tensor, memory: Tensor, memory_mask: Tensor, labels: Tensor) -> Tensor:
            """Returns the last states at the labelled positions."""
            is_labelled = labels != IGNORE_INDEX
            if not _packs(decoder):
                inputs: dict[str, Any] = {"encoder_hidden_states": memory, "encoder_attention_mask": memory_mask}
                return decoder(input_ids=ids, **inputs, use_cache=False).last_hidden_state[is_labelled]
            packing = Packing.of(is_labelled.flip(1).cumsum(1).flip(1) > 0, is_causal=True)
            keys = Packing.of(memory_mask.bool(), is_causal=False)
            inputs = {"encoder_hidden_states": keys.pack(memory), "memory_packing": keys}
            return self._run_packed(decoder, ids, packing, compile, **inputs, use_cache=False)[is_labelled]

        plain, head = partial(super().run_decoder, translator), head_of(translator)
        sample = [each[:PROBE_ROWS] for each in (ids, memory, memory_mask, labels)]
        checks = lambda: head(states(*sample)), lambda: plain(*sample).logits[sample[-1] != IGNORE_INDEX]  # type: ignore[index]
        if not _packing_works(translator, *checks):
            return plain(ids, memory, memory_mask, labels)
        hidden, targets = states(ids, memory, memory_mask, labels), labels[labels != IGNORE_INDEX]
        return ForwardResult(chunked_cross_entropy(head, hidden, targets, head_parameters(translator), compile=compile))

    @attention_for_any_shape()
    def generate_with_decoder(
        self, translator: Any, ids: Tensor, memory: Tensor, memory_mask: Tensor, config: GenerationConfig, **kwargs: Any
    ) -> Tensor:
        generate = partial(super().generate_with_decoder, with_blocked_weights(translator))
        loop = StackDecoding if translator.config.model_type in PACKABLE_TRANSLATORS else TranslatorDecoding
        probe = partial(generate, ids[:PROBE_ROWS], memory[:PROBE_ROWS], memory_mask[:PROBE_ROWS], None)
        if loop.supports(config, kwargs) and loop_works(translator, probe, loop):
            kwargs["custom_generate"] = loop()
        return generate(ids, memory, memory_mask, config, **kwargs)

    def _tap(self, llm: PreTrainedModel, receive: Callable[[Tensor], None]) -> RemovableHandle:
        """As a context, hands `receive` the chosen layer's states in each forward pass that this thread makes."""
        thread = threading.get_ident()

        def hook(module: nn.Module, inputs: Any, output: Any) -> None:
            if threading.get_ident() == thread:
                receive(output if isinstance(output, Tensor) else output[0])

        return llm.get_submodule(self.tapped_name).register_forward_hook(hook)

    def _with_fast_layers(self, llm: PreTrainedModel, compile: bool) -> PreTrainedModel:
        layers = list(llm.get_submodule(self.layers_name))
        views = [fast_layer(layer, compile, True, index, self.offloads) for index, layer in enumerate(layers)]
        return llm if views == layers else with_module(llm, self.layers_name, nn.ModuleList(views))

    def _run_packed(self, stack: Any, ids: Tensor, packing: Packing, compile: bool, **inputs: Any) -> Tensor:
        """Runs the layers of a translator's encoder or decoder without their padding, and the rest of it as it is."""

        def run_layers(hidden: Tensor) -> Tensor:
            hidden = packing.pack(hidden)
            if compile and inputs and torch.is_grad_enabled():
                hidden.requires_grad_()  # Later layers' inputs do too, and one graph should serve them all.
            for layer in stack.layers:
                hidden = fast_layer(layer, compile, offload=self.offloads)(hidden, None, packing=packing, **inputs)
            return packing.unpack(hidden)

        view = with_stack(stack, "layers", run_layers)
        return view(input_ids=ids, attention_mask=unread_mask(ids), use_cache=False).last_hidden_state


def _packs(stack: PreTrainedModel) -> bool:
    """In training mode, the model drops layers at random in a loop that packing replaces."""
    return can_pack(stack) and not stack.training


def _packing_works(model: PreTrainedModel, fast: Callable[[], Tensor], plain: Callable[[], Tensor]) -> bool:
    return works(
        f"The fast forward pass of {type(model).__name__}", (model.device.type, model.dtype), fast, plain, model
    )
