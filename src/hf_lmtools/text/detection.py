"""Detects the language of a text.

py3langid decides by default. CLD2 adds languages that py3langid lacks, and a bridge's trigram profiles add those that
it lacks or often mistakes. A short message carries too little evidence for any of them, so it is matched against lists
of everyday words and weighted towards the expected languages.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import islice
from typing import NamedTuple

import pycld2
import regex
from py3langid.langid import MODEL_FILE, LanguageIdentifier

from .languages import ENGLISH, is_english, language_name, match_code, parse_tag, script_of
from .layout import Layout
from .profiles import Profile, best_profile
from .sentences import own_letters

SAMPLE_CHARACTERS, SAMPLE_SENTENCES, SHORT_CHARACTERS = 2000, 100, 30
# An expected language's probability is multiplied by this prior, which is stronger for a short text.
EXPECTED_PRIOR, SHORT_EXPECTED_PRIOR = 4.0, 20.0
# A text is in none of the candidate languages if their probabilities sum to less than this.
MIN_SHARE = 1e-3
SURE_SHARE, GOOD_FIT = 0.5, 0.87
# Short texts are often mistaken for a related language, so a third language must be this many times likelier to count.
THIRD_LANGUAGE_RATIO = 50.0
MIN_ENGLISH_WORDS, MIN_ENGLISH_RATIO = 3, 200.0
ENGLISH_WORDS = frozenset(
    "the and of to is are was were be been have has had not you your we they it this that these with for from what "
    "how why when where who which can could would should will please my our there does did he she his her".split()
)
LABEL_CORRECTIONS = {"sdh": "ckb"}  # py3langid labels Central Kurdish, which translators have, as Southern Kurdish.
EVERYDAY_WORDS = {
    "en": "hello hi hey thanks thank you yes no please bye goodbye sorry good great morning",
    "de": "hallo danke dankeschön vielen dank ja nein bitte tschüss guten tag morgen gut genau servus moin",
    "fr": "bonjour salut bonsoir merci beaucoup oui non d'accord revoir pardon bien",
    "es": "hola gracias muchas sí no adiós vale buenos buenas días favor bien",
    "it": "ciao grazie mille sì no prego buongiorno salve bene",
    "pt": "olá oi obrigado obrigada sim não tchau bom dia favor",
    "nl": "hallo hoi dank bedankt dankjewel ja nee alsjeblieft doei goedemorgen",
    "cs": "ahoj děkuji díky ano ne prosím dobrý den",
    "pl": "cześć dziękuję dzięki tak nie proszę dzień dobry",
    "sv": "hej tack ja nej",
    "ro": "salut bună mulțumesc da nu",
    "tr": "merhaba selam teşekkürler evet hay\u0131r lütfen",
    "sw": "habari jambo asante sana ndiyo hapana tafadhali",
    "id": "halo terima kasih ya tidak selamat",
    "ru": "привет здравствуйте спасибо да нет пожалуйста пока",
    "uk": "привіт дякую так ні",
}
_WORDS = regex.compile(r"\p{L}[\p{L}\p{M}']*")


class Detected(NamedTuple):
    language: str
    warning: str | None
    """A message for the user if the language is only a guess."""


@cache
def _identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


@lru_cache(maxsize=64)
def _codes_by_label(candidates: tuple[str, ...]) -> dict[str, str]:
    """Maps each py3langid label to the candidate that it means, and leaves out labels that match none."""
    found = ((label, match_code(LABEL_CORRECTIONS.get(label, label), candidates)) for label in _identifier().labels)
    return {label: code for label, code in found if code}


@cache
def _known_languages() -> list[str]:
    cld2 = (label for name, label in pycld2.LANGUAGES if name in pycld2.DETECTED_LANGUAGES)
    return [label for label in (*_identifier().labels, *cld2) if label != "zxx" and parse_tag(label)]


def general_label(text: str) -> str:
    """Returns py3langid's label for a text, without any of this module's corrections."""
    return _identifier().classify(text)[0]


def is_detectable(language: str) -> bool:
    return bool(_codes_by_label((language,)))


def _prose_sentences(text: str) -> Iterator[str]:
    """Yields the first sentences of a text without their code and URLs, which would look like English."""
    layout = Layout.of(text[: 10 * SAMPLE_CHARACTERS], "und")
    return (" ".join(part for part, span in layout.pieces(*each) if not span) for each in layout.segments)


def _prose_sample(text: str) -> str:
    """Returns a sample of a text's prose. English sentences are left out if the rest is clearly another language."""
    sentences = list(islice(_prose_sentences(text), SAMPLE_SENTENCES))
    others = " ".join(each for each in sentences if not is_stray_english(each, "und")) if len(sentences) > 1 else ""
    if len(others.split()) >= MIN_ENGLISH_WORDS:  # Fewer words may be only a name or a heading in an English text.
        label, probability = _identifier().classify(others)
        if label != ENGLISH and probability >= SURE_SHARE:
            sentences = [others]
    return " ".join(" ".join(sentences).split())[:SAMPLE_CHARACTERS]


def is_stray_english(sentence: str, language: str) -> bool:
    """Returns whether a sentence is clearly English, although the text around it is in `language`."""
    words = sentence.lower().split()
    if len(words) < MIN_ENGLISH_WORDS or ENGLISH_WORDS.isdisjoint(words) or is_english(language):
        return False
    if regex.search(r"(?![\p{Latin}])\p{L}", sentence):
        return False
    ranking = dict(_identifier().rank(sentence))
    if not (own := _codes_by_label((language,))):
        return max(ranking, key=ranking.__getitem__) == ENGLISH and ranking[ENGLISH] > SURE_SHARE
    is_likely = ranking[ENGLISH] * EXPECTED_PRIOR > max(ranking.values())
    return is_likely and ranking[ENGLISH] > MIN_ENGLISH_RATIO * max(ranking[label] for label in own)


