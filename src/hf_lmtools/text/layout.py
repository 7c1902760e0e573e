"""Parses a document to find its prose, and splits that into the segments that a model translates."""

import html
import json
import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from operator import attrgetter

import regex
import yaml

from .html_structure import ENTITY, LINE, entity_span, parse_html
from .languages import has_spaces
from .markdown_structure import MarkdownReader
from .sentences import (
    break_near_middle,
    ends_a_sentence,
    normalise,
    on_one_line,
    sentence_ends,
    soft_line_breaks,
    unreadable_words,
)
from .spans import Kind, Paragraph, Range, Span, Structure, find_tokens

PLAIN_LINE = re.compile(r"[^\W\d_](?![)])[^\r\n`*_~\[<&\\{|$]*")
HTML_PAGE = re.compile(r"\s*(?:<!doctype html|<html[\s>]|<\?xml\s)", re.IGNORECASE)
SUBTITLES = re.compile(r"\s*(?:WEBVTT(?!\S)|(?:\d+\s*[\r\n])?(?:\d+:)?\d\d:\d\d[.,]\d+ +--> )")
CUE_TAG = re.compile(r"<[^<>\n]{1,200}>")
FRONT_MATTER = re.compile(r"(---|\+\+\+)[ \t]*\r?\n(.*?)^(?:\1|\.\.\.)[ \t]*\r?$", re.DOTALL | re.MULTILINE)
DATA_START = re.compile(r'\{\s{0,40}"|\[\s{0,40}[{\["]|<(tool_call|tool_response|function_calls?)>')
JSON_WINDOW, MAX_FRONT_MATTER = 1024, 20_000

MARKUP, IN_PROSE = (Kind.TAG, Kind.EMPHASIS), (Kind.CHARACTER, Kind.BREAK)
_CELL = regex.compile(r"[^\t|\v\f\x85\u2028\u2029]+")
_NUMBER_ALONE = regex.compile(r"[^\p{L}\d]*+\d\P{L}*+")
# Matches a letter that needs translating. Units and letters attached to a number, as in `3 kg` and `MP3`, do not.
_WORD = regex.compile(r"\b[A-Z]{0,3}\d[\d.,]*+(?: ?(?:[kmc]?[gml]|km/h|[KMGT]B|°[CF])\b)?(*SKIP)(*FAIL)|\p{L}")
_EMOJI = regex.compile(r"[\p{Extended_Pictographic}\p{Regional_Indicator}]")


def parse(text: str) -> Structure:
    """Returns the paragraphs of a document in Markdown, HTML, SRT or WebVTT, and the markup inside them."""
    structure = Structure()
    if PLAIN_LINE.fullmatch(text):  # Most requests are one plain line, which needs no parser.
        structure.paragraphs.append(Paragraph([(0, len(text))]))
        return structure
    text = " " + text[1:] if text.startswith("\ufeff") else text
    if SUBTITLES.match(text):
        _add_subtitles(text, structure)
    elif HTML_PAGE.match(text):
        return parse_html(text)
    else:
        MarkdownReader(_without_data(text, structure), structure).read()
    return structure


def _add_subtitles(text: str, structure: Structure) -> None:
    """Adds a paragraph for each SRT or WebVTT cue, from the line after its timings to the next blank line."""
    lines, is_in_cue, previous_end = [], False, 0
    for cue, match in enumerate(LINE.finditer(text)):
        gap = text[previous_end : match.start()].replace("\r\n", "\n")
        is_in_cue, previous_end = is_in_cue and gap.count("\n") + gap.count("\r") < 2, match.end()
        if "-->" in match[0]:
            is_in_cue, number = True, cue
        elif is_in_cue:
            lines.append((number, match.span()))
    for _, group in groupby(lines, lambda line: line[0]):
        structure.paragraphs.append(paragraph := Paragraph([line for _, line in group], "cue"))
        bounds = paragraph.lines[0][0], paragraph.lines[-1][1]
        structure.spans += [Span(*match.span(), Kind.TAG) for match in CUE_TAG.finditer(text, *bounds)]
        structure.spans += [entity_span(text, *match.span()) for match in ENTITY.finditer(text, *bounds)]


