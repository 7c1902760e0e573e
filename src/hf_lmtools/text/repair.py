"""Checks a translated sentence against its source, and puts the document's markup back into it."""

import html
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import regex

from .languages import has_spaces
from .layout import MARKUP, Layout
from .numbers import in_digits_of, respell
from .quantities import checked_numbers, quantities_in
from .sentences import on_one_line
from .spans import Kind, Span

SLOT = "\0"
"""Takes a span's place while the words around it are checked, escaped and wrapped."""
LOOKALIKE = Span(0, 0, Kind.CHARACTER)
"""Marks prose that has the same characters as some of the sentence's markup, and must not be mistaken for it."""
MIN_LENGTH_SHARE, MIN_CHECKED_LENGTH = 0.3, 40
_LOOP = regex.compile(r"(?<!\p{L})(\p{L}[^\0]{0,40}?)(?:[\s,.]+\1){3,}|(\p{Lo}[^\s\d\0]{0,15}?)\2{4,}")
_DENSE = regex.compile(r"[\p{Han}\p{Hangul}\p{Hiragana}\p{Katakana}\p{Ethiopic}]")
_STARTS_A_BLOCK = r"[-+*#>=|~`<]|\d+[.)]"


class Checked(NamedTuple):
    """Holds the result of checking one translated sentence."""

    text: str | None
    """The sentence as it goes into the document, or `None` if it has lost a span that must survive."""
    fault: str | None = None
    needs_placeholders: Literal["spans", "numbers"] | None = None
    """What a retry should replace with placeholders. `"numbers"` includes the spans."""


class Slot(NamedTuple):
    """Holds a span as the model is `expected` to write it, and as it is `written` into the document."""

    expected: str
    written: str
    span: Span | None

    @property
    def is_translated_term(self) -> bool:
        """Returns whether this is a translated glossary term, which may be in another case or inside a compound."""
        return self.span is not None and self.span.kind is Kind.TERM and self.expected == self.span.replacement


