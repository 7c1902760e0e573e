"""Finds the prose in Markdown, with markdown-it-py.

That parser reports each block's lines but no character offsets, so its inline rules are wrapped to record where they
match.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import regex
from markdown_it import MarkdownIt, rules_block, rules_inline
from markdown_it.token import Token
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.footnote import footnote_plugin

from .html_structure import INLINE, INLINE_CODE, NOT_PROSE, entity_span, parse_html
from .spans import Kind, Paragraph, Range, Span, Structure

LINE_END = re.compile(r"\r\n?|\n")
MAX_INLINE_CHARACTERS = 10_000  # Some inline rules take quadratic time, so a longer paragraph is parsed in parts.
MAY_HAVE_MARKUP = re.compile(r"[`*_~\[<&\\]")
TAG_NAME = re.compile(r"</?([A-Za-z][\w-]*)")
LINK_TITLE = re.compile(r"""\s["'(]\S+ \S.*["')]\s*\)?$""", re.DOTALL)
# People also type these list markers, which Markdown does not define.
OTHER_MARKERS = re.compile(r"(?:(?:[•▪◦]|[a-z]\)|\[[ xX]\])\s+)*")
CODE_SIGNS = regex.compile(r"[={}<>\\$|#@`]|&\w+;|\w_\w|\(\)|::|\w\.\w+\(|\w\([\"'\d]|\s--?[a-z]|^\w+\(\w*\);?$")
CODE_WORDS = regex.compile(
    r"(?:return|import|from|using|package|public|private|static|const|let|var|int|def|class|if|for|while|else|throw"
    r"|SELECT|FROM|WHERE|INSERT|UPDATE|DELETE|CREATE|DROP|ORDER|GROUP|RUN|COPY)\b"
)


def is_prose(line: str) -> bool:
    """Returns whether an indented line is a sentence rather than code, since people indent quotations too."""
    if CODE_SIGNS.search(line) or CODE_WORDS.match(line):
        return False
    words = len(regex.findall(r"\p{L}+", line)) + len(regex.findall(r"\p{Lo}", line)) // 2
    ends_as_prose = bool(regex.search(r"[\p{L})][\p{Terminal_Punctuation}]$", line))
    starts_as_prose = bool(regex.match(r"\p{Lu}\p{Ll}|\p{Lo}", line))
    return words >= 4 - starts_as_prose - ends_as_prose and (starts_as_prose or ends_as_prose)


def _fence_unless_underline(state: Any, line: int, end_line: int, silent: bool) -> bool:
    """Replaces the fence rule, so that tildes under a heading count as an underline, as in reStructuredText.

    Read as the start of a code fence, they would swallow the rest of the file.
    """

    def content(number: int) -> str:
        return state.src[state.bMarks[number] : state.eMarks[number]].strip() if 0 <= number < end_line else ""

    tildes, title = content(line), content(line - 1)
    is_under_title = len(title) < 200 and regex.search(r"\p{L}[^:~`]*$", title[-80:])
    stands_apart = not content(line + 1) or (len(tildes) > 3 and not content(line - 2))
    if len(tildes) >= 3 and not tildes.strip("~") and is_under_title and stands_apart:
        state.line = state.line if silent else line + 1
        return True
    return rules_block.fence(state, line, end_line, silent)


def _run_and_record(name: str, rule: Callable[[Any, bool], bool], state: Any, silent: bool) -> bool:
    """Runs an inline rule, and appends the offsets and tokens of its match to `state.env["matches"]`."""
    start, first_token, matches = state.pos, len(state.tokens), state.env["matches"]
    offset = state.env["offset"]
    if name == "image":  # The parser reads an image's description as a separate text that starts at offset 0.
        state.env["offset"] = offset + start + 2
    found = rule(state, silent)
    state.env["offset"] = offset
    if found and not silent:
        label_end = None
        if name in ("link", "image"):
            label_end = offset + state.md.helpers.parseLinkLabel(state, start + (name == "image"), False)
        matches.append((name, offset + start, offset + state.pos, label_end, state.tokens[first_token:]))
    return found


@cache
def _parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"inline_definitions": True}).enable(["table", "strikethrough"])
    parser.use(dollarmath_plugin, allow_blank_lines=False).use(footnote_plugin, inline=False, move_to_end=False)
    parser.disable(["math_inline", "footnote_ref", "fragments_join"])  # They would read `$5 and $6` as a formula.
    parser.core.ruler.enableOnly(["normalize", "block"])
    parser.block.ruler.at("fence", _fence_unless_underline, {"alt": ["paragraph", "reference", "blockquote", "list"]})
    names = ("escape", "link", "image", "autolink", "html_inline", "entity")
    rules = {name: getattr(rules_inline, name) for name in names} | {"backticks": rules_inline.backtick}
    rules |= {name: getattr(rules_inline, name).tokenize for name in ("emphasis", "strikethrough")}
    for name, rule in rules.items():
        parser.inline.ruler.at(name, partial(_run_and_record, name, rule))
    return parser


