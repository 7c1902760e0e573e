"""Reads a glossary of terms that must stay untranslated or have a fixed translation, and finds them in a text."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import regex
import yaml

from .languages import ENGLISH, UNSPACED_LETTERS, as_tag, match_code, parse_tag
from .spans import Kind, Span

Terms = Mapping[str, Mapping[str, str] | None]
"""Maps each English term to its translations by language, or to `None` if it is never translated."""
_WORD_CHARACTER = rf"[[\p{{L}}\p{{N}}]--[{UNSPACED_LETTERS}]]"


class Glossary:
    """Finds a glossary's terms in any of its languages, and gives their form in another."""

    def __init__(self, terms: Terms) -> None:
        if not isinstance(terms, Mapping):
            raise ValueError(f'The glossary is {terms!r:.60}. Use a mapping such as {{"refund": {{"de": "..."}}}}.')
        self.kept = [term for term, forms in terms.items() if forms is None]
        self.translated: list[dict[str, str]] = []
        for term, forms in terms.items():
            is_valid = forms is None or isinstance(forms, Mapping)
            if not (is_valid and all(map(_is_text, (term, *(forms or {}).values())))):
                raise ValueError(f'The glossary\'s entry {term!r} must be None, or texts by language: {{"de": "..."}}.')
            if unknown := [tag for tag in forms or () if parse_tag(as_tag(str(tag))) is None]:
                raise ValueError(f"The glossary's entry {term!r} has the unknown language {unknown[0]!r}. Correct it.")
            if forms:
                self.translated.append({ENGLISH: term} | {as_tag(tag): form.strip() for tag, form in forms.items()})
        self._kept_pattern = _any_of(self.kept, 0)
        self._pairs: dict[tuple[str, str], tuple[regex.Pattern, dict[str, str]]] = {}

    @classmethod
    def of(cls, source: Terms | str | Path) -> "Glossary":
        """Builds a glossary from a mapping of terms, or from a JSON or YAML file that holds one."""
        if not isinstance(source, str | Path):
            return cls(source)
        try:
            # BaseLoader keeps strings. Others would turn the language `no` into False and the term `404` into a number.
            terms = yaml.load(Path(source).read_text(encoding="utf-8-sig").replace("\t", " "), yaml.BaseLoader)
        except (yaml.YAMLError, UnicodeDecodeError) as error:
            raise ValueError(f"The glossary {source} must be JSON or YAML in UTF-8: {error}") from None
        return cls(_with_nulls(terms))

    def as_instruction(self, language: str) -> str:
        """Returns the terms as a phrase for the system prompt of an LLM that answers in `language` itself."""
        forms = ((each[ENGLISH], _form_in(each, language)) for each in self.translated)
        kept = [f'"{term}"' for term in self.kept]
        return ", ".join(kept + [f'"{own}" for "{term}"' for term, own in forms if own])

    def translate_terms(self, text: str, source: str, target: str) -> str:
        """Returns `text` with the glossary's terms translated into `target`, and everything else unchanged."""
        for span in reversed(self.spans(text, 0, len(text), source, target)):
            text = text[: span.start] + span.replacement + text[span.end :] if span.replacement else text
        return text

    def spans(self, text: str, start: int, end: int, source: str, target: str) -> list[Span]:
        """Returns a span for each term in `text[start:end]`, with the form that a translation into `target` needs."""
        if (source, target) not in self._pairs:
            pairs = ((_form_in(each, source), _form_in(each, target)) for each in self.translated)
            forms = {own.lower(): other for own, other in pairs if own and other}
            self._pairs[source, target] = _any_of(list(forms), regex.IGNORECASE), forms
        pattern, forms = self._pairs[source, target]
        found = [Span(term.start(), term.end(), Kind.TERM) for term in self._kept_pattern.finditer(text, start, end)]
        for match in pattern.finditer(text, start, end):
            form = forms.get(" ".join(match[0].lower().split()), match[0])
            if match.start() == start and match[0][0].isupper():
                form = form[0].upper() + form[1:]
            found.append(Span(match.start(), match.end(), Kind.TERM, form))
        return found


def _form_in(forms: dict[str, str], language: str) -> str | None:
    return forms.get(match_code(language, tuple(forms)) or "")


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _with_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_nulls(each) for key, each in value.items()}
    return None if value in ("", "~", "null") else value


def _any_of(terms: list[str], flags: int) -> regex.Pattern:
    """Returns a pattern for any of the terms. It matches whole words only, except in scripts without spaces."""

    def form(term: str) -> str:
        before, after = (regex.match(f"(?V1){_WORD_CHARACTER}", letter) for letter in (term[0], term[-1]))
        words = r"\s+".join(map(regex.escape, term.split()))
        return f"(?<!{_WORD_CHARACTER})" * bool(before) + words + f"(?!{_WORD_CHARACTER})" * bool(after)

    return regex.compile("|".join(map(form, sorted(terms, key=len, reverse=True))) or "(?!)", flags | regex.V1)
