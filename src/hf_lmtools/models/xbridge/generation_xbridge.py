"""Generation: the LLM answers in English once, and the decoder writes that answer in every language asked for."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteriaList
from transformers.utils import ModelOutput

from ...nn.blocked_weights import with_blocked_weights
from ...nn.ragged import length_mask, unflatten
from ...nn.stack_room import with_stack_room
from .attention import can_pack
from .decoding import LLMDecoding
from .llm import knowing_ids
from .packing import Rows

if TYPE_CHECKING:
    from .modeling_xbridge import XBridgeForConditionalGeneration as Bridge

DEFAULT_MAX_NEW_TOKENS = 256
Watch = Callable[[Tensor, Callable[[], Tensor]], None]
"""Gets the ids so far after each step, and a function that gives their states."""


def default_generation_config() -> GenerationConfig:
    """Greedy, whatever the LLM's makers chose for chat: a translation should not vary or avoid repeating a word."""
    # With no length here, Seq2SeqTrainer would write in Transformers' default of 20.
    return GenerationConfig(do_sample=False, num_beams=1, repetition_penalty=1.0, max_length=DEFAULT_MAX_NEW_TOKENS)


@dataclass
class XBridgeGenerationOutput(ModelOutput):
    """What `generate(return_dict_in_generate=True)` returns.

    Attributes:
        sequences: the decoder's ids, ordered by answer and then by target language; the English ids for a bridge
            without a decoder; `None` if no target language was given.
        english_sequences: the LLM's ids, `(answers, seq)`.
        english_mask: which of those belong to the answer, its end token included.
        truncated: `(answers,)`, whether an answer ran into the token limit.
        llm_states: `(answers, seq, hidden)`, the states that the decoder mapping read.
    """

    sequences: Tensor | None = None
    english_sequences: Tensor | None = None
    english_mask: Tensor | None = None
    truncated: Tensor | None = None
    llm_states: Tensor | None = None


def llm_settings(
    bridge: "Bridge",
    config: GenerationConfig | None,
    prompt_mask: Tensor,
    end_ids: Tensor | None,
    kwargs: dict[str, Any],
) -> GenerationConfig:
    """Merges, from strongest to weakest: `kwargs`, the bridge's config and the LLM's. Leaves the rest in `kwargs`."""
    settings = copy.deepcopy(config or GenerationConfig())
    overrides = {key: kwargs.pop(key) for key in list(kwargs) if hasattr(settings, key)}
    vars(settings).update({key: value for key, value in overrides.items() if value is not None})
    settings.update(**bridge.generation_config.to_dict(), defaults_only=True)

    # The prompt is embeddings and never part of the output, so both limits count the answer alone.
    limit = overrides.get("max_new_tokens") or overrides.get("max_length")
    limit = limit or settings.max_new_tokens or settings.max_length or DEFAULT_MAX_NEW_TOKENS
    if positions := getattr(bridge.config.get_text_config(), "max_position_embeddings", None):
        if (prompt_length := int(prompt_mask.sum(1).max())) >= positions:
            raise ValueError(f"The prompt fills the LLM's {positions} positions. Use a shorter text.")
        limit = min(limit, positions - prompt_length)
    settings.max_new_tokens, settings.max_length = limit, None

    ends: list[int] = []
    for ids in (settings.eos_token_id, bridge.llm.generation_config.eos_token_id, end_ids):
        ends += [] if ids is None else torch.as_tensor(ids).unique().tolist()
    settings.eos_token_id = settings.pad_token_id = None
    if ends:
        # Padding with an end token marks the end of rows that stopped for another reason too.
        settings.eos_token_id, settings.pad_token_id = ends, ends[-1]
    return settings


