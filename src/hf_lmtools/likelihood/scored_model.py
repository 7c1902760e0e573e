"""Finds out what kind of model was passed, and how it reads a text."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn
from transformers import PreTrainedModel
from transformers.tokenization_utils_base import LARGE_INTEGER

from ..models.common.tokens import encode_as_text, special_frame
from ..models.foreign.conventions import BLOCK, FULL, UNSTATED, Conventions, Stated
from ..models.foreign.families import check_is_native
from ..models.lmtools.configuration_lmtools import LMToolsConfig
from .denoisers import BlockCausal, Denoiser, FullAttention
from .network import Network
from .windows import Layout, Text

CAUSAL, BLOCK_CAUSAL, FULL_ATTENTION = "causal", "block-causal", "full attention"

Tokens = str | Sequence[int]


@contextmanager
def in_eval_mode(*models: Any) -> Iterator[None]:
    modes = {part: part.training for model in models if isinstance(model, nn.Module) for part in model.modules()}
    try:
        for part in modes:
            part.training = False
        yield
    finally:
        for part, was_training in modes.items():
            part.training = was_training


@dataclass
class ScoredModel:
    """A model as the scorer sees it."""

    kind: str
    network: Network
    tokenizer: Any
    window: int | None
    layout: Layout
    before: list[int]
    after: list[int]
    mask_id: int | None
    shifts_logits: bool
    canvas_length: int | None
    """The length that an MDLM always reads, whatever the text's."""

    @classmethod
    def of(
        cls,
        model: Any,
        tokenizer: Any,
        frames_text: bool,
        stated: Stated = UNSTATED,
        window: int | None = None,
        stride: int | None = None,
        **network_options: Any,
    ) -> "ScoredModel":
        """`frames_text` says whether texts come as strings, and so get the tokenizer's special tokens."""
        config = getattr(model, "config", None)
        check_is_native(f"This {type(model).__name__}", getattr(config, "model_type", None))
        network = Network(model, **network_options)
        start, after = _first_id((tokenizer, config), "bos_token_id", "eos_token_id"), list[int]()
        canvas_length = None
        block_size: int | None
        if (own := _own_conventions(network)) is None:
            if stated.attention or stated.shift_logits is not None:
                raise ValueError("This model is causal. Leave out `attention` and `shift_logits`.")
            kind, before, block_size, mask_id, shifts = CAUSAL, start, 1, None, False
        else:
            used = own.completed(stated, *_first_id((config, tokenizer), "mask_token_id"))
            kind = BLOCK_CAUSAL if used.attention == BLOCK else FULL_ATTENTION
            block_size = used.block_size or stated.block_size
            mask_id, shifts = used.mask_token_id, bool(used.shift_logits)
            network.barred_id = None if used.keep_mask_logit else mask_id
            before, after = _frame(used, tokenizer if frames_text else None, start)
            if isinstance(config, LMToolsConfig) and config.objective == "block_diffusion":
                before = config.start_ids or before
                after = _first_id([config], "eos_token_id") if config.ends_with_eos else after
                canvas_length = config.canvas_length

        window = _window(model, tokenizer, window or canvas_length)
        # A causal model does not read a window's last token; a block-causal one counts its start as part of the text.
        room = window and window - {CAUSAL: len(before) - 1, BLOCK_CAUSAL: 0}.get(kind, len(before) + len(after))
        stride = _stride(stride, room, block_size or 1, spare=kind == CAUSAL and not before)
        layout = Layout(block_size, room, stride, aligned=kind == BLOCK_CAUSAL)
        return cls(kind, network, tokenizer, window, layout, before, after, mask_id, shifts, canvas_length)

    def denoiser(self, network: Network) -> Denoiser:
        assert self.mask_id is not None
        if self.kind == BLOCK_CAUSAL:
            assert self.layout.block_size is not None
            return BlockCausal(network, self.mask_id, self.layout.block_size)
        return FullAttention(network, self.mask_id, (self.before, self.after), self.shifts_logits)

    def encode(self, texts: Sequence[Any], prompts: Sequence[Any]) -> list[Text]:
        """Tokenises each prompt and its text in one piece. A token that spans the two counts as the text's."""
        if not isinstance(texts[0], str):
            return [self.text_of(list(prompt), list(text)) for text, prompt in zip(texts, prompts, strict=True)]
        wholes = [prompt + text for text, prompt in zip(texts, prompts, strict=True)]
        starts = encode_as_text(self.tokenizer, prompts) if any(prompts) else [[]] * len(texts)
        encoded = []
        for whole, prompt, start, ids in zip(
            wholes, prompts, starts, encode_as_text(self.tokenizer, wholes), strict=True
        ):
            shown = len(start) if ids[: len(start)] == start else self._tokens_within(prompt, whole, start, ids)
            encoded.append(self.text_of(ids[:shown], ids[shown:]))
        return encoded

    def _tokens_within(self, prompt: str, whole: str, prompt_ids: list[int], ids: list[int]) -> int:
        """How many of the whole's `ids` end inside the prompt, which by itself has other tokens."""
        if not self.tokenizer.is_fast:
            return next(
                (place for place, pair in enumerate(zip(prompt_ids, ids, strict=False)) if pair[0] != pair[1]),
                len(ids) - 1,
            )
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        spans = self.tokenizer(whole, return_offsets_mapping=True, **options)["offset_mapping"]
        return sum(end <= len(prompt) for _, end in spans)

    def text_of(self, prompt: Iterable[int], scored: Iterable[int]) -> Text:
        shown = list(prompt)
        if shown[: len(self.before)] == self.before:  # a prompt of ids may bring its own start
            shown = shown[len(self.before) :]
        shown = [*self.before, *shown] if self.kind == BLOCK_CAUSAL else shown
        ids = np.array([*shown, *scored], dtype=np.int64)
        has_no_start = self.kind == CAUSAL and not self.before
        return Text(ids, min(max(len(shown), has_no_start), len(ids)))

    def check_ids(self, text: Text, number: int) -> None:
        if self.mask_id is not None and (text.ids == self.mask_id).any():
            raise ValueError(
                f"Text {number} holds the mask token, id {self.mask_id}, which is no token of a text. Remove it."
            )
        if len(outside := text.ids[(text.ids < 0) | (text.ids >= (self.network.table_size or np.inf))]):
            raise ValueError(f"Text {number} holds the id {outside[0]}, which the model lacks. Use its own tokenizer.")


