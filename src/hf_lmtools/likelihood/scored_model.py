"""Works out what kind of model was passed, and how a text is presented to it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import nn
from transformers import PreTrainedModel
from transformers.tokenization_utils_base import LARGE_INTEGER

from ..models.common.loading import is_peft_model
from ..models.common.tokens import added_special_tokens, encode_as_text
from ..models.foreign.conventions import BLOCK, FULL, Conventions, Overrides
from ..models.foreign.families import check_is_native
from ..models.lmtools.configuration_lmtools import LMToolsConfig
from .denoisers import BlockCausal, Denoiser, FullAttention
from .network import Network
from .windows import Layout, Text, Window

CAUSAL, BLOCK_CAUSAL, FULL_ATTENTION = "causal", "block-causal", "full attention"

Tokens = str | Sequence[int]


@contextmanager
def in_eval_mode(*models: Any) -> Iterator[None]:
    """Puts the models in eval mode, and afterwards restores the mode of each submodule."""
    modes = {part: part.training for model in models if isinstance(model, nn.Module) for part in model.modules()}
    try:
        for part in modes:
            part.training = False
        yield
    finally:
        for part, was_training in modes.items():
            part.training = was_training


class ScoredModel:
    """Inspects a model for scoring: its attention pattern, its special tokens, and how texts are cut for it.

    `adds_special_tokens` is true for strings, which get the tokenizer's special tokens.

    Attributes:
        prefix_ids: the special tokens before each text. They are shown and not scored.
        suffix_ids: the special tokens after each text, likewise.
        canvas_length: the number of tokens that an MDLM always reads, however long the text is.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        adds_special_tokens: bool,
        overrides: Overrides,
        window: int | None = None,
        stride: int | None = None,
        **network_options: Any,
    ) -> None:
        config = getattr(model, "config", None)
        check_is_native(f"This {type(model).__name__}", getattr(config, "model_type", None))
        self.network, self.tokenizer = Network(model, **network_options), tokenizer
        start = _first_id((tokenizer, config), "bos_token_id", "eos_token_id")
        self.canvas_length: int | None = None
        self.mask_id: int | None = None
        block_size: int | None
        if (own := _own_conventions(self.network)) is None:
            if overrides.attention or overrides.shift_logits is not None:
                raise ValueError("This model is causal. Leave out `attention` and `shift_logits`.")
            self.kind, block_size, self.shifts_logits = CAUSAL, 1, False
            self.prefix_ids, self.suffix_ids = start, list[int]()
        else:
            used = own.completed(overrides, *_first_id((config, tokenizer), "mask_token_id"))
            self.kind = BLOCK_CAUSAL if used.attention == BLOCK else FULL_ATTENTION
            block_size = used.block_size or overrides.block_size
            self.mask_id, self.shifts_logits = used.mask_token_id, bool(used.shift_logits)
            self.network.excluded_id = None if used.keep_mask_logit else self.mask_id
            self.prefix_ids, self.suffix_ids = _special_ids(used, tokenizer if adds_special_tokens else None, start)
            if isinstance(config, LMToolsConfig) and config.objective == "block_diffusion":
                self.prefix_ids = config.start_ids or self.prefix_ids
                self.suffix_ids = _first_id([config], "eos_token_id") if config.ends_with_eos else self.suffix_ids
                self.canvas_length = config.canvas_length

        self.window = _window(model, tokenizer, window or self.canvas_length)
        # A causal model never reads a window's last token. A block-causal model counts its prefix as part of the text.
        special = len(self.prefix_ids) + len(self.suffix_ids)
        overhead = {CAUSAL: special - 1, BLOCK_CAUSAL: 0, FULL_ATTENTION: special}[self.kind]
        capacity = self.window and self.window - overhead
        stride = _stride(stride, capacity, block_size or 1, reserve_one=self.skips_first_token)
        self.layout = Layout(block_size, capacity, stride, aligned=self.kind == BLOCK_CAUSAL)

    @property
    def skips_first_token(self) -> bool:
        """Returns whether the model is causal and has no start token from which to predict a text's first token."""
        return self.kind == CAUSAL and not self.prefix_ids

    def denoiser(self, network: Network, windows: Sequence[Window]) -> Denoiser:
        """Returns the denoiser that evaluates states of the blocks in `windows`."""
        assert self.mask_id is not None
        if self.kind == BLOCK_CAUSAL:
            assert self.layout.block_size is not None
            return BlockCausal(network, self.mask_id, self.layout.block_size, windows)
        return FullAttention(network, self.mask_id, (self.prefix_ids, self.suffix_ids), self.shifts_logits)

    def encode(self, texts: Sequence[Any], prompts: Sequence[Any]) -> list[Text]:
        """Tokenises each prompt together with its text. A token that spans both counts as part of the text."""
        if not isinstance(texts[0], str):
            return [self.make_text(prompt, text) for text, prompt in zip(texts, prompts, strict=True)]
        joined_texts = [prompt + text for text, prompt in zip(texts, prompts, strict=True)]
        starts = encode_as_text(self.tokenizer, prompts) if any(prompts) else [[]] * len(texts)
        joined_ids, encoded = encode_as_text(self.tokenizer, joined_texts), []
        for joined, prompt, start, ids in zip(joined_texts, prompts, starts, joined_ids, strict=True):
            shown = len(start) if ids[: len(start)] == start else self._tokens_within(prompt, joined, start, ids)
            encoded.append(self.make_text(ids[:shown], ids[shown:]))
        return encoded

    def _tokens_within(self, prompt: str, joined: str, prompt_ids: list[int], ids: list[int]) -> int:
        """Returns how many of the joined text's `ids` end inside the prompt, which alone is tokenised differently."""
        if not self.tokenizer.is_fast:
            pairs = enumerate(zip(prompt_ids, ids, strict=False))
            return next((place for place, (alone, together) in pairs if alone != together), len(ids) - 1)
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        spans = self.tokenizer(joined, return_offsets_mapping=True, **options)["offset_mapping"]
        return sum(end <= len(prompt) for _, end in spans)

    def make_text(self, prompt: Iterable[int], continuation: Iterable[int]) -> Text:
        """Joins the ids of a prompt and its continuation, and marks the first token to score."""
        shown = list(prompt)
        if shown[: len(self.prefix_ids)] == self.prefix_ids:  # A prompt of ids may include the start token.
            shown = shown[len(self.prefix_ids) :]
        shown = [*self.prefix_ids, *shown] if self.kind == BLOCK_CAUSAL else shown
        ids = np.array([*shown, *continuation], dtype=np.int64)
        return Text(ids, min(max(len(shown), self.skips_first_token), len(ids)))

    def check_ids(self, text: Text, number: int) -> None:
        if self.mask_id is not None and (text.ids == self.mask_id).any():
            raise ValueError(f"Text {number} holds the mask token (id {self.mask_id}). Remove it from the text.")
        if len(outside := text.ids[(text.ids < 0) | (text.ids >= (self.network.num_embeddings or np.inf))]):
            raise ValueError(f"Text {number} holds the id {outside[0]}, which the model lacks. Use its own tokenizer.")