def _without_data(text: str, structure: Structure) -> str:
    """Returns the text with front matter, JSON and tool calls blanked out. Those inside a line become spans instead."""
    parts, place = [], 0
    for (start, end), what in _data(text):
        own_lines = not text[max(start - 80, 0) : start].rpartition("\n")[2].strip()
        if "\n" in text[start:end] or (own_lines and not text[end : end + 80].partition("\n")[0].strip()):
            parts += [text[place:start], re.sub(r"[^\r\n]", " ", text[start:end])]
            place = end
        else:
            structure.spans.append(Span(start, end, Kind.LITERAL))
        if what and text.count("```", max(start - 20, 0), start) == 0:
            structure.skipped.append(((start, end), what))
    return "".join([*parts, text[place:]])


def _data(text: str) -> Iterator[tuple[Range, str]]:
    """Yields the range of each piece of machine-readable data, and its name for a warning if it holds prose."""
    place = 0
    if (match := FRONT_MATTER.match(text, int(text[:1] == " "), MAX_FRONT_MATTER)) and _is_front_matter(match):
        yield match.span(), "the front matter" * bool(re.search(r"[:=] *\W?[^\W\d]+ [^\W\d]", match[2]))
        place = match.end()
    while match := DATA_START.search(text, place):
        if match[1]:
            closing = text.find(f"</{match[1]}>", match.end())
            is_data, place = True, len(text) if closing < 0 else closing + len(match[1]) + 3
        else:
            is_data, place = _json_end(text, match.start())
        if is_data:
            has_prose = not match[1] and re.search(r"[^\W\d]\W? [^\W\d]+ [^\W\d]", text[match.start() : place])
            yield (match.start(), place), "JSON" * bool(has_prose)


def _is_front_matter(match: re.Match[str]) -> bool:
    """Tells front matter from a heading between two horizontal rules, which looks the same but holds no mapping."""
    try:
        return "=" in match[2] if match[1] == "+++" else isinstance(yaml.compose(match[2]), yaml.MappingNode)
    except (yaml.YAMLError, RecursionError):
        return False


def _json_end(text: str, start: int) -> tuple[bool, int]:
    """Returns whether a JSON value starts at `start`, and where the search for data should continue.

    An object that is cut off by the end of the text counts as JSON. The decoder gets a window that doubles, because
    each of its errors takes time in proportion to all the text that it was given.
    """
    size = JSON_WINDOW
    while True:
        window = text[start : start + size]
        try:
            return True, start + json.JSONDecoder().raw_decode(window)[1]
        except json.JSONDecodeError as error:
            is_cut = error.pos > len(window) - len("false") or error.msg.startswith("Unterminated")
            if not is_cut:
                return False, start + max(error.pos, 1)
            if start + size >= len(text):
                return '":' in window, len(text)
        except (RecursionError, ValueError):
            return False, start + len(window)
        size *= 2


