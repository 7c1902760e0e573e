"""Runs a bridge's backbones without the package's runtime: on padded batches, with stock attention and `generate`."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import GenerationConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from ..common.modules import body_of, execution_device, name_of, with_forward, with_module

SCALE_SAMPLE = 4096


class TokenType(IntEnum):
    """Names the values of `prompt_token_types`."""

    TEXT = 0
    SOURCE = 1
    """This marks a slot for one mapped encoder state, or for the boundary vector after the last of them."""
    CONTEXT = 2
    """This marks a token of a system prompt or of an earlier turn, which gets no learned prompt offset."""


class LLMInput(NamedTuple):
    """Holds the LLM's input embeddings `(batch, seq, hidden)`, with their token ids, token types and attention mask."""

    embeds: Tensor
    ids: Tensor
    token_types: Tensor
    mask: Tensor


class ForwardResult(NamedTuple):
    """Holds the result of a teacher-forced pass. An executor may leave out `logits` and `hidden_states`."""

    summed_loss: Tensor | None
    states: Tensor | None = None
    logits: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None


@dataclass
class DecodingTrace:
    """Receives what a decoding loop can report besides token ids. Transformers' stock loop reports nothing."""

    wants_states: bool
    lengths: Tensor | None = None
    states: Callable[[], Tensor] | None = None
    """Returns the hidden states from which the tokens so far were predicted, `(rows, seq, hidden)`."""


class XBridgeExecutor:
    """Makes every call that a bridge makes to a backbone. `hf_lmtools.runtime` has a faster subclass."""

    offloads = False
    """If this is true, activation checkpointing keeps the saved activations in CPU memory."""

    def attach(self, llm: PreTrainedModel, translator: PreTrainedModel | None, llm_layer: int) -> None:
        """Lets a subclass inspect the backbones. The bridge calls this once, after it has loaded them."""

    def run_llm(self, llm: Any, inputs: LLMInput, layer: int, wanted: Tensor, targets: Tensor | None) -> ForwardResult:
        """Returns the hidden states of `layer` at the `wanted` positions, and the summed loss of any `targets`."""
        stock_inputs = {"inputs_embeds": inputs.embeds, "attention_mask": inputs.mask.long(), "use_cache": False}
        output = with_token_ids(llm, inputs)(**stock_inputs, output_hidden_states=True)
        logits, *hidden_states = (each.to(wanted.device)[wanted] for each in (output.logits, *output.hidden_states))
        loss = None if targets is None else F.cross_entropy(logits.float(), targets, reduction="sum")
        return ForwardResult(loss, hidden_states[layer], logits, tuple(hidden_states))

    def generate_with_llm(
        self, llm: Any, inputs: LLMInput, config: GenerationConfig, trace: DecodingTrace, **kwargs: Any
    ) -> Tensor:
        """Returns the new tokens for prompts that are padded on the left."""
        stock_inputs = {"inputs_embeds": inputs.embeds, "attention_mask": inputs.mask, "generation_config": config}
        return with_token_ids(llm, inputs).generate(**stock_inputs, **kwargs)

    def run_encoder(self, encoder: Any, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Returns an encoder's last hidden states."""
        return encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    def run_decoder(
        self, translator: Any, ids: Tensor, memory: Tensor, memory_mask: Tensor, labels: Tensor
    ) -> ForwardResult:
        """Returns the summed loss of `labels`, which hold the next token for each of the decoder's `ids`."""
        inputs = {"encoder_outputs": (memory,), "attention_mask": memory_mask, "decoder_input_ids": ids}
        logits = translator(**inputs, use_cache=False).logits
        loss = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
        return ForwardResult(loss, logits=logits)

    def generate_with_decoder(
        self, translator: Any, ids: Tensor, memory: Tensor, memory_mask: Tensor, config: GenerationConfig, **kwargs: Any
    ) -> Tensor:
        """Returns the decoder's `ids` followed by its new tokens."""
        inputs = {"encoder_outputs": BaseModelOutput(last_hidden_state=memory), "attention_mask": memory_mask}
        return translator.generate(**inputs, decoder_input_ids=ids, generation_config=config, **kwargs)


def has_per_layer_inputs(llm: PreTrainedModel) -> bool:
    return bool(getattr(llm.config.get_text_config(), "hidden_size_per_layer_input", 0))


def with_token_ids(llm: PreTrainedModel, inputs: LLMInput) -> PreTrainedModel:
    """Returns a view of the LLM that knows the ids behind `inputs.embeds`, or the LLM itself if it needs no ids.

    Gemma 3n and the small Gemma 4 models look up an extra embedding per layer by token id. Mapped text gets the padding
    token's embedding, as their own image tokens do.
    """
    if not has_per_layer_inputs(llm):
        return llm
    body: Any = body_of(llm)
    config = llm.config.get_text_config()
    has_own = (inputs.token_types != TokenType.SOURCE) & (inputs.ids < config.vocab_size_per_layer_input)
    ids = inputs.ids.where(has_own, config.pad_token_id or 0)

    def forward(*args: Any, **kwargs: Any) -> Any:
        if (embeds := kwargs.get("inputs_embeds")) is not None:  # After the prefill, generation passes ids.
            rows = ids.repeat_interleave(len(embeds) // len(ids), 0)  # Beams repeat each prompt.
            kwargs["per_layer_inputs"] = body.embed_tokens_per_layer(rows).unflatten(-1, (config.num_hidden_layers, -1))
        return body.forward(*args, **kwargs)

    return with_module(llm, name_of(body, llm), with_forward(body, forward))


@torch.no_grad()
def measure_llm(llm: PreTrainedModel, llm_layer: int) -> dict[str, Any]:
    """Measures the `XBridgeConfig` fields that an LLM's config does not give, and refuses an unsuitable LLM."""
    config, embedding = llm.config.get_text_config(), llm.get_input_embeddings()
    if not -(depth := config.num_hidden_layers) <= llm_layer <= -1:
        raise ValueError(f"`llm_layer` is {llm_layer}, but this LLM's layers are numbered -{depth} to -1.")
    ids = torch.arange(len(embedding.weight), device=execution_device(embedding))
    embeds, ones = embedding(ids[:: 1 + len(ids) // SCALE_SAMPLE]), torch.ones_like(ids[None, :2])
    # Like mapped text, these vectors differ from every token's embedding.
    inputs = LLMInput((embeds[None, :2] + embeds[-1]) / 2, ones, ones * TokenType.SOURCE, ones)
    stock_inputs, view = {"inputs_embeds": inputs.embeds, "attention_mask": ones}, with_token_ids(llm, inputs)
    try:
        view.generate(**stock_inputs, max_new_tokens=1, max_length=None, do_sample=False, pad_token_id=0)
    except torch.OutOfMemoryError:
        raise
    except (ValueError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"A {type(llm).__name__} cannot generate from `inputs_embeds`, which is how it would read mapped text. "
            f"Use another LLM. The cause: {error}"
        ) from error
    # Some LLMs, such as OPT, project their last hidden states to another width.
    state_width = body_of(view)(**stock_inputs)[0].shape[-1] if llm_layer == -1 else config.hidden_size
    scale = float(embeds.float().square().mean().sqrt())
    return {"embedding_width": embeds.shape[-1], "state_width": state_width, "embedding_scale": scale}
