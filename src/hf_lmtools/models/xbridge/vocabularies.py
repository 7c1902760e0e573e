"""Tokenises and checks text for each backbone, and knows how each translator family marks languages."""

import json
import re
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, cast

from tokenizers.models import Unigram
from torch import Tensor
from transformers import BatchFeature, PreTrainedConfig, PreTrainedTokenizerBase, T5Tokenizer

from ...text.languages import checked_tag, resolve_code
from ..common.padding import pad_ids

Texts = str | Sequence[str]

# Tokenizers keep their options as mutable state, so two threads must not use one at the same time.
_TOKENIZER_LOCK = threading.Lock()
LANGUAGE_TOKEN = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2}")  # NLLB and mBART-50 use these.
MADLAD_TAG = re.compile(r"<2([a-z]{2,3}(?:_\w+)?)>")
T5_LANGUAGES = {"en": "English", "de": "German", "fr": "French", "ro": "Romanian"}
UNSTATED_LIMIT = 1_000_000
MAX_CHARACTERS_PER_TOKEN = 32  # No tokenizer averages this many, so a longer text is refused without tokenising it.
EXCERPT_CHARACTERS = 40
NO_CHARACTER = "\U0010ffff"  # Unicode never assigns it, so no vocabulary has it.
# NLLB's vocabulary has no curly quotes.
STRAIGHT_QUOTES = dict.fromkeys("\u201c\u201d\u201e\xab\xbb\u2039\u203a\u201a\u2018", '"') | {"\u2019": "'"}


class Vocabulary:
    """Wraps a tokenizer so that a special token typed in a user's text is treated as ordinary text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def control_ids(self) -> frozenset[int]:
        return frozenset(self.tokenizer.all_special_ids) - {self.tokenizer.unk_token_id}

    @property
    def pad_id(self) -> int:
        return self.tokenizer.pad_token_id or 0  # Masks are never derived from this id, so any id will do.

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        rows = self._tokenize(list(texts), split_special_tokens=True)["input_ids"]
        return [row if self.control_ids.isdisjoint(row) else self._spell_out(row) for row in rows]

    def encode_markup(self, markup: str) -> list[int]:
        """Encodes a piece of a prompt template, in which special tokens keep their meaning."""
        return self._tokenize(markup, split_special_tokens=False)["input_ids"]

    def decode(self, sequences: Any, skip_special_tokens: bool, **options: Any) -> list[str]:
        rows = [ids.tolist() if hasattr(ids, "tolist") else ids for ids in sequences]
        # Negative ids are the padding that Trainer adds. Some tokenizers would not skip their language codes.
        dropped = self.control_ids if skip_special_tokens else ()
        rows = [[token_id for token_id in row if token_id >= 0 and token_id not in dropped] for row in rows]
        with _TOKENIZER_LOCK:
            return [self.tokenizer.decode(row, skip_special_tokens=skip_special_tokens, **options) for row in rows]

    def spans(self, texts: Sequence[str]) -> list[list[tuple[int, int]]]:
        """Returns the range of characters that each token of each text covers."""
        if self.tokenizer.is_fast:
            return self._tokenize(list(texts), split_special_tokens=True, return_offsets_mapping=True)["offset_mapping"]
        # SentencePiece's pieces spell the text, with one space in front.
        lengths = [map(len, self.tokenizer.tokenize(text)) for text in texts]
        return [list(pairwise(accumulate(row, initial=-1))) for row in lengths]

    def _tokenize(self, text: str | list[str], **options: bool) -> dict[str, list]:
        with _TOKENIZER_LOCK:
            return self.tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False, **options)

    def _spell_out(self, ids: list[int]) -> list[int]:
        """Splits special tokens into characters. `split_special_tokens` misses a Unigram model's own `</s>` piece."""
        spelled = []
        for token_id in ids:
            if token_id in self.control_ids:
                spelled += self.tokenizer.convert_tokens_to_ids(list(self.tokenizer.convert_ids_to_tokens(token_id)))
            else:
                spelled.append(token_id)
        return spelled


def _correct_unknown_id(tokenizer: PreTrainedTokenizerBase) -> None:
    """Corrects a Unigram model's `<unk>` id. Transformers assumes T5's, which in MADLAD-400 is the id of `</s>`."""
    if not (tokenizer.is_fast and isinstance(pieces := tokenizer.backend_tokenizer.model, Unigram)):
        return
    found = pieces.tokenize(NO_CHARACTER)
    if len(found) == 1 and tokenizer.unk_token_id not in (None, found[0].id):
        state = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
        vocabulary = list(map(tuple, state["vocab"]))
        tokenizer.backend_tokenizer.model = Unigram(vocabulary, tokenizer.unk_token_id, state["byte_fallback"])