class MarkdownReader:
    """Adds the paragraphs and markup of `text` to `structure`. The caller blanks out whatever is not Markdown."""

    def __init__(self, text: str, structure: Structure) -> None:
        self.text, self.structure = text.replace("\0", "\ufffd"), structure
        breaks = [match.span() for match in LINE_END.finditer(text)]
        self.starts, self.ends = [0, *(end for _, end in breaks)], [*(start for start, _ in breaks), len(text)]
        self.environment: dict[str, Any] = {}

    def read(self) -> None:
        tokens, cursor = _parser().parse(self.text, self.environment), 0
        for before, token in zip([None, *tokens], tokens, strict=False):
            if token.map is None:
                continue
            whole = self.starts[token.map[0]], self.ends[min(token.map[1], len(self.ends)) - 1]
            if token.type == "inline" and token.content:
                is_cell = before is not None and before.type in ("td_open", "th_open")
                cursor = self._add_inline(token, cursor, is_cell)
            elif token.type == "html_block":
                self._add_html_block(token)
            elif token.type == "code_block":
                self._add_indented(self._lines(token))
            elif token.type == "fence" and len(token.content.splitlines()) >= token.map[1] - token.map[0] - 1:
                self.structure.skipped.append((whole, "a code block that is not closed"))
            elif token.type == "definition" and " " in token.meta["title"]:
                self.structure.skipped.append((whole, "a link's title"))

    def _lines(self, token: Token, cursor: int = 0, is_cell: bool = False) -> list[Range]:
        """Returns the range in the text of each line of a block's content."""
        assert token.map is not None
        lines, content = [], token.content.replace("|", "\\|") if is_cell else token.content
        numbers = iter(range(token.map[0], min(token.map[1], len(self.starts))))
        for line in filter(None, map(str.strip, content.split("\n"))):
            for number in numbers:
                search = self.text.find if is_cell else self.text.rfind
                if (start := search(line, max(self.starts[number], cursor), self.ends[number])) >= 0:
                    lines.append((start, start + len(line)))
                    break
        return lines

    def _add_html_block(self, token: Token) -> None:
        if not (lines := self._lines(token)):
            return
        # The markers of a surrounding quotation or list are blanked out, so that they are not read as text.
        start, parts = lines[0][0], []
        for (first, last), previous in zip(lines, [start, *(end for _, end in lines)], strict=False):
            parts += [re.sub(r"[^\r\n]", " ", self.text[previous:first]), self.text[first:last]]
        found = parse_html("".join(parts))
        for paragraph in found.paragraphs:
            moved = [(start + first, start + last) for first, last in paragraph.lines]
            self.structure.paragraphs.append(paragraph._replace(lines=moved))
        self.structure.spans += [span._replace(start=start + span.start, end=start + span.end) for span in found.spans]
        self.structure.skipped += [((start + first, start + last), what) for (first, last), what in found.skipped]

    def _add_indented(self, lines: list[Range]) -> None:
        texts = [self.text[start:end] for start, end in lines]
        if not any(CODE_SIGNS.search(text) or CODE_WORDS.match(text) for text in texts) and any(map(is_prose, texts)):
            self._add_lines(lines, "")
            return
        for line, text in zip(lines, texts, strict=True):
            if is_prose(text) or (len(text.split()) > 4 and not CODE_SIGNS.search(text)):
                self.structure.skipped.append((line, "an indented code block"))

    def _add_inline(self, token: Token, cursor: int, is_cell: bool) -> int:
        lines, part = self._lines(token, cursor, is_cell), list[Range]()
        for previous, (start, end) in zip([None, *lines], lines, strict=False):
            is_code = previous is not None and self._is_indented_code(lines[0], previous, (start, end))
            if part and (is_code or end - part[0][0] > MAX_INLINE_CHARACTERS):
                self._add_lines(part, "")
                part = []
            part += [(start, end)] * (not is_code)
        self._add_lines(part, "cell" if is_cell else "")
        return lines[-1][1] if lines else cursor

    def _is_indented_code(self, first: Range, previous: Range, line: Range) -> bool:
        """Returns whether a line is indented code that lacks the blank line that CommonMark requires before it."""
        column, first_column = (place - self.starts[bisect_right(self.starts, place) - 1] for place, _ in (line, first))
        text = self.text[slice(*line)]
        if (column - first_column < 4 and self.text[line[0] - 1] != "\t") or is_prose(text):
            return False
        return self.text[previous[1] - 1] == ":" or bool(regex.search(r"\w ?= ?\S|\(\)|[{};]$", text))

    def _add_lines(self, lines: list[Range], context: str) -> None:
        if not lines:
            return
        start, parts = lines[0][0], []
        for (first, last), previous in zip(lines, [start, *(end for _, end in lines)], strict=False):
            parts += ["\n".ljust(first - previous) if first > previous else "", self.text[first:last]]
        source = "".join(parts)
        for offset in range(0, len(source), 2 * MAX_INLINE_CHARACTERS):
            if MAY_HAVE_MARKUP.search(part := source[offset : offset + 2 * MAX_INLINE_CHARACTERS]):
                self.structure.spans += self._inline_spans(part, start + offset)
        lines = [(OTHER_MARKERS.match(self.text, first, last).end(), last) for first, last in lines]  # type: ignore[union-attr]
        self.structure.paragraphs.append(Paragraph(lines, context))

    def _inline_spans(self, source: str, offset: int) -> Iterator[Span]:
        environment: dict[str, Any] = self.environment | {"matches": [], "offset": offset}
        _parser().inline.parse(source, _parser(), environment, [])
        opened: dict[str, int] = {}
        for name, start, end, label_end, tokens in environment["matches"]:
            written = self.text[start:end]
            if name in ("link", "image"):
                yield from self._link_spans(start, label_end, end, name == "image")
            elif name in ("emphasis", "strikethrough"):
                if any(token.type != "text" for token in tokens):  # The delimiter was paired with another.
                    yield Span(start, end, Kind.EMPHASIS)
            elif name == "entity":
                yield entity_span(self.text, start, end)
            elif name == "html_inline":
                tag = match[1].lower() if (match := TAG_NAME.match(written)) else ""
                if (tag in INLINE_CODE or tag in NOT_PROSE) and written[1] != "/":
                    opened[tag] = start
                if written[1] == "/" and tag in opened:
                    yield Span(opened.pop(tag), end, Kind.LITERAL)
                yield Span(start, end, Kind.TAG if tag in INLINE or written[1] == "/" else Kind.LITERAL)
            elif name == "escape":
                if regex.fullmatch(r"\\[[:punct:]]", written) and written[1] not in "()":  # Those may open LaTeX.
                    yield Span(start, end, Kind.TAG)
            elif written.strip("`"):  # Unpaired backticks are ordinary text.
                yield Span(start, end, Kind.LITERAL)

    def _link_spans(self, start: int, label_end: int, end: int, is_image: bool) -> Iterator[Span]:
        label_start, closing = start + 1 + is_image, self.text[label_end:end]
        yield Span(start, label_start, Kind.TAG)
        # In `[book]`, the label is also the reference's key, so the translated link must name that key explicitly.
        keyed = f"][{self.text[label_start:label_end]}]" if closing in ("]", "][]") else None
        yield Span(label_end, end, Kind.TAG, keyed)
        if LINK_TITLE.search(closing[-500:]):
            self.structure.skipped.append(((label_end, end), "a link's title"))
