"""Finds the parts of a line that translation must not change."""

from collections.abc import Collection
from enum import Enum
from typing import NamedTuple

import regex

from .languages import UNSPACED_LETTERS


class Kind(Enum):
    LITERAL = "literal"
    """Arrives character for character."""
    NUMBER = "number"
    """May take the target language's digits and separators."""
    QUOTE = "quote"
    """May become another quotation mark."""


class Span(NamedTuple):
    start: int
    end: int
    kind: Kind


NUMBER = (
    r"(?:(?<![\p{Latin}\p{Cyrillic}\d)\]%])[-\N{MINUS SIGN}])?"
    r"(?:\d{1,3}(?:[ \xa0\u202f]\d{3}){1,6}(?!\d)|\d++)(?:[.,'\u066b\u066c\uff0e]\d++)*+"
)
_TERM = r"[($€£]{0,3}\d++(?:[.,]\d++)*+[%)]{0,3}"
_SUM = rf"{_TERM}(?: ?[-+*/x^\xd7\xf7] ?{_TERM}){{0,30}}"
_IN_URL = rf"[^\s<>()\"`\u3000-\u303f\uff00-\uffef\p{{Pi}}\p{{Pf}}{UNSPACED_LETTERS}]"
_WORD_START = r"(?<![A-Za-z0-9_.+-])"
# Each is bounded or can start at few places, so that the search stays linear on any text.
LITERALS = (
    r"(?<!`)(?P<ticks>`++).{1,2000}?(?<!`)(?P=ticks)(?!`)",
    r"<code>.{0,2000}?</code>",
    rf"{_WORD_START}(?:[a-z]++://|www\.)(?:{_IN_URL}|\({_IN_URL}*+\))+(?<![.,;:!?'*\]])",
    rf"{_WORD_START}[A-Za-z0-9_.+-]++@[A-Za-z0-9-]++(?:\.[A-Za-z0-9-]++)++",
    r"!?\[(?=[^\[\]]{0,500}\]\()|\]\([^()\s]{0,2000}+\)",  # a Markdown link, whose text is prose
    r"<[/!?|]?[\w|-][^<>]{0,2000}+(?<! )>|&#?[A-Za-z0-9]{2,8};",  # tags, control tokens, entities
    r"\$(?=[^$]{0,200}[\\^_])[^$\s][^$]{0,200}(?<! )\$|\\\(.{1,500}?\\\)|\\\[.{1,500}?\\\]",  # LaTeX
    r"\{\{?[A-Za-z0-9_.: ]{0,60}\}\}?|%[sd]\b",  # placeholders
    r"(?<!\S)(?:~|\.\.?)?(?:/[A-Za-z0-9_.-]++){2,}(?<!\.)",  # paths
    rf"{_WORD_START}(?:[A-Za-z0-9]++_|__(?=[a-z]++__))[A-Za-z0-9_]++(?:\(\))?|{_WORD_START}[A-Za-z.]++\(\)",  # names
    r"(?<!\S)[@#][A-Za-z][A-Za-z0-9_]*+",
    rf"(?<![\d.,]){_SUM}(?: ?= ?{_SUM}){{1,10}}",
    r"(?<![\d*])\*++(?=\S)|(?<=[^\s*])\*++(?!\d)|~~|(?<!\w)_++(?=\S)|(?<=\S)_++(?!\w)",  # emphasis
    r"(?:(?=[\p{Extended_Pictographic}\p{Regional_Indicator}]|.\ufe0f\u20e3)\X)++",
)
# A closing single quote is an apostrophe, unless an opening one came shortly before.
QUOTE = r'["\u201c-\u201e\xab\xbb\u2039\u203a\u201a\u2018\u300c-\u300f]|(?<=\u2018[^\u2019]{0,200})\u2019(?!\p{L})'
APOSTROPHE = "\N{RIGHT SINGLE QUOTATION MARK}"

_SPANS = regex.compile(f"(?P<literal>{'|'.join(LITERALS)})|(?P<number>{NUMBER})|(?P<quote>{QUOTE})")
# Most lines are plain prose, which this tells without trying each pattern. One emoji is a letter.
_MAY_HAVE_SPANS = regex.compile(r"[^\p{L} ,.!?;:'-]|www\.|\N{INFORMATION SOURCE}")
_WORD_OR_CHARACTER = regex.compile(rf"(?V1)[[\p{{L}}\p{{M}}]--[{UNSPACED_LETTERS}]]++|\X")


def find_spans(line: str, lacking: Collection[str] = ()) -> list[Span]:
    """Returns the spans in order. A word with one of the `lacking` characters, which a model cannot read, is one."""
    spans: list[Span] = []
    unknown, start = set(lacking) - {APOSTROPHE}, 0

    def add_unknown_words(end: int) -> None:
        for word in _WORD_OR_CHARACTER.finditer(line, start, end) if unknown else ():
            if not unknown.isdisjoint(word[0]):
                spans.append(Span(word.start(), word.end(), Kind.LITERAL))

    for match in _SPANS.finditer(line) if _MAY_HAVE_SPANS.search(line) else ():
        add_unknown_words(match.start())
        spans.append(Span(match.start(), match.end(), Kind(match.lastgroup)))
        start = match.end()
    add_unknown_words(len(line))
    return spans
