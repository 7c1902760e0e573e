"""Validates the texts before any is scored, and tokenises them in chunks to bound the memory."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

import xxhash

from .scored_model import ScoredModel, Tokens
from .windows import Text

TEXTS_AT_ONCE = 256


def checked_texts(texts: Any, name: str = "texts") -> list[Tokens]:
    """Returns the texts as a list, after checking that all are strings or all are lists of token ids.

    A single string counts as one text. `name` is the argument that an error message blames.
    """
    if isinstance(texts, Mapping) or not isinstance(texts, Iterable):
        raise TypeError(f"`{name}` is a {type(texts).__name__}. Pass a list of strings, or of lists of token ids.")
    rows = [texts] if isinstance(texts, str) else [row.tolist() if hasattr(row, "tolist") else row for row in texts]
    for number, row in enumerate(rows):
        is_ids = isinstance(row, list | tuple) and all(issubclass(kind, Integral) for kind in set(map(type, row)))
        if not (isinstance(row, str) if isinstance(rows[0], str) else is_ids):
            raise TypeError(f"`{name}[{number}]` is {row!r:.40}. Pass only strings, or only lists of token ids.")
    return rows


def _move_trailing_spaces(prompt: Any, text: Any) -> tuple[Any, Any]:
    """Moves a prompt's trailing spaces to the start of its text.

    Most tokenizers attach a space to the next word, and every model should score the same characters.
    """
    kept = prompt.rstrip(" ") if text else prompt
    return kept, prompt[len(kept) :] + text


class ScoredCorpus:
    """Holds the texts to score, with one prompt, possibly empty, for each."""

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
            pairs = list(map(_move_trailing_spaces, self.prompts, self.texts))
            self.prompts, self.texts = [prompt for prompt, _ in pairs], [text for _, text in pairs]

    def encoded(self, scored: ScoredModel) -> Iterator[Text]:
        for start in range(0, len(self.texts), TEXTS_AT_ONCE):
            yield from scored.encode(*(rows[start : start + TEXTS_AT_ONCE] for rows in (self.texts, self.prompts)))

    def byte_counts(self) -> list[int | None]:
        return [len(text.encode()) if isinstance(text, str) else None for text in self.texts]

    def digest(self) -> str:
        """Returns a hash of the prompts and texts, which shows whether two runs scored the same corpus."""
        digest = xxhash.xxh3_128()
        for pair in zip(self.prompts, self.texts, strict=True):
            digest.update(repr([row if isinstance(row, str) else list(map(int, row)) for row in pair]).encode())
        return digest.hexdigest()
