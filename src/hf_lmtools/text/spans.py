"""Defines the spans and paragraphs that parsers find, and finds the tokens that a translation must copy unchanged."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import regex

from .languages import UNSPACED_LETTERS

Range = tuple[int, int]

NUMBER = (
    r"(?:(?<![\p{L}\d)\]%])[-\N{MINUS SIGN}])?"
    r"(?:\d{1,3}(?:[ \xa0\u202f]\d{3}){1,6}(?!\d)|\d++)(?:[.,'\u066b\u066c\uff0e]\d++)*+"
)
_TERM = r"[($€£]{0,3}\d++(?:[.,]\d++)*+[%)]{0,3}"
_SUM = rf"{_TERM}(?: ?[-+*/x^\xd7\xf7] ?{_TERM}){{0,30}}"
_IN_URL = rf"[^\s\0<>()\"`\u3000-\u303f\uff00-\uffef\p{{Pi}}\p{{Pf}}{UNSPACED_LETTERS}]"
_WORD_START = r"(?<![A-Za-z0-9_.+/\\-])"
_NAME = r"[A-Za-z0-9_.-]++"
_SUFFIXES = (
    "py|js|ts|rs|go|sh|md|txt|json|jsonl|yaml|yml|toml|csv|tsv|html|css|xml|pdf|png|jpg|svg|cpp|java|exe|zip|docx|xlsx"
)
_SPECIAL = "init|main|name|file|all|call|len|str|repr|dict|doc|new|eq|hash|iter|next|enter|exit|getitem|future|pycache"
# Each pattern has a bounded length or can start at few places, so that the search takes linear time on any text.
TOKENS = (
    rf"{_WORD_START}(?:[a-z]++://|www\.)(?:{_IN_URL}|\({_IN_URL}*+\))+(?<![.,;:!?'*\]])",  # URLs
    rf"{_WORD_START}[A-Za-z0-9_.+-]++@[A-Za-z0-9-]++(?:\.[A-Za-z0-9-]++)++",  # mail addresses
    r"<[|\uff5c][^<>\s]{1,40}>|</?[a-z]++(?:_[a-z]++)++>",  # control tokens
    r"\$(?=[^$]{0,200}[\\^_])[^$\s][^$]{0,200}(?<! )\$",  # LaTeX between dollars
    r"\\\([^\0]{1,300}?\\\)|\\\[[^\0]{0,300}?[\\^_=][^\0]{0,300}?\\\]",  # LaTeX in brackets
    r"\$?\{\{?[A-Za-z0-9_.: ]{0,60}\}\}?|\{\\[^{}]{1,200}\}|\[![A-Z]++\]|\[\^[\w-]{1,40}\]",  # fields, styles, notes
    r"(?<!\d)%(?:\d\$|\(\w{1,40}\))?[-+0]?\d?(?:\.\d)?l?[sdif@](?![A-Za-z])",  # printf's fields
    rf"{_WORD_START}(?:[A-Za-z]:|\\|\.\.?)(?:\\{_NAME})++(?<!\.)\\?",  # Windows paths
    rf"(?<![^\s(])(?:(?:~|\.\.?)(?:/{_NAME})+|(?:/{_NAME}){{2,}})(?<!\.)/?",  # other paths
    rf"{_WORD_START}(?:[\w-]{{1,80}}+[/\\.]){{1,20}}(?<=\.)(?:{_SUFFIXES})\b",  # files
    rf"{_WORD_START}(?:[A-Za-z0-9]++_(?=[A-Za-z0-9])|__(?=(?:{_SPECIAL})__))\w*[A-Za-z0-9](?:__)?(?:\(\))?",  # names
    rf"{_WORD_START}[A-Za-z.]++\(\)",  # calls
    r"(?<!\S)(?:[@#][A-Za-z][A-Za-z0-9_]*+(?!\p{L})|--[a-z][a-z-]++(?!\p{L}))",  # handles, hashtags, flags
    rf"(?<![\d.,]){_SUM}(?: ?= ?{_SUM}){{1,10}}",  # equations
    r"(?:(?![\xa9\xae\u2122])(?=[\p{Extended_Pictographic}\p{Regional_Indicator}]|.\ufe0f\u20e3)\X)++",  # emoji
)
_TOKEN = regex.compile("|".join(TOKENS))
# Most text has none of these characters, and this is much faster to check than all the patterns above.
_MAY_HAVE_TOKENS = regex.compile(
    r"[^\p{L}\p{N}\p{M}\p{Pi}\p{Pf}\p{Ps}\s,.!?;:'\")\u3001\u3002\uff0c-]"
    r"|[{\[\u20e3\N{INFORMATION SOURCE}]|\.[a-z]|\(\)|--|www\."
)


class Kind(Enum):
    """Says how a translation must treat a span."""

    LITERAL = "literal"
    """Takes the place of a word, as code or a URL does, and must be copied exactly."""
    TERM = "term"
    """Is a glossary term."""
    TAG = "tag"
    """Is markup that must survive, with its opening and closing tags still paired."""
    EMPHASIS = "emphasis"
    """Is markup that may be dropped, since it is not worth translating a sentence in fragments."""
    CHARACTER = "character"
    """Is an HTML entity, which the model reads as the character that it stands for."""
    BREAK = "break"
    """Is a line break inside a sentence, with the next line's indentation."""


class Span(NamedTuple):
    """Marks a range of characters in a paragraph that is not ordinary prose."""

    start: int
    end: int
    kind: Kind
    replacement: str | None = None
    """The text that the translation gets in its place. With `None`, the span is copied."""


class Paragraph(NamedTuple):
    """Holds consecutive lines of prose, without their markers and indentation. A sentence may span several."""

    lines: list[Range]
    context: str = ""
    """Is `"html"` or `"cell"` where some characters must be escaped, and `"cue"` in subtitles."""


@dataclass
class Structure:
    """Holds what a parser finds in a document. Everything outside the paragraphs is kept unchanged."""

    paragraphs: list[Paragraph] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    skipped: list[tuple[Range, str]] = field(default_factory=list)
    """The parts that stay untranslated although they may hold prose, each with a description for the warning."""


def find_tokens(text: str) -> list[Range]:
    """Returns the ranges of URLs, paths, format fields, emoji and the like. In `text`, NULs stand for other spans."""
    return [match.span() for match in _TOKEN.finditer(text)] if _MAY_HAVE_TOKENS.search(text) else []
