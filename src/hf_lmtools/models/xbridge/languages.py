"""Finds a translator's own code for a language tag."""

import difflib
from collections.abc import Collection
from functools import lru_cache

from langcodes import Language, LanguageTagError

ENGLISH = "en"
MAX_LISTED = 12
# Individual languages that stand for a macrolanguage in NLLB, where CLDR names none or another.
STANDS_FOR = {"nb": "no", "quy": "qu", "fuv": "ff", "prs": "prs", "tw": "tw"}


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
    """Matches exactly, never by nearness, which would take Twi for Akan or Galician for Spanish."""
    if tag in codes:
        return tag
    if (wanted := parse_tag(tag)) is None:
        return None
    offered = {code: language for code in codes if (language := parse_tag(code))}
    matches = [code for code, language in offered.items() if language.language == wanted.language]
    if not matches:
        matches = [code for code, language in offered.items() if _macrolanguage(language) == _macrolanguage(wanted)]
    if wanted.script:
        matches = [code for code in matches if offered[code].script in (wanted.script, None)]
    elif len(matches) > 1:
        matches = [code for code in matches if offered[code].script in (wanted.maximize().script, None)]
    if len(matches) > 1:
        regional = [code for code in matches if offered[code].territory == wanted.territory]
        matches = regional or [code for code in matches if offered[code].territory is None]
    return matches[0] if len(matches) == 1 else None


def _macrolanguage(language: Language) -> str | None:
    return STANDS_FOR.get(language.language or "", language.prefer_macrolanguage().language)
