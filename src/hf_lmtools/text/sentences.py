"""Splits text into sentences, and normalises them to look like a translator's training data."""

import unicodedata
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache

import regex
import sentencex

from .languages import ENGLISH, UNSPACED_LETTERS, parse_tag, script_of

# These languages write ordinals with a full stop, as in `im 4. Stock`. The first two also capitalise nouns.
STOP_AFTER_ORDINALS = tuple("de lb cs sk da no nn fi et lv hu sl hr sr bs pl tr is".split())
CAPITAL_NOUNS = STOP_AFTER_ORDINALS[:2]
WINDOW_CHARACTERS = 4000
WRAPPED_WIDTH = 55  # A line this wide that ends in mid-sentence was probably wrapped.

_STOPS = r"\p{Sentence_Terminal}\u17d4\u17d5\u0f0d\u0f0e;\u2026"
_MAY_END = regex.compile(rf"[{_STOPS}][^\w{_STOPS}]*+\w")
_BRACKET = regex.compile(r"[()\[\]\"\u201c-\u201e\xab\xbb\u300c-\u300f]")
_LOWERCASE_START = regex.compile(r"(?<=\p{L}[!?] )\p{Ll}")
_CASUAL_START = regex.compile(r"(?<=\p{L}{4}\. )\p{Ll}")
_OTHER_ENDS = regex.compile(r"[\u17d4\u17d5]++|(?:[\u0f0d\u0f0e] ?)++")  # Khmer and Tibetan full stops
_NO_END = regex.compile(r"(?r)(?:\u104a|(?<![\p{L}\d'\u2019])(?:\p{Lu}|Mme|Mlle|MM|Prof|Dr|St|Nr|approx|ca|bzw|ggf)\.)")
_ORDINAL = regex.compile(r"(?r)(?<![\d.,:/\u2013-])\d{1,3}\.")
_CLOSERS = regex.compile(r"(?<=\S)[\"\p{Pi}\p{Pf}\p{Pe}\0]++(?!\w)|(?<=\S)[\u300d\u300f\u201d]")
_CONTINUES = regex.compile(r",| \p{Ll}")  # "Why?" she asked.
_LINE_END = regex.compile(r"(?r)[\p{Sentence_Terminal}:;\u17d4\u0f0d\u2026][\"\p{Pi}\p{Pf}\p{Pe}\0*_]{0,40}")
_BREAKS = tuple(map(regex.compile, (r"[;:] |[\uff1b\uff1a]", r", |[\uff0c\u3001\u104a]", r"\s", r"\X")))

INVISIBLE = dict.fromkeys(map(ord, "\0\xad\ufeff\u2060"))
# These replacements apply only to characters that the model's vocabulary lacks.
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


@lru_cache(maxsize=512)
def base_language(tag: str) -> str:
    language = (parse_tag(tag) or parse_tag(ENGLISH)).prefer_macrolanguage().language  # type: ignore[union-attr]
    return "no" if language == "nb" else str(language)


def sentence_ends(text: str, language: str) -> Iterator[int]:
    """Yields the end of each sentence but the last. `text` is one line, with a NUL for each character of markup."""
    if not _MAY_END.search(text):
        return
    # sentencex never splits inside quotes or brackets, or before a lowercase letter, so those are hidden from it.
    # Splitting too little is costly: a translator that gets several sentences at once tends to drop some.
    plain, code = _LOWERCASE_START.sub("A", _BRACKET.sub(" ", text.replace("\0", " "))), base_language(language)
    if text[:1].islower():  # A text typed without capitals starts its later sentences in lowercase too.
        plain = _CASUAL_START.sub("A", plain)
    ends = set(_boundaries(plain.encode(errors="replace").decode(), code))
    for end in sorted(ends | {match.start() + len(match[0].rstrip()) for match in _OTHER_ENDS.finditer(text)}):
        if _NO_END.match(text, 0, end) or (code in STOP_AFTER_ORDINALS and _ORDINAL.match(text, 0, end)):
            continue
        if not (closers := _CLOSERS.match(text, end)):
            yield end
        elif not _CONTINUES.match(text, closers.end()):
            yield closers.end()


def _boundaries(text: str, code: str) -> Iterator[int]:
    """Yields sentencex's sentence ends, window by window, because it takes quadratic time on a long text."""
    start = 0
    while start < len(text):
        found = sentencex.get_sentence_boundaries(code, text[start : start + WINDOW_CHARACTERS])
        yield from (start + sentence["start_index"] + len(sentence["text"].rstrip()) for sentence in found[:-1])
        is_last = start + WINDOW_CHARACTERS >= len(text)
        start += found[-1]["start_index"] if len(found) > 1 and not is_last else WINDOW_CHARACTERS


def ends_a_sentence(line: str) -> bool:
    return bool(_LINE_END.match(line))


