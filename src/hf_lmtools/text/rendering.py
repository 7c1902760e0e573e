"""Translates whole texts with a function that translates sentences, and keeps their layout and spans."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import regex

from .languages import has_spaces
from .layout import Layout, Range
from .mending import mend
from .numbers import respell
from .spans import Kind

_FINAL_STOP = regex.compile(r"\s*\p{Sentence_Terminal}+$")


class Written(NamedTuple):
    text: str
    truncated: bool = False


class Unit(NamedTuple):
    """A segment, or a fragment of one, of the text of job number `job`."""

    job: int
    start: int
    end: int


Translate = Callable[[list[Unit]], Sequence[Sequence[Written]]]
"""Gives each unit in each of its job's languages."""


@dataclass
class Job:
    """A text, or a `part` of it, to be written in several languages."""

    layout: Layout
    languages: Sequence[str]
    part: Range | None = None

    @property
    def bounds(self) -> Range:
        return self.part or (0, len(self.layout.text))

    @property
    def segments(self) -> list[Range]:
        (start, end), segments = self.bounds, self.layout.segments
        first, last = bisect_right(segments, start, key=itemgetter(1)), bisect_left(segments, end, key=itemgetter(0))
        # In a text that still grows, an earlier part may have ended inside what is now one segment.
        start += self.layout.text[start : start + 1].isspace()
        return [(max(start, low), min(end, high)) for low, high in segments[first:last]]


def render(jobs: Sequence[Job], translate: Translate, repair: bool = True) -> list[list[Written]]:
    """Returns each job's text in each of its languages.

    A segment that lost a span and cannot be mended is translated again as the fragments between its spans, which
    are then copied. That costs fluency, so the whole segment is always tried first.
    """
    units = [Unit(index, *segment) for index, job in enumerate(jobs) for segment in job.segments]
    pieces: list[list[dict[Range, Written]]] = [[{} for _ in job.languages] for job in jobs]
    broken: dict[Unit, list[int]] = {}
    for unit, outputs in zip(units, translate(units) if units else (), strict=True):
        job = jobs[unit.job]
        for column, (text, truncated) in enumerate(outputs):
            mended: str | None = " ".join(text.split())
            if repair and mended:
                mended = mend(job.layout, unit.start, unit.end, mended, job.languages[column])
            if mended is None:
                for fragment in job.layout.fragments(unit.start, unit.end):
                    broken.setdefault(Unit(unit.job, *fragment), []).append(column)
            elif mended:  # where nothing was written, the original stays
                pieces[unit.job][column][unit.start, unit.end] = Written(mended, truncated)

    for unit, outputs in zip(broken, translate(list(broken)) if broken else (), strict=True):
        original = jobs[unit.job].layout.text[unit.start : unit.end]
        for column in broken[unit]:
            if text := _as_fragment(outputs[column].text, original):
                pieces[unit.job][column][unit.start, unit.end] = Written(text, outputs[column].truncated)
    return [
        [_join(job, language, written) for language, written in zip(job.languages, columns, strict=True)]
        for job, columns in zip(jobs, pieces, strict=True)
    ]


def _as_fragment(output: str, original: str) -> str:
    """Translators make a sentence of whatever they get."""
    output = " ".join(output.split())
    if not _FINAL_STOP.search(original):
        output = _FINAL_STOP.sub("", output)
    return output[0].lower() + output[1:] if original[0].islower() and output[1:2].islower() else output


def _join(job: Job, language: str, pieces: dict[Range, Written]) -> Written:
    layout, (place, last), parts = job.layout, job.bounds, []
    text, gains_spaces = layout.text, has_spaces(language) and not has_spaces(layout.language)
    loses_spaces = has_spaces(layout.language) and not has_spaces(language)
    for (start, end), written in sorted(pieces.items()):
        between = _kept(layout, place, start, language)
        if loses_spaces and between == " " and _FINAL_STOP.match(text, max(0, start - 2), start - 1):
            between = "" if regex.search(r"\p{Han}|\p{Hiragana}", written.text) else between  # Thai ends at a space
        before = (
            " "
            if gains_spaces and regex.match(r"[\p{N}\p{L}\p{Terminal_Punctuation}]", text[start - 1 : start])
            else ""
        )
        after = " " if gains_spaces and regex.match(r"[A-Za-z\d]", text[end : end + 1]) else ""
        parts += [between, before, written.text, after]
        place = end
    parts.append(_kept(layout, place, last, language))
    return Written("".join(parts), any(written.truncated for written in pieces.values()))


def _kept(layout: Layout, start: int, end: int, language: str) -> str:
    parts = []
    for span in layout.spans_in(start, end):
        if span.kind is Kind.NUMBER and span.end <= end:
            number = layout.text[span.start : span.end]
            parts += [layout.text[start : span.start], respell(number, layout.language, language)]
            start = span.end
    return "".join(parts) + layout.text[start:end]