def _own_conventions(network: Network) -> Conventions | None:
    """Returns the conventions that the model itself declares, or `None` if it is causal."""
    model = network.model
    if not isinstance(model, PreTrainedModel):
        if is_peft_model(model):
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


def _special_ids(conventions: Conventions, tokenizer: Any, start: list[int]) -> tuple[list[int], list[int]]:
    """Returns the special tokens before and after each text.

    For texts given as ids, `tokenizer` is `None`, and only the start token that shifted logits need is added.
    """
    prefix_ids, suffix_ids = ([], []) if tokenizer is None else added_special_tokens(tokenizer)
    if conventions.shift_logits or (conventions.starts_with_bos and tokenizer is not None):
        prefix_ids = prefix_ids or start
    if conventions.shift_logits and not prefix_ids:
        raise ValueError("Shifted logits need a token before the text. Pass a `tokenizer=` that has a `bos_token`.")
    return prefix_ids, [] if conventions.attention == BLOCK else suffix_ids


def _first_id(sources: Sequence[Any], *names: str) -> list[int]:
    """Returns the first token id that is set under one of `names` in `sources`, as a list of one id or none."""
    values = (getattr(source, name, None) for name in names for source in sources)
    return next((np.ravel(value)[:1].tolist() for value in values if value is not None), [])


def _window(model: Any, tokenizer: Any, given: int | None) -> int | None:
    """Returns the window length, by default the model's context, or `None` if there is no limit."""
    if not isinstance(model, PreTrainedModel):
        return given
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if isinstance(model.config, LMToolsConfig):
        if model.config.position_embedding_type != "learned":
            return given or limit
    elif limit:
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        if (padding := getattr(table, "padding_idx", None)) is not None:  # RoBERTa's positions start after this.
            limit -= padding + 1
    elif getattr(tokenizer, "model_max_length", LARGE_INTEGER) < LARGE_INTEGER:
        return given or tokenizer.model_max_length
    if given and limit and given > limit:
        raise ValueError(f"`window` is {given}, but the model's context is {limit} tokens. Pass at most that.")
    return given or limit


def _stride(given: int | None, capacity: int | None, block_size: int, reserve_one: bool) -> int | None:
    """Returns the stride, by default half a window.

    `reserve_one` keeps one token of context, from which a causal model with no start token predicts the first.
    """
    if capacity is None:
        return None
    if capacity - reserve_one < block_size:
        raise ValueError(f"A window fits {capacity} tokens, less than a block. Raise `window` or lower `block_size`.")
    if given is not None and (given % block_size or given > capacity - reserve_one):
        raise ValueError(f"`stride` is {given}. Pass a multiple of {block_size} of at most {capacity - reserve_one}.")
    return given or max(capacity // 2 // block_size, 1) * block_size
