"""Cuts a text into the sentences that a translator was trained on. All that lies between them is layout."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise

import regex
import sentencex

from .languages import ENGLISH, parse_tag
from .spans import Kind, Span, find_spans

Range = tuple[int, int]

_LINE = regex.compile(r"[^\n\r\v\f\x85\u2028\u2029]+")
_FENCE = regex.compile(r"\s*(?:(?:[-*+]|\d+\.) +)?(`{3,}(?=[^`]*$)|~{3,}|\$\$(?=\s*$)|<pre\b(?!.*</pre>))")
_INDENTED_CODE = regex.compile(r"(?: {4}|\t)\s*+(?![-*+] |\d+[.)] ).*(?:[={}]|\w\(|;$)|\s*<pre\b")
_MARKERS = regex.compile(r"\s*(?:(?:[-*+•>]+|#{1,6}|\d{1,3}[.)]|[a-z]\)|\[[ xX]\])\s+)*")
_CELL = regex.compile(r"[^\t|]+")
# The splitter keeps quotations and brackets whole, and wants a capital after each stop. Translators drop sentences.
_BRACKET = regex.compile(r"[()\[\]]")
_SMALL_START = regex.compile(r"(?<=(?:\p{L}[!?]|\p{L}{4}\.) )\p{Ll}")
_CLOSERS = regex.compile(r"(?<=\S)(?:[\"\p{Pi}\p{Pf}\p{Pe}*_]|</\w+>)++(?!\w)|(?<=\S)[\u300d\u300f]")
_GOES_ON = regex.compile(r",| \p{Ll}")  # "Why?" she asked.
_BREAKS = tuple(map(regex.compile, (r"[;:] |[\uff1b\uff1a]", r", |[\uff0c\u3001]", r"\s", r"\X")))
_LETTER = regex.compile(r"\p{L}")
_AROUND_NUMBER = regex.compile(r"[A-Za-z]{0,3}+(?![A-Za-z])(?: ?(?:[kmc]?[gml]|km/h|[KMGT]B|°[CF])\b| ?[%\p{Sc}])?")
_BEFORE_NUMBER = regex.compile(r"(?r)[A-Za-z]*\p{Sc}?")
HIDDEN = "\0"


@dataclass
class Layout:
    """A text, its segments, and the spans that must not change. Fenced code is in neither."""

    text: str
    language: str
    segments: list[Range]
    spans: list[Span]
    lacking: Collection[str] = ()

    @classmethod
    def of(
        cls,
        text: str,
        language: str,
        is_too_long: Callable[[str], bool] = lambda text: False,
        lacking: Collection[str] = (),
    ) -> "Layout":
        """`is_too_long` says which sentences to cut further; `lacking` are characters that the reader has not."""
        layout = cls(text, language, [], [], lacking)
        for start, line in _prose_lines(text):
            spans = find_spans(line, lacking)
            layout.spans += [Span(start + span.start, start + span.end, span.kind) for span in spans]
            layout.segments += [
                (start + first, start + last) for first, last in _cut(line, spans, language, is_too_long)
            ]
        return layout

    def spans_in(self, start: int, end: int) -> list[Span]:
        first, last = (bisect_left(self.spans, place, key=lambda span: span.start) for place in (start, end))
        return self.spans[first:last]

    def fragments(self, start: int, end: int) -> list[Range]:
        """The prose between the spans of a segment."""
        spans = [Span(span.start - start, span.end - start, span.kind) for span in self.spans_in(start, end)]
        fragments = []
        for run in regex.finditer(f"[^{HIDDEN}]+", _hide(self.text[start:end], spans)):
            if letter := _LETTER.search(run[0]):
                fragments.append((start + run.start() + letter.start(), start + run.start() + len(run[0].rstrip())))
        return fragments


def _prose_lines(text: str) -> Iterator[tuple[int, str]]:
    closing = None
    for match in _LINE.finditer(text):
        line = match[0]
        if closing:
            closing = None if closing.search(line) else closing
        elif fence := _FENCE.match(line):
            closing = regex.compile("</pre>" if fence[1] == "<pre" else rf"^\s*{regex.escape(fence[1])}[`~]*\s*$")
        elif not _INDENTED_CODE.match(line):
            yield match.start(), line


def _hide(text: str, spans: list[Span]) -> str:
    """Blots out each span. A number takes its unit and the letters that touch it along, as in `3 kg` and `MP3`."""
    characters = list(text)
    for start, end, kind in spans:
        if kind is Kind.NUMBER:
            before, after = _BEFORE_NUMBER.match(text, max(0, start - 20), start), _AROUND_NUMBER.match(text, end)
            start, end = before.start() if before else start, after.end() if after else end
        characters[start:end] = HIDDEN * len(characters[start:end])
    return "".join(characters)


def _cut(line: str, spans: list[Span], language: str, is_too_long: Callable[[str], bool]) -> Iterator[Range]:
    prose = _hide(line, spans)

    def short_parts(start: int, end: int) -> Iterator[Range]:
        text = line[start:end]
        start, end = end - len(text.lstrip()), start + len(text.rstrip())
        if not _LETTER.search(prose, start, end):
            return
        if is_too_long(line[start:end]) and (middle := _break_near_middle(prose, start, end)):
            yield from short_parts(start, middle)
            yield from short_parts(middle, end)
        else:
            yield start, end

    plain, markers = _plain(line, spans), _MARKERS.match(line)
    code = (parse_tag(language) or parse_tag(ENGLISH)).prefer_macrolanguage().language  # type: ignore[union-attr]
    for cell in _CELL.finditer(prose, markers.end() if markers else 0):
        ends = [cell.start()]
        for sentence in sentencex.get_sentence_boundaries(code, plain[cell.start() : cell.end()])[:-1]:
            end = cell.start() + sentence["start_index"] + len(sentence["text"].rstrip())
            if not (closers := _CLOSERS.match(line, end, cell.end())):
                ends.append(max(ends[-1], end))
            elif not _GOES_ON.match(line, closers.end()):
                ends.append(max(ends[-1], closers.end()))
        for start, end in pairwise([*ends, cell.end()]):
            yield from short_parts(start, end)


def _plain(line: str, spans: list[Span]) -> str:
    """What the splitter sees: as long as the line, with a word for code or a URL and blanks for markup and quotes."""
    characters = list(_SMALL_START.sub("A", _BRACKET.sub(" ", line)))
    for start, end, kind in spans:
        text = line[start:end]
        if kind is not Kind.NUMBER:
            is_tag = text.startswith(("<", "](")) and " " not in text[:2] and not text.startswith("<code>")
            characters[start:end] = (" " if kind is Kind.QUOTE or is_tag or not text.strip("*_~![") else "X") * len(
                text
            )
    return "".join(characters).encode(errors="replace").decode()


def _break_near_middle(prose: str, start: int, end: int) -> int | None:
    """After a clause if one ends in the middle half, or else after a word, or else anywhere but inside a span."""
    quarter = (end - start) // 4
    for low, high, patterns in ((start + quarter, end - quarter, _BREAKS[:3]), (start, end, _BREAKS[2:])):
        for pattern in patterns:
            places = (match.end() for match in pattern.finditer(prose, low, high))
            usable = [place for place in places if place < end and prose[place - 1 : place + 1] != HIDDEN * 2]
            if usable:
                return min(usable, key=lambda place: abs(2 * place - start - end))
    return None


def pair_segments(first: Layout, second: Layout) -> list[tuple[Range, Range]]:
    """Matches a text with its translation: by sentence where their numbers agree, else by line, else whole."""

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
