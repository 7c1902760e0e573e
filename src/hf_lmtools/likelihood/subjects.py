"""Finds out what kind of model was passed, and how it reads a text."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING
from transformers.tokenization_utils_base import LARGE_INTEGER

from ..models.foreign.checkpoint import ForeignCheckpoint
from ..models.foreign.conventions import BLOCK, FULL, UNSTATED, Conventions, Stated
from ..models.foreign.families import check_is_native
from ..models.lmtools.configuration_lmtools import LMToolsConfig
from ..nn.precision import default_device
from ..nn.tokens import encode_as_text, special_frame
from ..nn.views import unwrapped
from .denoisers import BlockCausal, Denoiser, FullAttention
from .network import Network
from .windows import Layout, Text

CAUSAL, BLOCK_CAUSAL, FULL_ATTENTION = "causal", "block-causal", "full attention"

Tokens = str | Sequence[int]


def load_model(model: Any, device: torch.device | None = None, stated: Stated = UNSTATED, tokenizer: Any = None) -> Any:
    """Loads an id or a folder; on a CPU in fp32. Any other model stays where and as it is."""
    if not isinstance(model, str | Path):
        if not callable(model):
            raise TypeError(f"`model` is {model!r}. Pass a model, its id or folder, or a callable from ids to logits.")
        config = getattr(model, "active_peft_config", None)  # adapters that sit in the layers need no wrapper
        model = model.get_base_model() if config is not None and not config.is_prompt_learning else model
        model = getattr(model, "_orig_mod", model)  # compiled, it would compile anew for every batch's shape
        return unwrapped(model) if hasattr(model, "_original_forward") else model  # a trainer's mixed precision
    device = device or default_device()
    dtype = torch.float32 if device.type == "cpu" else "auto"
    if foreign := ForeignCheckpoint.find(model):
        return foreign.model(foreign.conventions(stated, tokenizer), dtype).to(device)
    config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    if isinstance(config, LMToolsConfig):
        is_masked = config.objective != "causal"
    else:
        is_masked = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    options = {"dtype": dtype, "output_loading_info": True, "trust_remote_code": False}
    loaded, report = (AutoModelForMaskedLM if is_masked else AutoModelForCausalLM).from_pretrained(model, **options)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{model} lacks {missing[0]!r}, which would be random. Pass a checkpoint with its LM head.")
    return loaded.to(device)


def load_tokenizer(tokenizer: Any, model: Any = None) -> Any:
    """Loads an id or a folder; by default the model's."""
    source = getattr(model, "name_or_path", "") if tokenizer is None else tokenizer
    if not isinstance(source, str | Path):
        return source
    foreign = ForeignCheckpoint.find(source) if source else None
    if source and foreign is None:
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if foreign is None or (found := foreign.tokenizer()) is None:
        raise ValueError("This model names no tokenizer. Pass `tokenizer=`, or the texts as lists of token ids.")
    return found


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
class Subject:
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
    ) -> "Subject":
        """`frames_text` says whether texts come as strings, and so get the tokenizer's special tokens."""
        config = getattr(model, "config", None)
        check_is_native(f"This {type(model).__name__}", getattr(config, "model_type", None))
        network = Network(model, **network_options)
        sources = (tokenizer, config) if frames_text else (config, tokenizer)
        start, after = _first_id(sources, "bos_token_id", "eos_token_id"), list[int]()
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

        window = _window(model, tokenizer, window)
        # A causal model does not read a window's last token; a block-causal one counts its start as part of the text.
        room = window and window - {CAUSAL: len(before) - 1, BLOCK_CAUSAL: 0}.get(kind, len(before) + len(after))
        stride = _stride(stride, room, block_size or 1, spare=kind == CAUSAL and not before)
        layout = Layout(block_size, room, stride, aligned=kind == BLOCK_CAUSAL)
        return cls(kind, network, tokenizer, window, layout, before, after, mask_id, shifts)

    def denoiser(self, network: Network) -> Denoiser:
        assert self.mask_id is not None
        if self.kind == BLOCK_CAUSAL:
            assert self.layout.block_size is not None
            return BlockCausal(network, self.mask_id, self.layout.block_size)
        return FullAttention(network, self.mask_id, (self.before, self.after), self.shifts_logits)

    def encode(self, texts: Sequence[Any], prompts: Sequence[Any]) -> list[Text]:
        """A token that spans the end of a prompt would belong to both, so such a pair is tokenised apart."""
        if not isinstance(texts[0], str):
            return [self.text_of(list(prompt), list(text)) for text, prompt in zip(texts, prompts, strict=True)]
        joined = encode_as_text(self.tokenizer, [prompt + text for text, prompt in zip(texts, prompts, strict=True)])
        starts = encode_as_text(self.tokenizer, prompts) if any(prompts) else [[]] * len(texts)
        return [
            self.text_of(
                start, ids[len(start) :] if ids[: len(start)] == start else encode_as_text(self.tokenizer, [text])[0]
            )
            for text, start, ids in zip(texts, starts, joined, strict=True)
        ]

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