class EncoderVocabulary(Vocabulary):
    """Tokenises for an encoder that needs no language token, such as XLM-R or mT5."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer)
        _correct_unknown_id(tokenizer)
        self._is_unknown: dict[str, bool] = {}

    @cached_property
    def _straighten(self) -> dict[int, str]:
        return {ord(quote): STRAIGHT_QUOTES[quote] for quote in self.unknown_characters("".join(STRAIGHT_QUOTES))}

    def unknown_characters(self, text: str) -> set[str]:
        """Returns the characters of `text` that would become `<unk>`."""
        characters = {character for character in set(text) if not character.isspace()}
        if new := [character for character in characters if character not in self._is_unknown]:
            for character, ids in zip(new, super().encode(new), strict=True):
                self._is_unknown[character] = self.tokenizer.unk_token_id in ids
        return {character for character in characters if self._is_unknown[character]}

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return super().encode([text.translate(self._straighten) for text in texts])

    def spans(self, texts: Sequence[str]) -> list[list[tuple[int, int]]]:
        return super().spans([text.translate(self._straighten) for text in texts])

    def source_code(self, tag: str) -> str:
        """Returns the encoder's code for a source language, and refuses a language that it does not know."""
        return checked_tag(tag)

    def source_frame(self, tag: str) -> tuple[list[int], list[int]]:
        """Returns the special token ids that go before and after a source text."""
        self.source_code(tag)
        start, end = self.tokenizer.cls_token_id, self.tokenizer.sep_token_id
        return [] if start is None else [start], [self.tokenizer.eos_token_id if end is None else end]

    def sources(self, texts: Sequence[str], tags: Sequence[str]) -> list[list[int]]:
        """Returns the encoder's input ids for these texts in these languages, with special tokens."""
        frames = {tag: self.source_frame(tag) for tag in set(tags)}
        return [frames[tag][0] + ids + frames[tag][1] for ids, tag in zip(self.encode(texts), tags, strict=True)]


class TranslatorVocabulary(EncoderVocabulary):
    """Tokenises for a translator. `markers` holds, for each language code, the token ids that request that language."""

    reads_its_languages = False
    """This says whether it also translates from its target languages. T5 translates only from English."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, markers: dict[str, list[int]]) -> None:
        super().__init__(tokenizer)
        self.markers = markers

    def target_code(self, tag: str) -> str:
        return resolve_code(tag, self.markers)

    def target_marker(self, tag: str) -> list[int]:
        return self.markers[self.target_code(tag)]

    def padded_markers(self, tags: Sequence[str]) -> tuple[Tensor, Tensor]:
        markers = {tag: self.target_marker(tag) for tag in set(tags)}
        return pad_ids([markers[tag] for tag in tags], self.pad_id, left=True)

    def translation_inputs(self, texts: Sequence[str], sources: Sequence[str], targets: Sequence[str]) -> BatchFeature:
        """Returns the arguments of a bridge's `translate` for these texts and their source and target languages."""
        tensors = *pad_ids(self.sources(texts, sources), self.pad_id), *self.padded_markers(targets)
        names = "input_ids", "attention_mask", "tgt_lang_ids", "tgt_lang_mask"
        return BatchFeature(dict(zip(names, tensors, strict=True)))

    def targets(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*ids, self.tokenizer.eos_token_id] for ids in self.encode(texts)]


class TargetTokenVocabulary(TranslatorVocabulary):
    """Tokenises for a translator with one token per target language, such as MADLAD-400 with its `<2xx>` tags."""

    reads_its_languages = True

    @cached_property
    def control_ids(self) -> frozenset[int]:
        """Includes the language tokens, which some tokenizers treat as ordinary pieces."""
        return super().control_ids | {marker[-1] for marker in self.markers.values()}


class LanguageTokenVocabulary(TargetTokenVocabulary):
    """Tokenises for NLLB, M2M100 and mBART-50, whose language tokens also mark the source language."""

    def source_code(self, tag: str) -> str:
        return self.target_code(tag)

    def source_frame(self, tag: str) -> tuple[list[int], list[int]]:
        code, end = self.target_marker(tag), [self.tokenizer.eos_token_id]
        return ([], end + code) if getattr(self.tokenizer, "legacy_behaviour", False) else (code, end)