@with_stack_room
def answer_in_english(
    bridge: "Bridge",
    prompt: tuple[Any, ...],
    settings: GenerationConfig,
    keep_states: bool,
    watch: Watch | None = None,
    **kwargs: Any,
) -> XBridgeGenerationOutput:
    """Runs the LLM on `prompt`: the source's ids and mask, which are `None` for the bare LLM, and the prompt's."""
    input_ids, attention_mask, prompt_ids, prompt_mask = prompt
    llm, settings.return_dict_in_generate = with_blocked_weights(bridge.llm_for(input_ids)), False
    decoding = None
    if can_pack(llm, prompt_ids.shape[1] + settings.max_new_tokens) and LLMDecoding.supports(settings, kwargs):
        rows = Rows.of(prompt_ids, prompt_mask)
        embeds = bridge.embed(rows.ids, input_ids, attention_mask)
        decoding = LLMDecoding(bridge.llm_runner, rows, embeds, keep_states)
        # `generate` only measures these inputs; the loop has its own.
        inputs = {"inputs_embeds": embeds, "attention_mask": prompt_mask, "custom_generate": decoding}
    else:
        inputs = {"inputs_embeds": bridge.embed(prompt_ids, input_ids, attention_mask), "attention_mask": prompt_mask}
        llm = knowing_ids(llm, prompt_ids)

    def states_of(ids: Tensor, mask: Tensor) -> Tensor:
        if decoding is not None:
            return decoding.states() * mask[..., None]
        # Beams are reordered on the way, so their states come from one more pass.
        copies = len(ids) // len(prompt_ids)
        inputs: Any = [*(each if each is None else each.repeat_interleave(copies, 0) for each in prompt), ids, mask]
        return unflatten(bridge.read(*inputs)[0], mask)

    def report(ids: Tensor, scores: Tensor, **others: Any) -> Tensor:
        assert watch is not None
        watch(ids, lambda: states_of(ids, torch.ones_like(ids, dtype=torch.bool)))
        return ids.new_zeros(len(ids), dtype=torch.bool)

    if watch is not None:
        kwargs["stopping_criteria"] = StoppingCriteriaList([*kwargs.get("stopping_criteria", ()), report])
    ids = llm.generate(**inputs, generation_config=settings, **kwargs)
    is_end = torch.isin(ids, ids.new_tensor(settings.eos_token_id or []))
    # A row that another criterion stopped is padded with end tokens, which it never chose.
    mask = is_end.cumsum(1) - is_end.long() == 0 if decoding is None else length_mask(decoding.lengths)
    return XBridgeGenerationOutput(
        english_sequences=ids,
        english_mask=mask,
        truncated=~(is_end & mask).any(1),
        llm_states=states_of(ids, mask) if keep_states else None,
    )


def write_answers(
    bridge: "Bridge", english: XBridgeGenerationOutput, marker_ids: Tensor, marker_mask: Tensor, **settings: Any
) -> Tensor:
    """Decodes each answer into each of its row's languages, `(batch, languages, marker)`, in one batch."""
    ids, mask, states = english.english_sequences, english.english_mask, english.llm_states
    assert ids is not None and mask is not None and states is not None
    markers = (
        each.repeat_interleave(len(ids) // len(marker_ids), 0).flatten(0, 1) for each in (marker_ids, marker_mask)
    )
    answers = torch.arange(len(ids), device=ids.device).repeat_interleave(marker_ids.shape[1])
    return write_from_states(bridge, (states[mask], ids[mask], mask), answers, *markers, **settings)


def write_from_states(
    bridge: "Bridge",
    segments: tuple[Tensor, Tensor, Tensor],
    picks: Tensor,
    marker_ids: Tensor,
    marker_mask: Tensor,
    **settings: Any,
) -> Tensor:
    """Maps each of `segments`, as `gather_segments` gives them, once, and writes those `picks` in these languages."""
    states, ids, mask = segments
    with bridge.autocast():
        memory = unflatten(bridge.map_states(states, ids), mask).to(bridge.translator.dtype)
    return bridge.writer.write(memory[picks], mask[picks], marker_ids, marker_mask, **settings)
