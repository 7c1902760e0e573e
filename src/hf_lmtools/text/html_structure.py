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
    """Returns the span for an HTML entity, which the model normally reads as the character that it stands for.

    An entity for a line break or for Markdown's punctuation is copied instead, since the bare character would be
    markup.
    """
    character = html.unescape(text[start:end])
    is_text = character in "&<>'\"" or not (character.isascii() and not character.isalnum())
    return Span(start, end, Kind.CHARACTER if is_text and character != text[start:end] else Kind.LITERAL)


def parse_html(text: str) -> Structure:
    """Returns the paragraphs of an HTML page or fragment, and the markup inside them."""
    return _Reader(text).read()


class _Reader(HTMLParser):
    """Records where each parser event starts. An event ends where the next one begins."""

    def __init__(self, text: str) -> None:
        super().__init__(convert_charrefs=True)
        self.text, self.end, self.structure = text, len(text), Structure()
        self.line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self.events: list[tuple[int, str, str, dict[str, str | None]]] = []

    def _record(self, event: str, tag: str = "", attributes: list[tuple[str, str | None]] | None = None) -> None:
        line, column = self.getpos()
        self.events.append((self.line_starts[line - 1] + column, event, tag, dict(attributes or ())))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._record("empty" if tag in VOID else "start", tag, attrs)

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._record("empty", tag, attrs)

    def handle_endtag(self, tag: str) -> None:
        self._record("end", tag)

    def handle_data(self, data: str) -> None:
        self._record("text")

    def handle_comment(self, data: str) -> None:
        self._record("other")

    handle_decl = handle_pi = unknown_decl = handle_comment  # type: ignore[assignment]

    def read(self) -> Structure:
        # The added tag flushes the last text. `close` would too, but takes quadratic time on unclosed tags.
        try:
            self.feed(self.text + "<br>")
        except AssertionError:  # The parser raises this for an unknown marked section, such as `<![x[`.
            self._record("other")
        if not self.events or self.events[-1][0] < self.end:
            self._record("other")
            self.structure.skipped.append(((min(self.events[-1][0], self.end), self.end), "HTML that is not closed"))
        places = [min(event[0], self.end) for event in self.events]
        run_start, kept_tag, kept_start, depth = 0, "", 0, 0
        for (_, event, tag, attributes), start, end in zip(self.events, places, [*places[1:], self.end], strict=True):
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
        self._add_paragraph(run_start, kept_start if depth else self.end)
        return self.structure

    def _add_paragraph(self, start: int, end: int) -> None:
        if lines := [match.span() for match in LINE.finditer(self.text, start, max(start, end))]:
            self.structure.paragraphs.append(Paragraph(lines, "html"))