def vocabulary_for(tokenizer: PreTrainedTokenizerBase) -> EncoderVocabulary:
    """Wraps an encoder's or a translator's tokenizer in the class for its family."""
    if codes := getattr(tokenizer, "lang_code_to_id", None):  # M2M100 and mBART-50 have this table.
        return LanguageTokenVocabulary(tokenizer, {code: [token_id] for code, token_id in codes.items()})
    added = tokenizer.get_added_vocab()
    if markers := {token: [token_id] for token, token_id in added.items() if LANGUAGE_TOKEN.fullmatch(token)}:
        return LanguageTokenVocabulary(tokenizer, markers)
    if not isinstance(tokenizer, T5Tokenizer):
        return EncoderVocabulary(tokenizer)
    encode = Vocabulary(tokenizer).encode_markup
    if tags := [match for token in tokenizer.get_vocab() if (match := MADLAD_TAG.fullmatch(token))]:
        return TargetTokenVocabulary(tokenizer, {tag[1]: encode(tag[0]) for tag in tags})
    prompts = {code: encode(f"translate English to {name}:") for code, name in T5_LANGUAGES.items()}
    return TranslatorVocabulary(tokenizer, prompts)


def token_limit(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig | None = None) -> int:
    """Returns the most tokens that a model takes, according to its tokenizer and its config."""
    text_config = config if config is None or config.is_encoder_decoder else config.get_text_config()
    positions = getattr(text_config, "max_position_embeddings", None) or UNSTATED_LIMIT
    return int(min(tokenizer.model_max_length, positions))


def per_text(languages: Texts | None, name: str, count: int, hint: str = "") -> list[str]:
    """Returns one language per text from the argument `name`, which holds a single language or a list."""
    tags = [languages] * count if languages is None or isinstance(languages, str) else list(languages)
    if len(tags) != count:
        raise ValueError(f"`{name}` has {len(tags)} entries for {count} texts. Pass one, or one per text.{hint}")
    if not all(isinstance(tag, str) for tag in tags):
        raise ValueError(f"A language is missing. Pass `{name}`, such as 'de' or 'deu_Latn'.")
    return cast(list[str], tags)


def targets_per_text(tgt_lang: Texts | None, tgt_langs: Sequence[str] | None, count: int) -> list[list[str]]:
    """Returns each text's list of target languages."""
    if tgt_langs is None:
        return [[tag] for tag in per_text(tgt_lang, "tgt_lang", count, " For several per text, use `tgt_langs`.")]
    if tgt_lang is not None or isinstance(tgt_langs, str) or not tgt_langs:
        raise ValueError("Pass either `tgt_lang`, or a list of languages as `tgt_langs`.")
    return [list(tgt_langs)] * count


def check_texts(texts: Texts, name: str, limit: int, count: int | None = None) -> list[str]:
    """Returns the texts as a list, stripped of white space. Refuses a text that is empty or far over `limit` tokens."""
    texts = [texts] if isinstance(texts, str) else list(texts)
    if count is not None and len(texts) != count:
        raise ValueError(f"`{name}` has {len(texts)} entries for {count} texts. Pass one for each.")
    if not texts:
        raise ValueError(f"`{name}` is an empty list. Pass at least one text.")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise ValueError(f"`{name}[{index}]` is {text!r}. Pass strings only.")
        if not text.strip():
            raise ValueError(f"`{name}[{index}]` is empty. Remove it or fill it in.")
        if len(text) > limit * MAX_CHARACTERS_PER_TOKEN:
            raise _too_long(text, f"{len(text)} characters, far past the limit of {limit} tokens")
    return [text.strip() for text in texts]


def check_lengths(lengths: Iterable[int], texts: Sequence[str], role: str, limit: int) -> None:
    for length, text in zip(lengths, texts, strict=True):
        if length > limit:
            raise _too_long(text, f"it needs {length} of the {role}'s tokens, and the limit is {limit}")


def _too_long(text: str, size: str) -> ValueError:
    return ValueError(f"The text {text[:EXCERPT_CHARACTERS]!r}... is too long: {size}. Split it into shorter texts.")


def token_range(count: int, end_of: Callable[[int], int], start: int, end: int) -> tuple[int, int]:
    """Returns the range of tokens that overlap the characters `start:end`. Token `i` of `count` ends at `end_of(i)`."""
    # Each `end_of` call may decode a text. Most segments are a whole answer, so the two ends are tried first.
    tokens, near_end = range(count), max(count - 3, 0)
    first = 0 if end_of(0) > start else bisect_right(tokens, start, key=end_of)
    last = bisect_left(tokens, end, near_end if end_of(near_end) < end else 0, key=end_of)
    return first, min(last + 1, count)
