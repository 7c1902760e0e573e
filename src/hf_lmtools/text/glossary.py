"""Terms that stay as they are, or that have a fixed translation."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import regex
import yaml

from .languages import ENGLISH, UNSPACED_LETTERS, as_tag, match_code, parse_tag
from .spans import Kind, Span

Terms = Mapping[str, Mapping[str, str] | None]
"""Each English term with its form in other languages, or with `None` if it stays as it is in all."""
_EDGE = rf"[[\p{{L}}\p{{N}}]--[{UNSPACED_LETTERS}]]"


class Glossary:
    """Finds a glossary's terms in any of its languages, and gives their form in another."""

    def __init__(self, terms: Terms) -> None:
        if not isinstance(terms, Mapping):
            raise ValueError('A glossary looks like {"Red Rocket": None, "refund": {"de": "Erstattung"}}. Make it so.')
        self.kept = [term for term, forms in terms.items() if forms is None]
        self.translated: list[dict[str, str]] = []
        for term, forms in terms.items():
            is_valid = forms is None or isinstance(forms, Mapping)
            if not (
                is_valid and all(isinstance(each, str) and each.strip() for each in (term, *(forms or {}).values()))
            ):
                raise ValueError(f'The glossary\'s entry {term!r} must be None, or texts by language: {{"de": "..."}}.')
            if unknown := [tag for tag in forms or () if parse_tag(as_tag(str(tag))) is None]:
                raise ValueError(f"The glossary's entry {term!r} has the unknown language {unknown[0]!r}. Correct it.")
            if forms:
                self.translated.append({ENGLISH: term} | {as_tag(tag): form.strip() for tag, form in forms.items()})
        self._pairs: dict[tuple[str, str], tuple[regex.Pattern, dict[str, str]]] = {}

    @classmethod
    def of(cls, source: Terms | str | Path) -> "Glossary":
        """Takes the terms themselves, or a JSON or YAML file of them."""
        if not isinstance(source, str | Path):
            return cls(source)
        try:
            # All is read as text, or the language `no` and the term `404` would be a boolean and a number.
            terms = yaml.load(Path(source).read_text(encoding="utf-8-sig").replace("\t", " "), yaml.BaseLoader)
        except (yaml.YAMLError, UnicodeDecodeError) as error:
            raise ValueError(f"{source} is not JSON or YAML in UTF-8: {error}") from None
        return cls(_with_nulls(terms))

    def listed(self, language: str) -> str:
        """The terms in words, for an LLM that writes this language itself."""
        forms = ((each[ENGLISH], each.get(match_code(language, tuple(each)) or "")) for each in self.translated)
        return ", ".join(
            [*(f'"{term}"' for term in self.kept), *(f'"{own}" for "{term}"' for term, own in forms if own)]
        )

    def applied(self, text: str, source: str, target: str) -> str:
        """Returns `text` with only its terms put into `target`."""
        for span in reversed(self.spans(text, 0, len(text), source, target)):
            text = text[: span.start] + span.written + text[span.end :] if span.written else text
        return text

    @cached_property
    def _kept(self) -> regex.Pattern:
        return _any_of(self.kept, 0)

    def spans(self, text: str, start: int, end: int, source: str, target: str) -> list[Span]:
        """The terms in a part of `text`, each with what a translation into `target` must have for it."""
        if (source, target) not in self._pairs:
            pairs = (
                [forms.get(match_code(tag, tuple(forms)) or "") for tag in (source, target)]
                for forms in self.translated
            )
            forms = {own.lower(): other for own, other in pairs if own and other}
            self._pairs[source, target] = _any_of(list(forms), regex.IGNORECASE), forms
        pattern, forms = self._pairs[source, target]
        found = [Span(match.start(), match.end(), Kind.TERM) for match in self._kept.finditer(text, start, end)]
        for match in pattern.finditer(text, start, end):
            form = forms.get(" ".join(match[0].lower().split()), match[0])
            if match.start() == start and match[0][0].isupper():
                form = form[0].upper() + form[1:]
            found.append(Span(match.start(), match.end(), Kind.TERM, form))
        return found


def _with_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_nulls(each) for key, each in value.items()}
    return None if value in ("", "~", "null") else value


def _any_of(terms: list[str], flags: int) -> regex.Pattern:
    """Matches whole words only, where the script has them."""

    def form(term: str) -> str:
        before, after = (regex.match(f"(?V1){_EDGE}", letter) for letter in (term[0], term[-1]))
        words = r"\s+".join(map(regex.escape, term.split()))
        return f"{f'(?<!{_EDGE})' if before else ''}{words}{f'(?!{_EDGE})' if after else ''}"

    return regex.compile("|".join(map(form, sorted(terms, key=len, reverse=True))) or "(?!)", flags | regex.V1)
