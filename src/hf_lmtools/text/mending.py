"""Holds a translated segment against its original, and puts right what can be put right in place."""

from collections import Counter

from .layout import Layout
from .numbers import read_number, respell
from .spans import Kind, Span, find_spans

Edit = tuple[Span, str]


def mend(original: Layout, start: int, end: int, output: str, language: str) -> str | None:
    """Returns `output` with all the spans of that part of `original` in it, or `None` if there is no sure way."""
    if not (spans := original.spans_in(start, end)):
        return output
    found = find_spans(output, original.lacking)
    wanted = {kind: [original.text[span.start : span.end] for span in spans if span.kind is kind] for kind in Kind}
    present = {kind: [(span, output[span.start : span.end]) for span in found if span.kind is kind] for kind in Kind}

    literals = (text for _, text in present[Kind.LITERAL])
    if not all(literal in literals for literal in wanted[Kind.LITERAL]):  # in order, or tags could change places
        return None
    numbers = _number_edits(wanted[Kind.NUMBER], original.language, present[Kind.NUMBER], language)
    quotes = _quote_edits(wanted[Kind.QUOTE], present[Kind.QUOTE])
    if numbers is None or quotes is None:
        return None
    for span, text in sorted(numbers + quotes, key=lambda edit: -edit[0].start):
        output = output[: span.start] + text + output[span.end :]
    return output


def _number_edits(wanted: list[str], source: str, present: list[Edit], target: str) -> list[Edit] | None:
    """Numbers may change places, and `two` may become `2`."""
    owed, strays = Counter(read_number(number, source) for number in wanted), []
    for span, text in present:
        if owed[value := read_number(text, target)]:
            owed[value] -= 1
        else:
            strays.append((span, text))
    spelled = {read_number(number, source): respell(number, source, target) for number in wanted}
    missing = [spelled[value] for value in owed.elements()]
    if not missing:
        return []
    # Of several wrong numbers, only their digits can tell which belongs where.
    same_digits = [_digits(text) for _, text in strays] == list(map(_digits, missing))
    if same_digits or len(strays) == len(missing) == 1:
        return [(span, number) for (span, _), number in zip(strays, missing, strict=True)]
    return None


def _digits(number: str) -> list[int]:
    return [int(character) for character in number if character.isdecimal()]


def _quote_edits(wanted: list[str], present: list[Edit]) -> list[Edit] | None:
    """A translator that lacks curly quotes reads and writes straight ones, which get their shape back here."""
    if all(quote.isascii() for quote in wanted):
        return []
    if len(wanted) != len(present):
        return None
    return [(span, quote) for (span, text), quote in zip(present, wanted, strict=True) if text.isascii()]
