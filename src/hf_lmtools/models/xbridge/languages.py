"""Finds a translator's own code for a language tag."""

import difflib
from collections.abc import Collection
from functools import lru_cache

from langcodes import Language, LanguageTagError

ENGLISH = "en"
MAX_LISTED = 12
# Individual languages that stand for a macrolanguage in NLLB, where CLDR names none.
STANDS_FOR = {"nb": "no", "quy": "qu", "fuv": "ff"}


@lru_cache(maxsize=4096)
def parse_tag(tag: str) -> Language | None:
    """Reads `de`, `deu`, `deu_Latn`, `de_DE` or `pt-BR`; returns `None` for what is no language tag."""
    try:
        language = Language.get(tag.removesuffix("_XX"))  # mBART's placeholder for a region
    except LanguageTagError:
        return None
    return language if language.language and language.is_valid() else None


def same_language(first: str, second: str) -> bool:
    return first == second or match_code(first, (second,)) is not None


def is_english(tag: str) -> bool:
    return same_language(tag, ENGLISH)


def resolve_code(tag: str, codes: Collection[str]) -> str:
    """Returns the one of `codes` that `tag` means, or raises: a tokenizer would silently make it `<unk>`."""
    if code := match_code(tag, tuple(codes)):
        return code
    if len(codes) <= MAX_LISTED:
        hint = f"The translator has {', '.join(sorted(codes))}"
    else:
        hint = f"Of its {len(codes)} codes, the closest are {', '.join(difflib.get_close_matches(tag, codes, 3, 0))}"
    raise ValueError(f"Unknown language {tag!r}. Use one of the translator's codes or an ISO tag such as 'de'. {hint}.")


@lru_cache(maxsize=4096)
def match_code(tag: str, codes: tuple[str, ...]) -> str | None:
    """Matches exactly, never by nearness, which would take Galician for Spanish."""
    if tag in codes:
        return tag
    if (wanted := parse_tag(tag)) is None:
        return None
    offered = {code: language for code in codes if (language := parse_tag(code))}
    script = wanted.maximize().script

    def fit(code: str) -> tuple[bool, ...]:
        language = offered[code]
        same_script, same_region = language.maximize().script == script, language.territory == wanted.territory
        return same_script, same_region, language.territory is None, language.language == wanted.language

    matches = [code for code, language in offered.items() if _macrolanguage(language) == _macrolanguage(wanted)]
    if wanted.script:
        matches = [code for code in matches if offered[code].script is None or offered[code].script == script]
    return max(matches, key=fit, default=None)


def _macrolanguage(language: Language) -> str | None:
    return STANDS_FOR.get(language.language or "", language.prefer_macrolanguage().language)