def soft_line_breaks(lines: Sequence[str], language: str) -> list[bool]:
    """Returns, for each line but the last, whether its sentence continues on the next line.

    People also put one item or sentence on each line, often without a full stop. A break therefore counts as inside a
    sentence only if a full stop follows later, or if the line is as wide as wrapped text.
    """
    ended, widths = list(map(ends_a_sentence, lines)), list(map(_width, lines))
    is_line_by_line, widest = 2 * sum(ended[:-1]) > len(lines) - 1, max(widths)
    results, stop_follows = [], False
    for index in reversed(range(len(lines) - 1)):
        stop_follows = stop_follows or ended[index + 1]
        line, following = lines[index], lines[index + 1].lstrip("\0(\"'")
        last_word, is_full = line.rpartition(" ")[2], widths[index] >= max(WRAPPED_WIDTH, widest - 20)
        if ended[index] or not following[:1].isalnum() or regex.match(r"[\p{L} ]{1,30}: ", following):
            is_soft = False
        elif following[0].islower():
            is_soft = stop_follows or is_full
        elif is_line_by_line or not stop_follows:
            is_soft = False
        else:  # A capital may also start a name or a noun, and some scripts have no case.
            is_lowercase_word = last_word.islower() and (
                len(last_word) <= 3 or base_language(language) in CAPITAL_NOUNS
            )
            is_soft = is_full or line.endswith(",") or is_lowercase_word or unicodedata.category(following[0]) == "Lo"
        results.append(is_soft)
        stop_follows = stop_follows and is_soft
    return results[::-1]


def _width(line: str) -> int:
    return len(line) if line.isascii() else sum(1 + (unicodedata.east_asian_width(each) == "W") for each in line)


def break_near_middle(prose: str, start: int, end: int) -> int | None:
    """Returns where to split a long sentence, or `None` if there is no place.

    The best place is after a clause in the middle half, then after a word, and then anywhere outside a run of NULs.
    """
    quarter = (end - start) // 4
    for low, high, patterns in ((start + quarter, end - quarter, _BREAKS[:3]), (start, end, _BREAKS[2:])):
        for pattern in patterns:
            places = (match.end() for match in pattern.finditer(prose, low, high))
            if usable := [place for place in places if place < end and prose[place - 1 : place + 1] != "\0\0"]:
                return min(usable, key=lambda place: abs(2 * place - start - end))
    return None


def normalise(text: str, unknown_characters: Collection[str] = ()) -> str:
    """Applies NFC, drops invisible characters, and replaces the unknown ones by a plain form if they have one."""
    if not text.isascii() or "\0" in text:
        text = unicodedata.normalize("NFC", text.translate(INVISIBLE))
    if not unknown_characters:
        return text
    return "".join(_plain_form(each, unknown_characters) if each in unknown_characters else each for each in text)


def on_one_line(text: str) -> str:
    """Collapses each run of white space to one space, but keeps non-breaking spaces, as in French `1 000 €`."""
    return (text if text.isprintable() and "  " not in text else _LOOSE_SPACE.sub(" ", text)).strip()


def _plain_form(character: str, unknown_characters: Collection[str]) -> str:
    if character in PLAIN_FORMS:
        return PLAIN_FORMS[character]
    # NFKD turns full-width forms and ligatures into ASCII. A Latin letter without its accent is better than `<unk>`.
    bare = regex.sub(r"(?<=\p{Latin})\p{M}+", "", unicodedata.normalize("NFKD", character))
    is_usable = bare.isascii() and unicodedata.category(character) != "No"  # A superscript 2 is not a 2.
    return bare if is_usable else " " if unicodedata.category(character)[0] == "P" else character


@lru_cache(maxsize=512)
def own_letters(language: str) -> regex.Pattern:
    """Returns a pattern that matches one letter or mark of the language's script."""
    script = script_of(language) or "Latn"
    classes = "".join(rf"\p{{Script_Extensions={name}}}" for name in UNICODE_SCRIPTS.get(script, (script,)))
    return regex.compile(rf"(?=[\p{{L}}\p{{M}}])[{classes}\p{{Inherited}}]")


def unreadable_words(text: str, language: str, unknown_characters: Collection[str]) -> list[tuple[int, int]]:
    """Returns the ranges of symbols and foreign-script words that the model cannot read, so that they can be copied.

    An unknown letter of the language's own script does not count, because its word is part of the sentence.
    """
    own = own_letters(language)
    foreign = {
        each for each in unknown_characters if _plain_form(each, unknown_characters) == each and not own.match(each)
    }
    foreign -= {*map(chr, INVISIBLE)}
    words = WORD_OR_CHARACTER.finditer(text) if foreign else ()
    return [word.span() for word in words if not foreign.isdisjoint(word[0])]