@dataclass
class Layout:
    """Holds a text, its segments, and the spans inside them.

    Attributes:
        segments: the ranges to translate. Each is a sentence, or a part of a sentence that is too long.
        unknown_characters: the characters that the model's vocabulary lacks.
        contexts: the `Paragraph.context` of each segment that has one, by the segment's start.
        skipped: the parts that stay untranslated although they hold prose, each with a description for the warning.
    """

    text: str
    language: str
    segments: list[Range]
    spans: list[Span]
    unknown_characters: Collection[str] = ()
    contexts: dict[int, str] = field(default_factory=dict)
    skipped: list[tuple[Range, str]] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        text: str,
        language: str,
        is_too_long: Callable[[str], bool] = lambda text: False,
        unknown_characters: Collection[str] = (),
    ) -> "Layout":
        """Parses a text and splits it into segments. A sentence is split further while `is_too_long` holds for it."""
        structure = parse(text)
        layout = cls(text, language, [], [], unknown_characters, skipped=structure.skipped)
        markup = _without_overlaps(structure.spans)
        for paragraph in structure.paragraphs:
            layout._add(paragraph, _starting_in(markup, paragraph.lines[0][0], paragraph.lines[-1][1]), is_too_long)
        return layout

    def spans_in(self, start: int, end: int) -> list[Span]:
        return [span for span in _starting_in(self.spans, start, end) if span.end <= end] if self.spans else []

    def pieces(self, start: int, end: int, more: Iterable[Span] = ()) -> Iterator[tuple[str, Span | None]]:
        """Yields a segment's normalised pieces, each with its span or `None` for prose. `more` adds further spans."""
        prose = ""
        for span in _without_overlaps([*self.spans_in(start, end), *more]):
            prose, written, start = prose + self.text[start : span.start], self.text[span.start : span.end], span.end
            if span.kind is Kind.CHARACTER:
                prose += html.unescape(written)
            elif span.kind is Kind.BREAK:
                prose += " " * (has_spaces(self.language) or prose[-1:].isascii())
            else:
                yield from ((normalise(prose, self.unknown_characters), None), (" ".join(written.split()), span))
                prose = ""
        yield normalise(prose + self.text[start:end], self.unknown_characters), None

    def sentence(self, start: int, end: int) -> str:
        """Returns a segment as the model reads it: normalised, and on one line."""
        return on_one_line("".join(text for text, _ in self.pieces(start, end)))

    def fragments(self, start: int, end: int, more: Iterable[Span] = ()) -> list[Range]:
        """Returns the ranges of prose between the spans of a segment."""
        spans = [span for span in _without_overlaps([*self.spans_in(start, end), *more]) if span.kind not in IN_PROSE]
        fragments = []
        for first, last in _between(spans, start, end):
            if _WORD.search(part := self.text[first:last]):
                lead = regex.match(r"[\s\p{Terminal_Punctuation}>]*", part)
                fragments.append((first + lead.end(), first + len(part.rstrip().rstrip(">").rstrip())))
        return fragments

    def _add(self, paragraph: Paragraph, spans: list[Span], is_too_long: Callable[[str], bool]) -> None:
        """Adds a paragraph's spans and segments. `spans` is the markup that the parser found in it."""
        start, end = paragraph.lines[0][0], paragraph.lines[-1][1]
        breaks = [Span(first[1], second[0], Kind.BREAK) for first, second in pairwise(paragraph.lines)]
        # Tokens take precedence over emphasis, since a URL or an identifier may hold underscores.
        searched = self._masked(start, end, [span for span in spans if span.kind is not Kind.EMPHASIS] + breaks, " \0")
        unreadable = (
            unreadable_words(searched, self.language, self.unknown_characters) if self.unknown_characters else []
        )
        copied = [Span(start + first, start + last, Kind.LITERAL) for first, last in find_tokens(searched) + unreadable]
        spans = _without_overlaps([*spans, *copied, *breaks])
        self.spans += spans
        plain, prose = self._masked(start, end, spans, "X\0"), self._masked(start, end, spans, "\0\0")

        breaks, cuts = [span for span in spans if span.kind is Kind.BREAK], []
        if breaks and paragraph.context != "html":
            lines = [plain[first - start : last - start] for first, last in _between(breaks, start, end)]
            soft = _soft_cue_breaks(lines) if paragraph.context == "cue" else soft_line_breaks(lines, self.language)
            cuts = [span for span, is_soft in zip(breaks, soft, strict=True) if not is_soft or self._is_hard(span)]

        def add_segment(first: int, last: int) -> None:
            first, last = self._trimmed(first, last, plain, start)
            if not _WORD.search(prose, first - start, last - start):
                return
            middle = is_too_long(self.text[first:last]) and break_near_middle(prose, first - start, last - start)
            if middle and (middle := _outside(spans, start + middle)) < last:
                add_segment(first, middle)
                add_segment(middle, last)
            else:
                self.segments.append((first, last))
                self.contexts |= {first: paragraph.context} if paragraph.context else {}

        for first, last in _between(cuts, start, end):
            for cell in _CELL.finditer(plain, first - start, last - start):
                offset = start + cell.start()
                ends = [offset + end for end in (0, *sentence_ends(cell[0], self.language), len(cell[0]))]
                # A bare number joins the sentence before it. Alone it is not prose, so the encoder would miss it.
                inner = [low for low, high in pairwise(ends[1:]) if not _NUMBER_ALONE.fullmatch(self.text, low, high)]
                for low, high in pairwise([ends[0], *inner, ends[-1]]):
                    add_segment(low, high)

    def _is_hard(self, line_break: Span) -> bool:
        """Returns whether a line break is one that Markdown renders: after two spaces or a backslash."""
        return self.text.startswith("  ", line_break.start) or self.text[line_break.start - 1] == "\\"

    def _masked(self, start: int, end: int, spans: list[Span], fillers: str) -> str:
        """Returns `text[start:end]` with literals overwritten by `fillers[0]`, and markup by `fillers[1]`."""
        parts = []
        for span in _without_overlaps(spans):
            filler = {Kind.LITERAL: fillers[0], Kind.BREAK: " ", Kind.CHARACTER: "\0"}.get(span.kind, fillers[1])
            parts += [self.text[start : span.start], filler * (min(span.end, end) - span.start)]
            start = span.end
        return "".join([*parts, self.text[start:end]])

    def _trimmed(self, start: int, end: int, plain: str, offset: int) -> Range:
        """Returns a segment without the white space, emoji and markup at its ends, so the model need not copy them."""

        def stripped(start: int, end: int) -> Range:
            part = plain[start - offset : end - offset]
            return end - len(part.lstrip()), start + len(part.rstrip().removesuffix("\\").rstrip())

        start, end = stripped(start, end)
        spans = [span for span in self.spans_in(start, end) if span.kind is not Kind.BREAK]
        first, last, inner = start, end, spans[:]
        for side in (0, -1):
            while inner and (inner[0].start == first if side == 0 else inner[-1].end == last):
                span = inner[side]
                is_markup = span.kind in MARKUP and span.replacement is None
                if not (is_markup or _EMOJI.match(self.text, span.start) or self.text.startswith("{\\", span.start)):
                    break
                first, last = stripped(span.end, last) if side == 0 else stripped(first, span.start)
                del inner[side]
                if not is_markup and not any(span.kind in MARKUP for span in spans):
                    start, end = first, last
        # If markup remains inside, the outer markup stays too: half of a pair would confuse the model.
        return (start, end) if any(span.kind in MARKUP for span in inner) else (first, last)


