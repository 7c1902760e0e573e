"""Tells which language a text is in."""

from collections.abc import Collection
from functools import cache, lru_cache

from py3langid.langid import MODEL_FILE, LanguageIdentifier

from .languages import language_name, match_code
from .layout import Layout

SAMPLE_CHARACTERS = 2000
# A short text says little, so what the bridge was trained for counts as this much likelier than the rest.
EXPECTED_ODDS = 4.0
# Where all candidates together have less than this share of the probability, the text is in none of them.
MIN_SHARE = 1e-3
# Short texts are often taken for a neighbouring language, so a third one must be this much likelier.
THIRD_LANGUAGE_ODDS = 50.0


@cache
def _identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


@lru_cache(maxsize=64)
def _codes_by_label(candidates: tuple[str, ...]) -> dict[str, str]:
    return {label: code for label in _identifier().labels if (code := match_code(label, candidates))}


def is_detectable(language: str) -> bool:
    return bool(_codes_by_label((language,)))


def _prose_of(text: str) -> str:
    """A sample without code and URLs, which look like English."""
    layout = Layout.of(text[: 10 * SAMPLE_CHARACTERS], "und")
    fragments = (fragment for segment in layout.segments for fragment in layout.fragments(*segment))
    return " ".join(layout.text[start:end] for start, end in fragments)[:SAMPLE_CHARACTERS]


def _language_odds(prose: str, candidates: Collection[str]) -> dict[str, float]:
    """The probability of each candidate that the detector knows. The rest is that of all other languages."""
    codes = _codes_by_label(tuple(candidates))
    odds = dict.fromkeys(codes.values(), 0.0)
    for label, probability in _identifier().rank(prose):
        if label in codes:
            odds[codes[label]] = max(odds[codes[label]], probability)
    return odds


def is_in_language(text: str, language: str, rivals: Collection[str]) -> bool:
    """False if one of `rivals` is likelier, or any other language far likelier. A bare number is in every language."""
    if not (prose := _prose_of(text)):
        return True
    own, labels = _codes_by_label((language,)), _codes_by_label(tuple(rivals))
    ranking = _identifier().rank(prose)
    odds = max(probability for label, probability in ranking if label in own)
    return all(probability <= odds * (1 if label in labels else THIRD_LANGUAGE_ODDS) for label, probability in ranking)


def detect_language(text: str, candidates: Collection[str] | None, expected: Collection[str] = ()) -> str:
    """Returns the likeliest of `candidates`, or of all languages. A text with no evidence gets the first expected."""
    candidates = candidates or [label for label in _identifier().labels if label != "zxx"]
    prose = _prose_of(text)
    odds = _language_odds(prose, candidates)
    if sum(odds.values()) < MIN_SHARE:
        raise ValueError(
            f"The text {text[:40]!r} looks like {language_name(_identifier().classify(prose)[0])}, which the "
            "translator does not have. If it is another language, pass `src_lang`."
        )
    favoured = [code for tag in expected if (code := match_code(tag, tuple(odds)))]
    return max([*favoured, *odds], key=lambda code: odds[code] * (EXPECTED_ODDS if code in favoured else 1))
