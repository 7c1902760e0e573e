"""Writes a sentence as a translator's training text was written."""

import unicodedata
from collections.abc import Collection
from functools import lru_cache

import regex

from .languages import UNSPACED_LETTERS, script_of

INVISIBLE = dict.fromkeys(map(ord, "\0\xad\ufeff\u2060"))
# These stand in only for characters that the vocabulary lacks.
PLAIN_FORMS = {
    **dict.fromkeys("\u201c\u201d\u201e\u201f\xab\xbb\u2039\u203a\u300c\u300d\u300e\u300f\u300a\u300b", '"'),
    **dict.fromkeys("\u2018\u2019\u201a\u201b\u02bb\u02bc\xb4\u2032", "'"),
    **dict.fromkeys("\u2010\u2011\u2012\u2013\N{MINUS SIGN}", "-"),
    **dict.fromkeys("\u2014\u2015", " - "),
    **dict.fromkeys("\u200b\u200c\u200d\u200e\u200f", ""),
    **{"\u3002": ".", "\u3001": ",", "\xbf": "", "\xa1": "", "\xd7": "x", "\u2044": "/"},
}
UNICODE_SCRIPTS = {"Hans": ("Hani",), "Hant": ("Hani",), "Jpan": ("Hani", "Hira", "Kana"), "Kore": ("Hang", "Hani")}
_LOOSE_SPACE = regex.compile(r"[^\S\xa0\u202f\u3000]{2,}|[^\S \xa0\u202f\u3000]")
WORD_OR_CHARACTER = regex.compile(rf"(?V1)[[\p{{L}}\p{{M}}]--[{UNSPACED_LETTERS}]]++|[{UNSPACED_LETTERS}]++|\X")


def normalise(text: str, lacking: Collection[str] = ()) -> str:
    """Composes accents, drops soft hyphens, and puts plain forms in place of the `lacking` characters that have one."""
    if not text.isascii() or "\0" in text:
        text = unicodedata.normalize("NFC", text.translate(INVISIBLE))
    if not lacking:
        return text
    return "".join(_plain_form(each, lacking) if each in lacking else each for each in text)


def on_one_line(text: str) -> str:
    """Makes one space of each run of white space, but keeps the spaces that bind, as in French's `1 000 €`."""
    return (text if text.isprintable() and "  " not in text else _LOOSE_SPACE.sub(" ", text)).strip()


def _plain_form(character: str, lacking: Collection[str]) -> str:
    if character in PLAIN_FORMS:
        return PLAIN_FORMS[character]
    # Full-width forms and ligatures have compatible ones, and a Latin letter is better read without its accent.
    bare = regex.sub(r"(?<=\p{Latin})\p{M}+", "", unicodedata.normalize("NFKD", character))
    is_usable = bare.isascii() and unicodedata.category(character) != "No"  # A superscript 2 is not a 2.
    return bare if is_usable else " " if unicodedata.category(character)[0] == "P" else character


@lru_cache(maxsize=512)
def own_letters(language: str) -> regex.Pattern:
    script = script_of(language) or "Latn"
    classes = "".join(rf"\p{{Script_Extensions={name}}}" for name in UNICODE_SCRIPTS.get(script, (script,)))
    return regex.compile(rf"(?=[\p{{L}}\p{{M}}])[{classes}\p{{Inherited}}]")


def unreadable_words(text: str, language: str, lacking: Collection[str]) -> list[tuple[int, int]]:
    """The symbols and the words in another script that a model could not read, and that are therefore copied.

    A letter of the language's own script never counts: its word is part of the sentence, whatever is made of it.
    """
    own = own_letters(language)
    foreign = {each for each in lacking if _plain_form(each, lacking) == each and not own.match(each)}
    foreign -= {*map(chr, INVISIBLE)}
    return (
        [word.span() for word in WORD_OR_CHARACTER.finditer(text) if not foreign.isdisjoint(word[0])] if foreign else []
    )