def _own_conventions(network: Network) -> Conventions | None:
    """What the model itself tells; `None` if it is causal."""
    model = network.model
    if not isinstance(model, PreTrainedModel):
        if hasattr(model, "active_peft_config"):
            raise ValueError("An adapter that adds virtual tokens cannot be scored. Use one such as LoRA.")
        return Conventions()
    if isinstance(config := model.config, LMToolsConfig):
        size = config.attention_block_size
        own = Conventions(BLOCK if size else FULL, size, config.mask_token_id, shift_logits=False)
        return None if config.objective == "causal" else own
    if recorded := Conventions.recorded_in(config):
        return recorded
    if not model.can_generate():
        return Conventions()
    if network.sees_ahead:
        raise ValueError(
            f"This {type(model).__name__} sees later tokens, so it has no left-to-right likelihood. Load a masked LM "
            "with `AutoModelForMaskedLM`."
        )
    return None


def _frame(conventions: Conventions, tokenizer: Any, start: list[int]) -> tuple[list[int], list[int]]:
    """The tokens before and after each text. Ids come with no `tokenizer`, and get only what shifted logits need."""
    before, after = ([], []) if tokenizer is None else special_frame(tokenizer)
    if conventions.shift_logits or (conventions.starts_with_bos and tokenizer is not None):
        before = before or start
    if conventions.shift_logits and not before:
        raise ValueError("Shifted logits need a token before the text. Pass a `tokenizer=` that has a `bos_token`.")
    return before, [] if conventions.attention == BLOCK else after


def _first_id(sources: Sequence[Any], *names: str) -> list[int]:
    values = (getattr(source, name, None) for name in names for source in sources)
    return next((np.ravel(value)[:1].tolist() for value in values if value is not None), [])


def _window(model: Any, tokenizer: Any, given: int | None) -> int | None:
    if not isinstance(model, PreTrainedModel):
        return given
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if isinstance(model.config, LMToolsConfig):
        if model.config.position_embedding_type != "learned":
            return given or limit
    elif limit:
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        if (padding := getattr(table, "padding_idx", None)) is not None:  # RoBERTa counts positions from there
            limit -= padding + 1
    elif getattr(tokenizer, "model_max_length", LARGE_INTEGER) < LARGE_INTEGER:
        return given or tokenizer.model_max_length
    if given and limit and given > limit:
        raise ValueError(f"`window` is {given}, and the model reads {limit} tokens at most. Pass no more.")
    return given or limit


def _stride(given: int | None, room: int | None, block_size: int, spare: bool) -> int | None:
    """By default half a window. `spare` keeps a token to predict the first one from."""
    if room is None:
        return None
    if room - spare < block_size:
        raise ValueError(f"A window has room for {room} tokens, less than a block. Pass a smaller `block_size`.")
    if given is not None and (given % block_size or given > room - spare):
        raise ValueError(f"`stride` is {given}. Pass a multiple of {block_size} of at most {room - spare}.")
    return given or max(room // 2 // block_size, 1) * block_size