@dataclass
class Sentence:
    """Prepares one segment of a layout for translation into `target`, and checks the result."""

    layout: Layout
    start: int
    end: int
    target: str
    terms: Sequence[Span] = ()

    @cached_property
    def pieces(self) -> list[tuple[str, Span | None]]:
        return list(self.layout.pieces(self.start, self.end, self.terms))

    @cached_property
    def text(self) -> str:
        """Returns the model's input for the first attempt."""
        return on_one_line("".join(text for text, _ in self.pieces))

    @cached_property
    def prose(self) -> str:
        return " ".join("".join(SLOT if span else text for text, span in self.pieces).split())

    @property
    def original(self) -> str:
        return self.layout.text[self.start : self.end]

    def slots(self) -> list[Slot]:
        """Returns the slots that a translation of `text` should contain."""
        slots, marks = [], {text for text, span in self.pieces if span and span.kind in MARKUP}
        for text, span in self.pieces:
            if span:
                expected = span.replacement if span.kind is Kind.TERM and span.replacement else text
                slots.append(Slot(expected, self._written(span), span))
            else:
                slots += [Slot(mark, mark, LOOKALIKE) for mark in marks for _ in range(text.count(mark))]
        return slots

    def masked(self, with_numbers: bool) -> tuple[str, list[Slot]]:
        """Returns the sentence with a placeholder for each span and optionally each number, and their slots."""
        letter = next((each for each in "XQZ" if not regex.search(rf"(?i){each} ?\d", self.text)), "XQ")
        parts, slots = [], list[Slot]()

        def add(written: str, span: Span | None) -> None:
            slots.append(Slot(f"{letter}{len(slots) + 1}", written, span))
            parts.append(f" {slots[-1].expected} ")

        for text, span in self.pieces:
            place = 0
            for number in quantities_in(text, self.layout.language) if with_numbers and not span else ():
                if regex.fullmatch(r"[\d\W]+", number.written):
                    parts.append(text[place : number.start])
                    add(in_digits_of(respell(number.written, self.layout.language, self.target)), None)
                    place = number.end
            if span:
                add(self._written(span), span)
            else:
                parts.append(text[place:])
        return regex.sub(r"(?<=\d) (?=[.,;:!?](?: |$))", "", " ".join("".join(parts).split())), slots

    def _written(self, span: Span) -> str:
        return span.replacement or self.layout.text[span.start : span.end]

    def checked(self, output: str, slots: Sequence[Slot], repair: bool = True) -> Checked:
        """Finds `slots` in a translation, checks the words around them, and restores the document's markup."""
        output = on_one_line(output.replace(SLOT, ""))
        if output == self.text and not any(span.replacement for span in self.terms):
            return Checked(self.original)
        if not output:
            return Checked(self.original, "nothing was written, so it is left as it was")
        words, found = _with_slots(output, slots)
        present = {(slot.expected, slot.span) for slot in found}
        lost = [slot for slot in slots if (slot.expected, slot.span) not in present and slot.span is not LOOKALIKE]
        if not repair:
            return Checked(self._with_markup(words, found))
        if needed := [slot for slot in lost if slot.span is None or slot.span.kind is not Kind.EMPHASIS]:
            return Checked(None, f"{needed[0].written[:40]!r} was lost", "spans")
        if not _is_nested(slots, found):
            return Checked(None, "its tags changed places", "spans")
        # Masked numbers are restored first, so that they get checked. Unpaired emphasis would show, so it is dropped.
        fillings = [
            slot.written if slot.span is None else "" if lost and _is_emphasis(slot) else SLOT for slot in found
        ]
        words = _filled(words.split(SLOT), fillings)
        words = words.replace("  ", " ").strip() if lost else words
        found = [slot for slot, filling in zip(found, fillings, strict=True) if filling == SLOT]
        words, fault = checked_numbers(self.prose, self.layout.language, words, self.target)
        text = self._with_markup(words, found)
        if fault:
            return Checked(text, fault, "numbers")
        if fault := _degeneration(self.prose, words):
            return Checked(text, fault)
        return Checked(text, "its emphasis was lost", "spans") if lost else Checked(text)

    def _with_markup(self, words: str, slots: Sequence[Slot]) -> str:
        """Escapes `words` for their context, restores the source's line breaks, and fills in the slots."""
        spans, context = self.layout.spans_in(self.start, self.end), self.layout.contexts.get(self.start)
        if not (spans or slots or context):
            return words
        entities = {html.unescape(self._written(span)) for span in spans if span.kind is Kind.CHARACTER}
        for character in '&<>"':
            if character in entities or (context == "html" and character not in f'{self.prose}"'):
                words = words.replace(character, html.escape(character))
        words = words.replace("|", "\\|") if context == "cell" else words
        breaks = [self._written(span) for span in spans if span.kind is Kind.BREAK]
        parts = words.split(SLOT)
        for index, slot in enumerate(slots):
            if slot.span and slot.span.kind in MARKUP:
                self._remove_inner_space(parts, index, slot.span)
        parts = _wrapped(SLOT.join(parts), breaks, self.target).split(SLOT)
        return _filled(parts, [slot.written for slot in slots])

    def _remove_inner_space(self, parts: list[str], index: int, span: Span) -> None:
        """Removes a space that the model added inside markup, since `** bold **` does not render as bold."""
        text, is_closing = self.layout.text, _is_closing(self.layout.text, span)
        if is_closing and not text[span.start - 1].isspace():
            parts[index] = parts[index].rstrip(" ")
        elif not is_closing and not text[span.end : span.end + 1].isspace():
            parts[index + 1] = parts[index + 1].lstrip(" ")


def _filled(parts: Sequence[str], fillings: Sequence[str]) -> str:
    return "".join(part + filling for part, filling in zip(parts, [*fillings, ""], strict=True))


