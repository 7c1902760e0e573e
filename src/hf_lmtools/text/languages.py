"""Languages: their names and tags, and a translator's own code for each."""

import difflib
from collections.abc import Collection
from functools import lru_cache

from langcodes import Language, LanguageTagError, find

ENGLISH = "en"
MAX_LISTED = 12
# Individual languages that stand for a macrolanguage in NLLB, where CLDR names none.
STANDS_FOR = {"nb": "no", "quy": "qu", "fuv": "ff"}
UNSPACED_SCRIPTS = {"Hans", "Hant", "Jpan", "Thai", "Laoo", "Khmr", "Mymr", "Tibt"}
UNSPACED_LETTERS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"


@lru_cache(maxsize=4096)
def parse_tag(tag: str) -> Language | None:
    """Reads `de`, `deu`, `deu_Latn`, `de_DE` or `pt-BR`; returns `None` for what is no language tag."""
    try:
        language = Language.get(tag.removesuffix("_XX"))  # mBART's placeholder for a region
    except LanguageTagError:
        return None
    return language if language.language and language.is_valid() else None


@lru_cache(maxsize=4096)
def as_tag(language: str) -> str:
    """Turns a name such as `German` or `Deutsch` into a tag, and leaves anything else as it is."""
    language = language.strip()
    if parse_tag(language) or (found := _named(language)) is None:
        return language
    # A name matches by its first words alone, which would take `German Sign` for German.
    return language if found == _named(language.rpartition(" ")[0]) else found.to_tag()


def _named(name: str) -> Language | None:
    try:
        return find(name)
    except LookupError:
        return None


@lru_cache(maxsize=4096)
def language_name(tag: str) -> str:
    """In English, with the script or region only where the tag goes against the language's usual one."""
    if (language := parse_tag(tag)) is None:
        return tag
    language = language.prefer_macrolanguage()
    usual = Language.make(language.language).maximize()
    script, region = (
        None if part in (usual.script, usual.territory) else part for part in (language.script, language.territory)
    )
    return Language.make(language.language, script=script, territory=region).display_name()


@lru_cache(maxsize=4096)
def script_of(tag: str) -> str | None:
    return None if (language := parse_tag(tag)) is None else language.maximize().script


def has_spaces(tag: str) -> bool:
    """Whether the language puts spaces between words."""
    return script_of(tag) not in UNSPACED_SCRIPTS


def same_language(first: str, second: str) -> bool:
    return first == second or match_code(first, (second,)) is not None


def is_english(tag: str) -> bool:
    return same_language(tag, ENGLISH)


def resolve_code(tag: str, codes: Collection[str]) -> str:
    """Returns the one of `codes` that `tag` means, or raises: a tokenizer would silently make it `<unk>`."""
    if code := match_code(as_tag(tag), tuple(codes)):
        return code
    if len(codes) <= MAX_LISTED:
        hint = f"The translator has {', '.join(sorted(codes))}"
    else:
        hint = f"Of its {len(codes)} codes, the closest are {', '.join(difflib.get_close_matches(tag, codes, 3, 0))}"
    raise ValueError(
        f"Unknown language {tag!r}. Use its name, an ISO tag such as 'de', or the translator's code. {hint}."
    )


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
