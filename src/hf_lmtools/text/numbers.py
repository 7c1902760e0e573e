"""Reads numbers as each language writes them."""

import re
from functools import lru_cache

from babel import Locale, UnknownLocaleError
from babel.numbers import get_decimal_symbol

from .languages import parse_tag

POINTS = {".": ".", ",": ",", "\N{FULLWIDTH FULL STOP}": "."}
ARABIC_POINT = "\N{ARABIC DECIMAL SEPARATOR}"
GROUP = 3


def read_number(written: str, language: str) -> str:
    """Returns a match of `NUMBER` in ASCII digits, with a decimal point and no thousands separators.

    The language matters only for an ambiguous form such as `1.250`. A date or a version number keeps its parts.
    """
    sign, written = ("", written) if written[0].isdecimal() else ("-", written[1:])
    groups = ["".join(str(int(digit)) for digit in group) for group in re.findall(r"\d+", written)]
    if not (separators := re.findall(r"\D", written)):
        return sign + groups[0]
    *earlier, last = separators
    if last not in POINTS:
        has_fraction = last == ARABIC_POINT
    elif earlier:
        has_fraction = last not in earlier
    else:
        could_group = len(groups[1]) == GROUP and len(groups[0]) <= GROUP and groups[0][0] != "0"
        has_fraction = not could_group or POINTS[last] == _decimal_symbol(language)
    whole = groups[:-1] if has_fraction else groups
    if len(whole) > 1 and len(whole[-1]) != GROUP:
        return sign + ".".join(groups)
    return sign + "".join(whole) + (f".{groups[-1]}" if has_fraction else "")


def respell(written: str, source: str, target: str) -> str:
    """Swaps a number's points and commas if readers of `target` would misread it, as with German `1.250` in English."""
    if read_number(written, source) == read_number(written, target):
        return written
    return written.translate(str.maketrans(".,\N{FULLWIDTH FULL STOP}", ",.,"))


def in_digits_of(written: str, example: str = "0") -> str:
    """Rewrites a number in the same script's digits as `example`."""
    zero = next(ord(each) - int(each) for each in example if each.isdecimal())
    return "".join(chr(zero + int(each)) if each.isdecimal() else each for each in written)


@lru_cache(maxsize=1024)
def _decimal_symbol(tag: str) -> str:
    if language := parse_tag(tag):
        code = language.prefer_macrolanguage().language or ""
        for territory in (language.territory, None):
            try:
                return get_decimal_symbol(Locale(code, territory))
            except UnknownLocaleError:
                continue
    return "."
