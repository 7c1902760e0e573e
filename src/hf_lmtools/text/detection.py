"""Tells which language a text is in.

py3langid decides, except where CLD2 recognises a language that it lacks, or where a text fits the profile of a language
that it lacks or often mistakes. Short messages say too little for any of them, and go by everyday words and by what is
expected.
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
# What a bridge was trained for counts as this much likelier than the rest. A short text says less, and leans more.
EXPECTED_ODDS, SHORT_EXPECTED_ODDS = 4.0, 20.0
# Where all candidates together have less than this share of the probability, the text is in none of them.
MIN_SHARE = 1e-3
SURE_SHARE, GOOD_FIT = 0.5, 0.87
# Short texts are often taken for a neighbouring language, so a third one must be this much likelier.
THIRD_LANGUAGE_ODDS = 50.0
MIN_ENGLISH_WORDS, SURELY_ENGLISH = 3, 200.0
ENGLISH_WORDS = frozenset(
    "the and of to is are was were be been have has had not you your we they it this that these with for from what "
    "how why when where who which can could would should will please my our there does did he she his her".split()
)
STANDS_IN_FOR = {"sdh": "ckb"}  # py3langid takes Central Kurdish, which translators have, for Southern Kurdish.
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
    doubt: str | None
    """A warning, if the text does not show its language."""


@cache
def _identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


@lru_cache(maxsize=64)
def _codes_by_label(candidates: tuple[str, ...]) -> dict[str, str]:
    found = ((label, match_code(STANDS_IN_FOR.get(label, label), candidates)) for label in _identifier().labels)
    return {label: code for label, code in found if code}


@cache
def _known_languages() -> list[str]:
    cld2 = (label for name, label in pycld2.LANGUAGES if name in pycld2.DETECTED_LANGUAGES)
    return [label for label in (*_identifier().labels, *cld2) if label != "zxx" and parse_tag(label)]


def general_label(text: str) -> str:
    """Returns the language that py3langid takes a text for."""
    return _identifier().classify(text)[0]


def is_detectable(language: str) -> bool:
    return bool(_codes_by_label((language,)))


def _sentences_of(text: str) -> Iterator[str]:
    """The first sentences of a text without their code and URLs, which look like English."""
    layout = Layout.of(text[: 10 * SAMPLE_CHARACTERS], "und")
    return (" ".join(part for part, span in layout.pieces(*each) if not span) for each in layout.segments)


def _prose_of(text: str) -> str:
    """A sample of a text's prose, without English if it has other sentences."""
    sentences = list(islice(_sentences_of(text), SAMPLE_SENTENCES))
    others = " ".join(each for each in sentences if not is_stray_english(each, "und")) if len(sentences) > 1 else ""
    if len(others.split()) >= MIN_ENGLISH_WORDS:  # A name or a heading between English sentences is no foreign text.
        label, probability = _identifier().classify(others)
        if label != ENGLISH and probability >= SURE_SHARE:
            sentences = [others]
    return " ".join(" ".join(sentences).split())[:SAMPLE_CHARACTERS]


def is_stray_english(sentence: str, language: str) -> bool:
    """Whether a sentence in a text of another language is clearly English."""
    words = sentence.lower().split()
    if len(words) < MIN_ENGLISH_WORDS or ENGLISH_WORDS.isdisjoint(words) or is_english(language):
        return False
    if regex.search(r"(?![\p{Latin}])\p{L}", sentence):
        return False
    ranking = dict(_identifier().rank(sentence))
    if not (own := _codes_by_label((language,))):
        return max(ranking, key=ranking.__getitem__) == ENGLISH and ranking[ENGLISH] > SURE_SHARE
    is_likely = ranking[ENGLISH] * EXPECTED_ODDS > max(ranking.values())
    return is_likely and ranking[ENGLISH] > SURELY_ENGLISH * max(ranking[label] for label in own)


def is_in_language(text: str, language: str, rivals: Collection[str]) -> bool:
    """False if one of `rivals` is likelier, or any other language far likelier. A bare number is in every language."""
    if not (prose := " ".join(_sentences_of(text))):
        return True
    own, labels = _codes_by_label((language,)), _codes_by_label(tuple(rivals))
    ranking = _identifier().rank(prose[:SAMPLE_CHARACTERS])
    odds = max(probability for label, probability in ranking if label in own)
    return all(probability <= odds * (1 if label in labels else THIRD_LANGUAGE_ODDS) for label, probability in ranking)