def _is_closing(text: str, span: Span) -> bool:
    if span.kind is Kind.TAG:
        return text.startswith(("</", "]"), span.start)
    return span.start > 0 and not regex.match(r"[\s\p{Ps}\p{Pi}]", text[span.start - 1])


def _is_emphasis(slot: Slot) -> bool:
    return slot.span is not None and slot.span.kind is Kind.EMPHASIS


def _with_slots(output: str, slots: Sequence[Slot]) -> tuple[str, list[Slot]]:
    """Returns the output with `SLOT` in place of each slot that it contains, and those slots in the output's order."""
    if not slots:
        return output, []
    waiting, found, forms = defaultdict(deque), [], {}  # type: ignore[var-annotated]
    for slot in slots:
        waiting[key := slot.expected.upper().replace(" ", "")].append(slot)
        is_whole_word = not slot.is_translated_term
        before = "(?<![A-Za-z0-9])" * (is_whole_word and slot.expected[0].isascii() and slot.expected[0].isalnum())
        after = "(?![A-Za-z0-9])" * (is_whole_word and slot.expected[-1].isascii() and slot.expected[-1].isalnum())
        spellings = (regex.escape(each, literal_spaces=True) for each in {slot.expected, slot.expected.upper()})
        forms[key] = f"{before}(?:{'|'.join(spellings).replace(' ', ' ?')}){after}"

    def take(match: regex.Match[str]) -> str:
        if not (queue := waiting.get(match[0].upper().replace(" ", ""))):
            return match[0]
        if (slot := queue.popleft()).span is LOOKALIKE:
            return match[0]
        found.append(slot._replace(written=match[0]) if slot.is_translated_term else slot)
        return SLOT

    words = regex.sub("|".join(forms[key] for key in sorted(forms, key=len, reverse=True)), take, output, flags=regex.I)
    return words, found


def _is_nested(wanted: Sequence[Slot], found: Sequence[Slot]) -> bool:
    """Returns whether the tags pair up as in the source. Whole pairs may change places."""

    def pairs(slots: Sequence[Slot]) -> list[tuple[str, str]]:
        opened, closed = list[str](), []
        for tag in (slot.written for slot in slots if slot.span and slot.span.kind is Kind.TAG):
            if tag.startswith(("</", "]")):
                closed.append((opened.pop() if opened else "", tag))
            elif not tag.startswith(("\\", "<img")):
                opened.append(tag)
        return sorted(closed)

    return pairs(wanted) == pairs(found)


def _degeneration(source: str, output: str) -> str | None:
    """Returns a description of the fault if a translation is stuck in a loop or is far too short."""
    words = output.lower().replace(",", "").split()
    may_loop = len(words) - len(set(words)) >= 2 or max(map(len, words), default=0) > 12  # The search is slow.
    if may_loop and _LOOP.search(output.lower()) and not _LOOP.search(source.lower()):
        return "it repeats itself"
    if 2 * len(output) > len(source):
        return None
    length, own = (len(text) + 2 * len(_DENSE.findall(text)) for text in (source, output))
    return "it is far too short" if length >= MIN_CHECKED_LENGTH and own < MIN_LENGTH_SHARE * length else None


def _wrapped(words: str, breaks: list[str], language: str) -> str:
    """Breaks a sentence into as many lines as its source had, avoiding any line that would start like markup."""
    if not breaks:
        return words
    gaps = " " if has_spaces(language) or " " in words else r"(?<=\X)(?=\p{L})"
    places = [match.span() for match in regex.finditer(rf"(?<!^){gaps}(?!{_STARTS_A_BLOCK})", words)]
    parts, done, first = [], 0, 0
    for number, line_break in enumerate(breaks[: len(places)], 1):
        last = len(places) - (min(len(breaks), len(places)) - number)  # The later breaks need places too.
        wanted = len(words) * number / (len(breaks) + 1)
        first = min(range(first, last), key=lambda index: abs(places[index][0] - wanted))
        parts += [words[done : places[first][0]], line_break]
        done, first = places[first][1], first + 1
    return "".join([*parts, words[done:]])
