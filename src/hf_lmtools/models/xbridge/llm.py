"""Runs any causal LM for just what the bridge needs: one layer's states, and logits at the answer's positions."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle
from transformers import Cache, PreTrainedModel

from ...nn.compiling import Compiling, compiled
from ...nn.cross_entropy import chunked_cross_entropy
from ...nn.placement import execution_device, is_on_one_device, is_spread
from ...nn.recomputing import recomputed
from ...nn.views import with_forward, with_module
from .attention import can_pack, enable_packing
from .packing import SOURCE_SLOT, Packing, Rows, token_ids

SCALE_SAMPLE = 4096
TOKENS_IN_THE_TIME_OF_A_STEP = 300  # a decoding step waits for the weights to arrive, however few its rows


class _StatesReached(Exception):
    """Ends a forward pass whose remaining layers nobody needs."""


class LLMRunner:
    """Holds what was learned about an LLM's architecture, but not the LLM, which PEFT or Accelerate may rewrap."""

    def __init__(self, llm: PreTrainedModel, state_layer: int) -> None:
        self.layers_name, self.tapped_name = _module_names(llm, state_layer)
        self.compiling, self.flops_a_token = Compiling(), 2.0 * llm.num_parameters(exclude_embeddings=True)
        self.head_is_separable = self.recomputes = False
        if not is_spread(llm):  # its hooks move only the stock inputs, and bring back only the whole model's output
            if not has_per_layer_inputs(llm):
                enable_packing(llm, body_of(llm))
            self.head_is_separable = self._head_is_separable(llm)

    def tap(self, llm: PreTrainedModel, receive: Callable[[Tensor], None]) -> RemovableHandle:
        """As a context, hands `receive` the chosen layer's states in each forward pass that this thread makes."""
        return _tap(llm.get_submodule(self.tapped_name), receive)

    def read(
        self, llm: PreTrainedModel, rows: Rows, embeds: Tensor, predicts_answer: Tensor, targets: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the states `(answer tokens, hidden)` that predict the answers, and the summed loss of `targets`.

        Without targets, the layers after the chosen one and the head do not run.
        """
        compile = False
        if can_pack(llm, embeds.shape[1]):
            packing = Packing.of(rows)
            self.compiling.add_work(self.flops_a_token * len(packing.to_packed) * (1 + embeds.requires_grad))
            compile = self.compiling.is_on(llm.device) and _is_compilable(llm)
            inputs, wanted = packing.model_inputs(embeds), packing.to_grid[predicts_answer]
        else:
            inputs = {"inputs_embeds": embeds, "attention_mask": rows.mask.long()}
            llm = knowing_ids(llm, rows.ids)
            wanted = predicts_answer.flatten().nonzero()[:, 0]
        if compile or self.recomputes:
            call = compiled(_call_layer, dynamic=True) if compile else _call_layer
            llm = self._with_layers(llm, lambda index: partial(recomputed, call))

        def select(grid: Tensor) -> Tensor:
            return grid.flatten(0, 1).to(wanted.device).index_select(0, wanted)

        kept = []

        def keep(states: Tensor) -> None:
            kept.append(select(states))
            if targets is None:
                raise _StatesReached

        loss = None
        with self.tap(llm, keep), suppress(_StatesReached):
            output = select((body_of(llm) if self.head_is_separable else llm)(**inputs, use_cache=False)[0])
            assert targets is not None
            if self.head_is_separable:
                weights = llm.get_output_embeddings().parameters()
                loss = chunked_cross_entropy(partial(_logits, llm), output, targets, weights, compile=compile)
            else:
                loss = chunked_cross_entropy(nn.Identity(), output, targets)
        return kept[0], loss

    def count_decoding_step(self, embeds: Tensor) -> None:
        if not embeds.is_cpu:
            self.compiling.add_work(self.flops_a_token * max(len(embeds), TOKENS_IN_THE_TIME_OF_A_STEP))

    def for_decoding(self, llm: PreTrainedModel) -> PreTrainedModel:
        """The LLM, compiled if that pays by now. Its cache must then be that of `Steps`."""
        if self.compiling.is_on_for_inference(llm.device) and _is_compilable(llm):
            return self._with_layers(llm, lambda index: partial(_call_on_own_cache, index))
        return llm

    def _with_layers(self, llm: PreTrainedModel, caller: Callable[[int], Callable[..., Any]]) -> PreTrainedModel:
        """A view in which layer `index` runs as `caller(index)(layer, ...)`. Hooks on the layers stay outside."""
        layers = enumerate(llm.get_submodule(self.layers_name))
        views = (with_forward(layer, partial(caller(index), layer)) for index, layer in layers)
        return with_module(llm, self.layers_name, nn.ModuleList(views))

    @torch.no_grad()
    def _head_is_separable(self, llm: PreTrainedModel) -> bool:
        """Tries our head on a few tokens. An architecture that does something else to its logits keeps its own."""
        ids = torch.arange(3, 7, device=llm.device)[None]
        inputs = {"inputs_embeds": llm.get_input_embeddings()(ids), "use_cache": False}
        llm = knowing_ids(llm, ids)
        body, hidden = body_of(llm), []
        if body is llm:
            return False
        with body.register_forward_hook(lambda module, args, output: hidden.append(output[0])):
            expected = llm(**inputs).logits
        if not hidden or hidden[0].shape[-1] != llm.get_output_embeddings().weight.shape[-1]:
            return False
        logits = _logits(llm, hidden[0])
        return logits.shape == expected.shape and torch.equal(logits.float(), expected.float())


def _is_compilable(llm: PreTrainedModel) -> bool:
    return llm._can_compile_fullgraph and is_on_one_device(llm)


def _tap(module: nn.Module, receive: Callable[[Tensor], None]) -> RemovableHandle:
    thread = threading.get_ident()

    def hook(module: nn.Module, inputs: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            receive(output if isinstance(output, Tensor) else output[0])

    return module.register_forward_hook(hook)


def _call_layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return layer.forward(*args, **kwargs)


def _call_on_own_cache(index: int, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Given its own part of the cache, a layer has no use for its number, and one graph serves all layers."""
    args, kwargs = tree_map_only(Cache, lambda cache: cache.layers[index], (args, kwargs))
    return compiled(_call_layer, dynamic=True)(layer, *args, **kwargs)


def body_of(llm: PreTrainedModel) -> nn.Module:
    """The LLM without its head. `get_decoder` alone finds the head where that is named `decoder`."""
    body = llm.get_decoder()
    return body if isinstance(body, PreTrainedModel) and body is not llm else llm.base_model


def has_per_layer_inputs(llm: PreTrainedModel) -> bool:
    return bool(getattr(llm.config.get_text_config(), "hidden_size_per_layer_input", 0))


def knowing_ids(llm: PreTrainedModel, prompt_ids: Tensor) -> PreTrainedModel:
    """A view of the LLM that takes `inputs_embeds` for these ids, whose slots hold mapped text.

    Gemma 3n and the small Gemma 4 models look up a further embedding for each layer by a token's id. Mapped text gets
    that of the padding token, as their own image tokens do. Any other LLM needs no ids, and is returned as it is.
    """
    if not has_per_layer_inputs(llm):
        return llm
    body: Any = body_of(llm)
    config = llm.config.get_text_config()
    ids = token_ids(prompt_ids)
    ids = ids.where((prompt_ids != SOURCE_SLOT) & (ids < config.vocab_size_per_layer_input), config.pad_token_id or 0)

    def forward(*args: Any, **inputs: Any) -> Any:
        if (embeds := inputs.get("inputs_embeds")) is not None:  # The later steps of generation bring ids.
            rows = ids.repeat_interleave(len(embeds) // len(ids), 0)  # Beams repeat each prompt.
            inputs["per_layer_inputs"] = body.embed_tokens_per_layer(rows).unflatten(-1, (config.num_hidden_layers, -1))
        return body.forward(*args, **inputs)

    name = next(name for name, module in llm.named_modules() if module is body)
    return with_module(llm, name, with_forward(body, forward))


@torch.no_grad()
def measure_llm(llm: PreTrainedModel, state_layer: int) -> dict[str, Any]:
    """The fields of `XBridgeConfig` that an LLM's own config does not tell."""
    embedding = llm.get_input_embeddings()
    ids = torch.arange(len(embedding.weight), device=execution_device(embedding))
    embeds = embedding(ids[:: 1 + len(ids) // SCALE_SAMPLE])  # with any scaling that the layer applies
    states: list[Tensor] = []
    # Like mapped text, these vectors are no token's embedding.
    prompt = {"inputs_embeds": (embeds[None, :2] + embeds[-1]) / 2, "attention_mask": torch.ones_like(ids[None, :2])}
    llm = knowing_ids(llm, torch.full_like(ids[None, :2], SOURCE_SLOT))
    with _tap(llm.get_submodule(_module_names(llm, state_layer)[1]), states.append):
        # Generating also brings out, before any training, an LLM that cannot start from embeddings.
        try:
            llm.generate(**prompt, max_new_tokens=1, max_length=None, do_sample=False, pad_token_id=0)
        except torch.OutOfMemoryError:
            raise
        except (ValueError, RuntimeError, TypeError) as error:
            raise ValueError(
                f"A {type(llm).__name__} cannot generate from `inputs_embeds`, which is how it would read mapped text. "
                f"Use another LLM. The cause: {error}"
            ) from error
    scale = float(embeds.float().square().mean().sqrt())
    return {"embedding_width": embeds.shape[-1], "state_width": states[0].shape[-1], "embedding_scale": scale}


def _logits(llm: PreTrainedModel, hidden: Tensor) -> Tensor:
    config = llm.config.get_text_config()
    logits = llm.get_output_embeddings()(hidden)
    if scale := getattr(config, "logit_scale", None):  # Cohere
        logits = logits * scale
    if divisor := getattr(config, "logits_scaling", None):  # Granite
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):  # Gemma
        logits = torch.tanh(logits / cap) * cap
    return logits


def _module_names(llm: PreTrainedModel, state_layer: int) -> tuple[str, str]:
    """The stack of layers, and the module whose output Transformers reports as `hidden_states[state_layer]`."""
    body, depth = body_of(llm), llm.config.get_text_config().num_hidden_layers
    if not -depth <= state_layer <= -1:
        raise ValueError(f"`llm_layer` is {state_layer}, but this LLM's layers are numbered -{depth} to -1.")
    stacks = (module for module in body.modules() if isinstance(module, nn.ModuleList) and len(module) == depth)
    if (layers := next(stacks, None)) is None:
        raise ValueError(f"{type(llm).__name__} has no single stack of layers to read states from. Use another LLM.")
    tapped = body if state_layer == -1 else layers[state_layer]  # the last states come after the final norm
    names = {module: name for name, module in llm.named_modules()}
    return names[layers], names[tapped]