def detect_language(
    text: str,
    candidates: Collection[str] | None = None,
    expected: Sequence[str] = (),
    profiles: Mapping[str, Profile] | None = None,
) -> Detected:
    """Returns the likeliest of `candidates`, or of all known languages.

    Args:
        text: a document or a message.
        candidates: a translator's codes.
        expected: the languages that the text is apt to be in. One with no evidence gets the first.
        profiles: a bridge's own, by language.
    """
    profiles = profiles or {}
    codes, prose = tuple(candidates or dict.fromkeys([*_known_languages(), *profiles])), _prose_of(text)
    favoured = [code for tag in expected if (code := match_code(tag, codes))]
    if not prose:
        return Detected((favoured or [match_code(ENGLISH, codes) or codes[0]])[0], None)
    if found := _by_everyday_words(prose, codes, favoured) or _beyond_py3langid(prose, codes, profiles):
        return Detected(found, None)

    by_label, odds = _codes_by_label(codes), dict[str, float]()
    for label, probability in _identifier().rank(prose):
        if label in by_label:
            odds.setdefault(by_label[label], probability)
    if sum(odds.values()) < MIN_SHARE:
        raise ValueError(
            f"The text {text[:40]!r} looks like {language_name(general_label(prose))}, which the "
            "translator does not have. If it is another language, pass `src_lang`."
        )
    lean = SHORT_EXPECTED_ODDS if len(prose.encode()) < SHORT_CHARACTERS else EXPECTED_ODDS
    weights = {code: odds[code] * (lean if code in favoured else 1) for code in (*favoured, *odds) if code in odds}
    best = max(weights, key=weights.__getitem__)
    is_sure = weights[best] >= SURE_SHARE * sum(weights.values())
    if script_of(best) == "Hans" and _is_traditional(prose):
        best = match_code("zh-Hant", codes) or best
    if is_sure:
        return Detected(best, None)
    taken = f"It was taken for {language_name(best)}; pass `src_lang` if that is wrong."
    return Detected(best, f"The language of {text[:40]!r} could not be told. {taken}")


def _is_traditional(chinese: str) -> bool:
    """Each script's classic encoding has only that script's characters."""
    traditional, simplified = (len(chinese.encode(name, "ignore")) for name in ("big5", "gb2312"))
    return traditional > simplified


def _by_everyday_words(prose: str, codes: tuple[str, ...], favoured: list[str]) -> str | None:
    """The language of a message such as `Danke!`, if greetings and the like are at least half of it."""
    words = _WORDS.findall(prose.casefold().replace("\u2019", "'"))
    if len(prose) >= SHORT_CHARACTERS:
        return None
    hits = {tag: sum(word in listed.split() for word in words) for tag, listed in EVERYDAY_WORDS.items()}
    most = max(hits.values())
    best = [code for tag, count in hits.items() if count == most and (code := match_code(tag, codes))]
    if not best or not most or 2 * most < len(words):
        return None
    return next((code for code in favoured if code in best), best[0])


def _beyond_py3langid(prose: str, codes: tuple[str, ...], profiles: Mapping[str, Profile]) -> str | None:
    """A candidate that py3langid lacks or often mistakes, if a profile, CLD2 or the script shows it."""
    reached = set(_codes_by_label(codes).values())
    fitted = best_profile(prose, profiles)
    own = match_code(fitted[0], codes) if fitted and fitted[1] >= GOOD_FIT else None
    if own and own not in reached:
        return own
    # CLD2 refuses control characters.
    is_reliable, _, ((_, label, percent, _), *_) = pycld2.detect(" ".join(_WORDS.findall(prose)), isPlainText=True)
    if is_reliable and percent >= 100 * SURE_SHARE and (code := match_code(label, codes)) and code not in reached:
        return code
    if fitted and own:
        mistakes = [label for label in profiles[fitted[0]]["labels"] if _codes_by_label(codes).get(label) != own]
        if mistakes and general_label(prose) in mistakes:
            return own
    letters = "".join(_WORDS.findall(prose[:200]))
    scripts = {script_of(code): code for code in codes}
    unreached = scripts.keys() - {script_of(code) for code in reached} - {"Hant", None}
    return next(
        (scripts[each] for each in unreached if 2 * len(own_letters(scripts[each]).findall(letters)) > len(letters)),
        None,
    )
