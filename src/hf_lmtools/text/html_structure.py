"""Finds the prose in HTML, with the standard library's parser."""

import html
import re
from html.parser import HTMLParser

from .spans import Kind, Paragraph, Span, Structure

INLINE = frozenset(
    "a abbr b bdi bdo big cite data del dfn em font i img ins mark q s small span strike strong sub sup time u "
    "wbr".split()
)
INLINE_CODE = frozenset(("code", "kbd", "samp", "var", "tt"))
NOT_PROSE = frozenset(("script", "style", "pre", "textarea", "svg", "math", "tool_call", "tool_response"))
VOID = frozenset(("br", "hr", "img", "input", "link", "meta", "wbr"))
PROSE_ATTRIBUTES = ("alt", "title", "placeholder", "aria-label", "content")
LINE = re.compile(r"\S(?:[^\r\n]*\S)?")
ENTITY = re.compile(r"&#?\w{1,32};")


def entity_span(text: str, start: int, end: int) -> Span:
    """An entity for a line break or for Markdown's punctuation is kept, since the character itself would be markup."""
    character = html.unescape(text[start:end])
    is_text = character in "&<>'\"" or not (character.isascii() and not character.isalnum())
    return Span(start, end, Kind.CHARACTER if is_text and character != text[start:end] else Kind.LITERAL)


def add_html(text: str, start: int, end: int, structure: Structure) -> None:
    """Adds the prose of `text[start:end]` to `structure`."""
    _Reader(text, start, end, structure).read()


class _Reader(HTMLParser):
    """Each event ends where the next begins, so the parser's positions are all that this needs."""

    def __init__(self, text: str, start: int, end: int, structure: Structure) -> None:
        super().__init__(convert_charrefs=True)
        self.text, self.start, self.end, self.structure = text, start, end, structure
        self.line_starts = [start, *(start + match.end() for match in re.finditer("\n", text[start:end]))]
        self.events: list[tuple[int, str, str, dict[str, str | None]]] = []

    def _note(self, event: str, tag: str = "", attributes: list[tuple[str, str | None]] | None = None) -> None:
        line, column = self.getpos()
        self.events.append((self.line_starts[line - 1] + column, event, tag, dict(attributes or ())))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._note("empty" if tag in VOID else "start", tag, attrs)

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._note("empty", tag, attrs)

    def handle_endtag(self, tag: str) -> None:
        self._note("end", tag)

    def handle_data(self, data: str) -> None:
        self._note("text")

    def handle_comment(self, data: str) -> None:
        self._note("other")

    handle_decl = handle_pi = unknown_decl = handle_comment  # type: ignore[assignment]

    def read(self) -> None:
        # The added tag flushes the last text. `close` would too, but takes quadratic time on unclosed tags.
        try:
            self.feed(self.text[self.start : self.end] + "<br>")
        except AssertionError:  # That is how the parser refuses an unknown marked section.
            self._note("other")
        if not self.events or self.events[-1][0] < self.end:
            self._note("other")
            self.structure.skipped.append(((min(self.events[-1][0], self.end), self.end), "HTML that is not closed"))
        places = [min(event[0], self.end) for event in self.events]
        run_start, kept_tag, kept_start, depth = self.start, "", 0, 0
        for (start, event, tag, attributes), end in zip(self.events, [*places[1:], self.end], strict=True):
            start = min(start, self.end)
            if depth:
                depth += {"start": 1, "end": -1}.get(event, 0) * (tag == kept_tag)
                if not depth and (kept_tag in INLINE or kept_tag in INLINE_CODE):
                    self.structure.spans.append(Span(kept_start, end, Kind.LITERAL))
                elif not depth:
                    run_start = end
                continue
            if any(" " in (attributes.get(name) or "").strip().replace(", ", "") for name in PROSE_ATTRIBUTES):
                self.structure.skipped.append(((start, end), "an attribute"))
            if event == "start" and (tag in NOT_PROSE or tag in INLINE_CODE or attributes.get("translate") == "no"):
                kept_tag, kept_start, depth = tag, start, 1
            if event == "text":
                entities = ENTITY.finditer(self.text, start, end)
                self.structure.spans += [entity_span(self.text, *match.span()) for match in entities]
            elif tag not in INLINE and tag not in INLINE_CODE:
                self._add_paragraph(run_start, start)
                run_start = end
            elif not depth:
                self.structure.spans.append(Span(start, end, Kind.TAG))
        self._add_paragraph(run_start, min(kept_start, self.end) if depth else self.end)

    def _add_paragraph(self, start: int, end: int) -> None:
        if lines := [match.span() for match in LINE.finditer(self.text, start, max(start, end))]:
            self.structure.paragraphs.append(Paragraph(lines, "html"))