def _without_overlaps(spans: Iterable[Span]) -> list[Span]:
    """Returns the spans in order, without those that start inside an earlier or longer one."""
    kept: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if not kept or span.start >= kept[-1].end:
            kept.append(span)
    return kept


def _starting_in(spans: list[Span], start: int, end: int) -> list[Span]:
    first, last = (bisect_left(spans, place, key=attrgetter("start")) for place in (start, end))
    return spans[first:last]


def _outside(spans: list[Span], place: int) -> int:
    """Returns `place`, or the end of the span that it falls inside."""
    before = bisect_left(spans, place, key=attrgetter("start"))
    return max(place, spans[before - 1].end) if before else place


def _between(spans: list[Span], start: int, end: int) -> Iterator[Range]:
    """Yields the ranges before, between and after the spans."""
    return zip([start, *(span.end for span in spans)], [*(span.start for span in spans), end], strict=True)


def _soft_cue_breaks(lines: list[str]) -> list[bool]:
    """Does what `soft_line_breaks` does for subtitles, in which a dash starts another speaker's line."""
    return [not (ends_a_sentence(line) or after.lstrip("\0").startswith("-")) for line, after in pairwise(lines)]


def pair_segments(first: Layout, second: Layout) -> list[tuple[Range, Range]]:
    """Aligns a text with its translation: by sentence where the counts agree, else by line, else as a whole."""

    def by_line(layout: Layout) -> list[list[Range]]:
        lines: list[list[Range]] = []
        for start, end in layout.segments:
            if not lines or "\n" in layout.text[lines[-1][-1][1] : start]:
                lines.append([])
            lines[-1].append((start, end))
        return lines

    lines = by_line(first), by_line(second)
    if not lines[0] or len(lines[0]) != len(lines[1]):
        return [((0, len(first.text)), (0, len(second.text)))]
    pairs: list[tuple[Range, Range]] = []
    for ours, theirs in zip(*lines, strict=True):
        if len(ours) == len(theirs):
            pairs += zip(ours, theirs, strict=True)
        else:
            pairs.append(((ours[0][0], ours[-1][1]), (theirs[0][0], theirs[-1][1])))
    return pairs