def is_in_language(text: str, language: str, rivals: Collection[str]) -> bool:
    """Returns whether a text is in `language`.

    It is not if one of `rivals` is likelier, or if any other language is far likelier. A text without prose, such as a
    bare number, counts as being in every language.
    """
    if not (prose := " ".join(_prose_sentences(text))):
        return True
    own, labels = _codes_by_label((language,)), _codes_by_label(tuple(rivals))
    ranking = _identifier().rank(prose[:SAMPLE_CHARACTERS])
    best = max(probability for label, probability in ranking if label in own)
    return all(probability <= best * (1 if label in labels else THIRD_LANGUAGE_RATIO) for label, probability in ranking)


def detect_language(
    text: str,
    candidates: Collection[str] | None = None,
    expected: Sequence[str] = (),
    profiles: Mapping[str, Profile] | None = None,
) -> Detected:
    """Returns the likeliest language of a text, with a warning if it is only a guess.

    Args:
        text: a document or a message.
        candidates: the translator's language codes to choose from. By default, all known languages are candidates.
        expected: the languages to favour. A text without any prose gets the first of them.
        profiles: the bridge's trigram profiles, by language.

    Raises:
        ValueError: if the text is clearly in none of the candidate languages.
    """
    profiles = profiles or {}
    codes, prose = tuple(candidates or dict.fromkeys([*_known_languages(), *profiles])), _prose_sample(text)
    favoured = [code for tag in expected if (code := match_code(tag, codes))]
    if not prose:
        return Detected((favoured or [match_code(ENGLISH, codes) or codes[0]])[0], None)
    if found := _by_everyday_words(prose, codes, favoured) or _beyond_py3langid(prose, codes, profiles):
        return Detected(found, None)

    by_label, scores = _codes_by_label(codes), dict[str, float]()
    for label, probability in _identifier().rank(prose):
        if label in by_label:
            scores.setdefault(by_label[label], probability)
    if sum(scores.values()) < MIN_SHARE:
        raise ValueError(
            f"The text {text[:40]!r} looks like {language_name(general_label(prose))}, which the "
            "translator does not have. If it is another language, pass `src_lang`."
        )
    prior = SHORT_EXPECTED_PRIOR if len(prose.encode()) < SHORT_CHARACTERS else EXPECTED_PRIOR
    weights = {code: scores[code] * prior for code in favoured if code in scores}
    weights |= {code: score for code, score in scores.items() if code not in favoured}
    best = max(weights, key=weights.__getitem__)
    is_sure = weights[best] >= SURE_SHARE * sum(weights.values())
    if script_of(best) == "Hans" and _is_traditional(prose):
        best = match_code("zh-Hant", codes) or best
    warning = f"The language of {text[:40]!r} is uncertain. Pass `src_lang` if it is not {language_name(best)}."
    return Detected(best, None if is_sure else warning)


def _is_traditional(chinese: str) -> bool:
    """Tells the Chinese scripts apart by their legacy encodings, each of which covers only its own script."""
    traditional, simplified = (len(chinese.encode(name, "ignore")) for name in ("big5", "gb2312"))
    return traditional > simplified


def _by_everyday_words(prose: str, codes: tuple[str, ...], favoured: list[str]) -> str | None:
    """Returns the language of a short message such as `Danke!`, if at least half of its words are everyday words."""
    if len(prose) >= SHORT_CHARACTERS:
        return None
    words = _WORDS.findall(prose.casefold().replace("\u2019", "'"))
    hits = {tag: sum(word in listed.split() for word in words) for tag, listed in EVERYDAY_WORDS.items()}
    most = max(hits.values())
    best = [code for tag, count in hits.items() if count == most and (code := match_code(tag, codes))]
    if not best or not most or 2 * most < len(words):
        return None
    return next((code for code in favoured if code in best), best[0])


def _beyond_py3langid(prose: str, codes: tuple[str, ...], profiles: Mapping[str, Profile]) -> str | None:
    """Returns a candidate that py3langid lacks or often mistakes, if a profile, CLD2 or the script identifies it."""
    covered = set(_codes_by_label(codes).values())
    fitted = best_profile(prose, profiles)
    own = match_code(fitted[0], codes) if fitted and fitted[1] >= GOOD_FIT else None
    if own and own not in covered:
        return own
    # CLD2 raises on control characters, so it gets only the words.
    is_reliable, _, ((_, label, percent, _), *_) = pycld2.detect(" ".join(_WORDS.findall(prose)), isPlainText=True)
    if is_reliable and percent >= 100 * SURE_SHARE and (code := match_code(label, codes)) and code not in covered:
        return code
    if fitted and own:
        mistakes = [label for label in profiles[fitted[0]]["labels"] if _codes_by_label(codes).get(label) != own]
        if mistakes and general_label(prose) in mistakes:
            return own
    letters = "".join(_WORDS.findall(prose[:200]))
    scripts = {script_of(code): code for code in codes}
    uncovered = scripts.keys() - {script_of(code) for code in covered} - {"Hant", None}
    by_script = (scripts[each] for each in uncovered)
    return next((code for code in by_script if 2 * len(own_letters(code).findall(letters)) > len(letters)), None)
