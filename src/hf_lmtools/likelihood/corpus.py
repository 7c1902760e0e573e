"""The texts to score: checked before any is scored, and tokenised a few at a time."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

import xxhash

from .scored_model import ScoredModel, Tokens
from .windows import Text

TEXTS_AT_ONCE = 256


def checked_texts(texts: Any, name: str = "texts") -> list[Tokens]:
    """All strings, or all lists of ids. One string is one text."""
    if isinstance(texts, Mapping) or not isinstance(texts, Iterable):
        raise TypeError(f"`{name}` is a {type(texts).__name__}. Pass a list of strings, or of lists of token ids.")
    rows = [texts] if isinstance(texts, str) else [row.tolist() if hasattr(row, "tolist") else row for row in texts]
    for number, row in enumerate(rows):
        is_ids = isinstance(row, list | tuple) and all(issubclass(kind, Integral) for kind in set(map(type, row)))
        if not (isinstance(row, str) if isinstance(rows[0], str) else is_ids):
            raise TypeError(f"`{name}[{number}]` is {row!r:.40}. Pass only strings, or only lists of token ids.")
    return rows


def _with_the_space_on_the_text(prompt: Any, text: Any) -> tuple[Any, Any]:
    """Most tokenizers join a space to the next word, and every model should score the same characters."""
    kept = prompt.rstrip(" ") if text else prompt
    return kept, prompt[len(kept) :] + text


class ScoredCorpus:
    def __init__(self, texts: Any, prompts: Any) -> None:
        self.texts = checked_texts(texts)
        if not any(self.texts):
            raise ValueError("There is nothing to score. Pass at least one text that is not empty.")
        self.is_text = isinstance(self.texts[0], str)
        self.has_prompts = prompts is not None
        self.prompts = checked_texts(prompts, "prompts") if self.has_prompts else ["" if self.is_text else ()]
        if isinstance(prompts, str) or not self.has_prompts:
            self.prompts = self.prompts * len(self.texts)
        if len(self.prompts) != len(self.texts) or isinstance(self.prompts[0], str) != self.is_text:
            raise ValueError(f"Pass one prompt for each of the {len(self.texts)} texts, in the same form as the texts.")
        if self.is_text and self.has_prompts:
            pairs = list(map(_with_the_space_on_the_text, self.prompts, self.texts))
            self.prompts, self.texts = [prompt for prompt, _ in pairs], [text for _, text in pairs]

    def encoded(self, subject: ScoredModel) -> Iterator[Text]:
        for start in range(0, len(self.texts), TEXTS_AT_ONCE):
            yield from subject.encode(*(rows[start : start + TEXTS_AT_ONCE] for rows in (self.texts, self.prompts)))

    def byte_counts(self) -> list[int | None]:
        return [len(text.encode()) if isinstance(text, str) else None for text in self.texts]

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        for pair in zip(self.prompts, self.texts, strict=True):
            digest.update(repr([row if isinstance(row, str) else list(map(int, row)) for row in pair]).encode())
        return digest.hexdigest()
