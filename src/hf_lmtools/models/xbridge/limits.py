"""Checks on users' texts, with errors that say which text is at fault."""

from collections.abc import Iterable, Sequence
from typing import cast

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

Texts = str | Sequence[str]

UNSTATED_LIMIT = 1_000_000
# No tokenizer averages this on real text, so a longer one is refused without the time it takes to tokenise it.
MAX_CHARACTERS_PER_TOKEN = 32
EXCERPT_CHARACTERS = 40


def token_limit(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig | None = None) -> int:
    text_config = config if config is None or config.is_encoder_decoder else config.get_text_config()
    positions = getattr(text_config, "max_position_embeddings", None) or UNSTATED_LIMIT
    return int(min(tokenizer.model_max_length, positions))


def per_text(languages: Texts | None, name: str, count: int, hint: str = "") -> list[str]:
    tags = [languages] * count if languages is None or isinstance(languages, str) else list(languages)
    if len(tags) != count:
        raise ValueError(f"`{name}` has {len(tags)} entries for {count} texts. Pass one, or one a text.{hint}")
    if not all(isinstance(tag, str) for tag in tags):
        raise ValueError(f"A language is missing. Pass `{name}`, such as 'de' or 'deu_Latn'.")
    return cast(list[str], tags)


def targets_per_text(tgt_lang: Texts | None, tgt_langs: Sequence[str] | None, count: int) -> list[list[str]]:
    if tgt_langs is None:
        return [[tag] for tag in per_text(tgt_lang, "tgt_lang", count, " For several a text, use `tgt_langs`.")]
    if tgt_lang is not None or isinstance(tgt_langs, str) or not tgt_langs:
        raise ValueError("Pass either `tgt_lang`, or a list of languages as `tgt_langs`.")
    return [list(tgt_langs)] * count


def check_texts(texts: Texts, name: str, limit: int, count: int | None = None) -> list[str]:
    """Returns the texts as a list, without white space around them."""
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
