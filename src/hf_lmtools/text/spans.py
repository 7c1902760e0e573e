"""The parts of a sentence that are not its words, and the tokens in prose that translation must not change."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import regex

from .languages import UNSPACED_LETTERS

Range = tuple[int, int]


class Kind(Enum):
    LITERAL = "literal"
    """Stands where a word would, as code or a URL does, and arrives character for character."""
    TERM = "term"
    """A glossary's term."""
    TAG = "tag"
    """Markup that must arrive, and in pairs where it has them."""
    EMPHASIS = "emphasis"
    """Markup that is not worth breaking a sentence for."""
    CHARACTER = "character"
    """An entity, which the model reads as the character that it stands for."""
    BREAK = "break"
    """A line break inside a sentence, with the next line's indentation."""


class Span(NamedTuple):
    start: int
    end: int
    kind: Kind
    written: str | None = None
    """What a translation has in its place, if not the same characters."""


class Paragraph(NamedTuple):
    """Lines of prose in which a sentence may run on, each without its markers and indentation."""

    lines: list[Range]
    context: str = ""
    """`"html"` or `"cell"`, where some characters must be escaped; `"cue"` in subtitles."""


@dataclass
class Structure:
    """What a parser finds in a document. All that is in no paragraph is kept as it is."""

    paragraphs: list[Paragraph] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    skipped: list[tuple[Range, str]] = field(default_factory=list)
    """Parts that are kept although they may hold prose, each with what it is."""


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
# Each is bounded or can start at few places, so that the search stays linear on any text.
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
# Most words can be no part of a token, which this tells without trying each pattern.
_MAY_HAVE_TOKENS = regex.compile(
    r"[^\p{L}\p{N}\p{M}\p{Pi}\p{Pf}\p{Ps}\s,.!?;:'\")\u3001\u3002\uff0c-]"
    r"|[{\[\u20e3\N{INFORMATION SOURCE}]|\.[a-z]|\(\)|--|www\."
)


def find_tokens(text: str) -> list[Range]:
    """Finds URLs, paths, placeholders, emoji and the like in prose, where a NUL stands for any other span."""
    return [match.span() for match in _TOKEN.finditer(text)] if _MAY_HAVE_TOKENS.search(text) else []
