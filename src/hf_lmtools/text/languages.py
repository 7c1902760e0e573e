"""Parses language names and tags, and matches them to a translator's own language codes."""

import difflib
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache

from langcodes import Language, LanguageTagError, find

ENGLISH = "en"
MAX_LISTED = 12
# NLLB uses these individual languages for a macrolanguage, and CLDR does not record that link.
MACROLANGUAGES = {"nb": "no", "quy": "qu", "fuv": "ff", "pbt": "ps", "taq": "tmh"}
# NLLB has separate codes for these varieties, which ISO tags identify by country.
REGIONAL = {
    "ar": {
        "EG": "arz",
        "MA": "ary",
        "TN": "aeb",
        "IQ": "acm",
        "YE": "acq",
        "SY": "apc",
        "LB": "apc",
        "JO": "ajp",
        "PS": "ajp",
    },
    "fa": {"AF": "prs"},
}
# FLORES-200 uses these language names, which CLDR does not know.
OTHER_NAMES = {
    "standard tibetan": "bo",
    "luba-kasai": "lua",
    "meitei": "mni",
    "eastern panjabi": "pa",
    "yue chinese": "yue",
    "tamasheq": "taq",
}
UNSPACED_SCRIPTS = {"Hans", "Hant", "Jpan", "Thai", "Laoo", "Khmr", "Mymr", "Tibt"}
UNSPACED_LETTERS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"


@lru_cache(maxsize=4096)
def parse_tag(tag: str) -> Language | None:
    """Parses a tag such as `de`, `deu`, `deu_Latn`, `de_DE` or `pt-BR`. Returns `None` if it is not a valid tag."""
    try:
        language = Language.get(tag.removesuffix("_XX"))  # mBART writes XX where there is no region.
    except LanguageTagError:
        return None
    if (language.language, language.script) == ("sat", "Beng"):  # NLLB's code names the wrong script.
        language = language.update_dict({"script": "Olck"})
    return language if language.language and language.is_valid() else None


@lru_cache(maxsize=4096)
def as_tag(language: str) -> str:
    """Turns a name such as `German` or `Deutsch` into a tag, and leaves anything else as it is."""
    language = language.strip()
    if parse_tag(language):
        return language
    name, _, variety = language.removesuffix(")").partition(" (")
    if (found := _language_named(name)) is None:
        return language
    for part in filter(None, variety.removesuffix(" script").split(", ")):
        if (field := _variety_named(part)) is None:
            return language
        found = found.update_dict(field)
    return found.to_tag()


def checked_tag(language: str) -> str:
    """Returns the tag for a language's name or tag, and refuses a language that does not exist."""
    if parse_tag(tag := as_tag(language)) is None:
        raise ValueError(f"Unknown language {language!r}. Use its name, or an ISO tag such as 'de' or 'pt-BR'.")
    return tag


def _language_named(name: str) -> Language | None:
    if name.casefold() in OTHER_NAMES:
        return Language.get(OTHER_NAMES[name.casefold()])
    try:
        found = find(name)
    except LookupError:
        return None
    # `find` also matches on the first words alone, which would take `German Sign` for German.
    is_whole = " " not in name or name.casefold() == found.display_name().casefold()
    return found if is_whole or found != _language_named(name.rpartition(" ")[0]) else None


def _variety_named(name: str) -> dict[str, str] | None:
    """Reads the script or the country in a name such as `Chinese (Simplified)` or `Portuguese (Brazil)`."""
    for field in ("script", "territory"):
        with suppress(LookupError):
            return {field: getattr(Language.find_name(field, name, "en"), field)}
    return None


@lru_cache(maxsize=4096)
def language_name(tag: str) -> str:
    """Returns a language's English name, with its script or region only if that is not the usual one."""
    if (language := parse_tag(tag)) is None:
        return tag
    if language.language == "tw":  # CLDR merges Twi into Akan, and NLLB has both.
        return "Twi"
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
    """Returns whether a language puts spaces between words."""
    return script_of(tag) not in UNSPACED_SCRIPTS


def same_language(first: str, second: str) -> bool:
    return first == second or match_code(first, (second,)) is not None


@lru_cache(maxsize=4096)
def is_same_variety(first: str, second: str) -> bool:
    """Returns whether language, script and region all agree, so that a text in one needs no translation."""
    names = {language_name(tag).partition(" (")[0] for tag in (first, second)}
    regions = {getattr(parse_tag(tag), "territory", None) for tag in (first, second)}
    return len(names) == 1 and script_of(first) == script_of(second) and len(regions) == 1


def is_english(tag: str) -> bool:
    return same_language(tag, ENGLISH)


def resolve_code(tag: str, codes: Collection[str]) -> str:
    """Returns the code among `codes` that `tag` means.

    Raises:
        ValueError: if there is none. A tokenizer would silently turn an unknown code into `<unk>`.
    """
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
    """Returns the code among `codes` that `tag` means, or `None`.

    The language must match exactly, because nearest-match would take Galician for Spanish.
    """
    if tag in codes:
        return tag
    if (wanted := parse_tag(tag)) is None:
        return None
    regional = REGIONAL.get(wanted.language or "", {}).get(wanted.territory or "")
    if regional and (code := next((code for code in codes if code.startswith(f"{regional}_")), None)):
        return code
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
    return MACROLANGUAGES.get(language.language or "", language.prefer_macrolanguage().language)
