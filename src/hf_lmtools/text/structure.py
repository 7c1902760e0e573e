"""Tells a document's format, and finds its prose with that format's parser. Plain text is read as Markdown."""

import json
import re
from collections.abc import Iterator
from itertools import groupby

import yaml

from .html_structure import ENTITY, LINE, add_html, entity_span
from .markdown_structure import MarkdownReader
from .spans import Kind, Paragraph, Range, Span, Structure

PLAIN_LINE = re.compile(r"[^\W\d_](?![)])[^\r\n`*_~\[<&\\{|$]*")
HTML_PAGE = re.compile(r"\s*(?:<!doctype html|<html[\s>]|<\?xml\s)", re.IGNORECASE)
SUBTITLES = re.compile(r"\s*(?:WEBVTT(?!\S)|(?:\d+\s*[\r\n])?(?:\d+:)?\d\d:\d\d[.,]\d+ +--> )")
CUE_TAG = re.compile(r"<[^<>\n]{1,200}>")
FRONT_MATTER = re.compile(r"(---|\+\+\+)[ \t]*\r?\n(.*?)^(?:\1|\.\.\.)[ \t]*\r?$", re.DOTALL | re.MULTILINE)
DATA_START = re.compile(r'\{\s{0,40}"|\[\s{0,40}[{\["]|<(tool_call|tool_response|function_calls?)>')
JSON_WINDOW, MAX_FRONT_MATTER = 1024, 20_000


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
        add_html(text, 0, len(text), structure)
    else:
        MarkdownReader(_without_data(text, structure), structure).read()
    return structure


def _add_subtitles(text: str, structure: Structure) -> None:
    """In SRT and WebVTT, a cue's text is the lines between its timings and the next blank line."""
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
    """Blanks out front matter, JSON and tool calls where they are lines of their own. Elsewhere they become spans."""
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
    """Each part that programs read, and what to call it in a warning if it has prose inside."""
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
    """Two rules around a heading look the same, but hold no mapping."""
    try:
        return "=" in match[2] if match[1] == "+++" else isinstance(yaml.compose(match[2]), yaml.MappingNode)
    except (yaml.YAMLError, RecursionError):
        return False


def _json_end(text: str, start: int) -> tuple[bool, int]:
    """Whether a JSON value starts here, and where to search on. An object that the text's end cuts off counts.

    The decoder gets a window that doubles, since each of its errors takes time for all the text that it was given.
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
