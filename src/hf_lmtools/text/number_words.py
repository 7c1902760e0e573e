"""Looks up a language's words for numbers, magnitudes and months in CLDR, the Unicode locale data."""

import unicodedata
from contextlib import suppress
from decimal import Decimal
from functools import cache, lru_cache

import regex
from babel import Locale, UnknownLocaleError
from unicode_rbnf import FormatPurpose, RbnfEngine
from unicode_rbnf.engine import RbnfError

from .languages import ENGLISH, UNSPACED_LETTERS, has_spaces
from .sentences import base_language

# These powers of ten apply to every language: all borrow them at times, and CLDR lacks most of them even for English.
COMMON_MAGNITUDES = {"k": 3, "m": 6, "mn": 6, "mln": 6, "b": 9, "bn": 9, "million": 6, "lakh": 5, "crore": 7}
OTHER_MAGNITUDES = {
    "en": {"hundred": 2},
    "ja": {"百": 2, "千": 3, "百万": 6, "千万": 7},
    "zh": {"百": 2, "千": 3, "百万": 6, "千万": 7, "萬": 4, "億": 8},
    "bn": {"মিলিয়ন": 6, "বিলিয়ন": 9, "লক্ষ": 5},
}
OTHER_NUMBER_WORDS: dict[str, dict[str, tuple[float, ...]]] = {
    "en": {"half": (50, 0.5, 30), "dozen": (12,), "decade": (10,), "century": (100,), "fortnight": (14,), "noon": (12,)}
    | dict.fromkeys(("twice", "double", "both", "pair", "couple"), (2,))
    | dict.fromkeys(("once", "single", "another"), (1,)),
    "zh": dict.fromkeys("两兩", (2,)),
}
ONE_UNIT = regex.compile(r"(?i)\b(?:an?|another) (?:minute|hour|week|month|year|mile)\b(?! (?:earlier|before))")
"""Matches English phrases such as `an hour`, which are as exact as `1 hour`."""
UNSPACED = regex.compile(f"[{UNSPACED_LETTERS}]")


@lru_cache(maxsize=512)
def locale_of(language: str) -> Locale | None:
    with suppress(UnknownLocaleError):
        return Locale(base_language(language))
    return None


def folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def stem(word: str) -> str:
    """Returns a prefix of a word that its inflected forms are likely to share."""
    return word if UNSPACED.match(word) else word[: max(3, len(word) - (2 if len(word) > 5 else 1))]


@lru_cache(maxsize=512)
def magnitudes(language: str) -> tuple[regex.Pattern, dict[str, set[int]]]:
    """Returns a pattern for words such as `million` and `万`, and the powers of ten that each word may stand for."""
    powers: dict[str, set[int]] = {}
    formats = getattr(locale_of(language), "compact_decimal_formats", {})
    for length in ("long", "short"):
        for by_size in dict(formats.get(length, {})).values():
            for size, form in by_size.items():
                pattern = form.pattern.partition(";")[0]
                word = folded(regex.sub(r"[0'.\u200f]", "", pattern).replace("\xa0", " ").strip())
                if word and "0" in pattern:
                    powers.setdefault(word, set()).add(len(size) - pattern.count("0"))
    for word, power in (COMMON_MAGNITUDES | OTHER_MAGNITUDES.get(base_language(language), {})).items():
        powers.setdefault(folded(word), set()).add(power)
    forms = {word: regex.escape(word) + (r"(?!\p{L})" if not UNSPACED.match(word) else "") for word in powers}
    for word in [word for word in powers if len(word) > 3 and not UNSPACED.match(word)]:  # These may be inflected.
        powers.setdefault(word[:6], set()).update(powers[word])
        forms[word[:6]] = regex.escape(word[:6])
    return regex.compile("|".join(forms[word] for word in sorted(forms, key=len, reverse=True))), powers


@lru_cache(maxsize=512)
def _speller(language: str) -> RbnfEngine | None:
    code = base_language(language)
    return RbnfEngine.for_language(code) if code in RbnfEngine.get_supported_languages() else None


def _cardinals_and_ordinals(number: int, language: str) -> set[str]:
    """Returns all of CLDR's spellings of a number, such as `three` and `third`."""
    words, speller = set[str](), _speller(language)
    for purpose in (FormatPurpose.CARDINAL, FormatPurpose.ORDINAL) if speller else ():
        with suppress(ValueError, RbnfError):  # Some languages have no rules for ordinals.
            words.update(speller.format_number(number, purpose).text_by_ruleset.values())  # type: ignore[union-attr]
    return words


@lru_cache(maxsize=512)
def has_plain_numerals(language: str) -> bool:
    """Returns whether a language never inflects small numbers, as in Chinese, Japanese, Korean and Thai."""
    locale = locale_of(language)
    return not has_spaces(language) or (locale is not None and locale.months["format"]["abbreviated"][1][0].isdecimal())


@cache
def english_values() -> dict[str, Decimal]:
    """Returns the value of each English month, cardinal and ordinal, except ambiguous ones such as `one` and `May`."""
    months = Locale(ENGLISH).months["format"]
    words = {name: number for form in ("wide", "abbreviated") for number, name in months[form].items() if name != "May"}
    del words["Jan"], words["Mar"], words["Jun"]  # These are names too.
    for number in range(2, 100):
        for word in _cardinals_and_ordinals(number, ENGLISH) - {"second"}:
            words |= {word: number, word.capitalize(): number}
    return {word: Decimal(number) for word, number in words.items()}


def has_number_words(language: str) -> bool:
    return _speller(language) is not None


@lru_cache(maxsize=8192)
def spellings(value: Decimal, language: str) -> regex.Pattern | None:
    """Returns a pattern that finds `value` as a cardinal, an ordinal or a month in case-folded text."""
    words = {word for word, values in OTHER_NUMBER_WORDS.get(base_language(language), {}).items() if value in values}
    if value == int(value) and 0 <= value < 10**12:
        words |= _cardinals_and_ordinals(int(value), language)
        if (locale := locale_of(language)) is not None and 1 <= value <= 12:
            words |= {locale.months[use]["wide"][int(value)] for use in ("format", "stand-alone")}
            if base_language(language) == ENGLISH:
                words.add(locale.months["format"]["abbreviated"][int(value)] + ".")
    forms = set()
    for word in filter(None, (regex.sub("[\xad\u200b]", "", folded(each)) for each in words)):
        start = "" if UNSPACED.match(word) else r"(?<!\p{L})"
        stems = (part if part.endswith(".") else stem(part) for part in regex.split("[ -]", word))
        forms.add(start + r"\p{L}{0,3}[ -]?".join(map(regex.escape, stems)))
    return regex.compile("|".join(sorted(forms))) if forms else None
