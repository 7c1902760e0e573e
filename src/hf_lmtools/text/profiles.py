"""Fits and scores character-trigram profiles, with which a bridge detects the languages that it was trained on."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict

import regex

PROFILE_SIZE, MILLION, UNSEEN_COUNT = 2000, 10**6, 5
MAX_TEXTS, CLASSIFIED_TEXTS, MIN_LABEL_SHARE = 5000, 200, 0.03


class Profile(TypedDict):
    """Describes one language's training text. The processor saves it."""

    trigrams: dict[str, int]
    """The most common character trigrams, each with its count per million."""
    labels: list[str]
    """The labels that the general language identifier often gave that text, right or wrong."""


def _trigrams(text: str) -> list[str]:
    words = regex.findall(r"[\p{L}\p{M}]+", text.casefold())
    return [f" {word} "[place : place + 3] for word in words for place in range(len(word))]


def fit_profile(texts: Sequence[str], identify: Callable[[str], str]) -> Profile:
    """Returns the profile of the language that `texts` are in. `identify` is the general language identifier."""
    counts = Counter(trigram for text in texts[:MAX_TEXTS] for trigram in _trigrams(text))
    labels, total = Counter(map(identify, texts[:CLASSIFIED_TEXTS])), counts.total()
    common = counts.most_common(PROFILE_SIZE)
    return {
        "trigrams": {key: max(count * MILLION // total, UNSEEN_COUNT) for key, count in common},
        "labels": [label for label, count in labels.items() if count >= MIN_LABEL_SHARE * labels.total()],
    }


def best_profile(text: str, profiles: Mapping[str, Profile]) -> tuple[str, float] | None:
    """Returns the language under whose profile a text is likeliest, and how well the text fits that profile.

    The fit is the share of the text's trigrams that the profile covers, divided by that share for its training text.
    """
    if not profiles or not (trigrams := _trigrams(text)):
        return None
    tables = {tag: profile["trigrams"] for tag, profile in profiles.items()}
    best = max(tables, key=lambda tag: sum(math.log(tables[tag].get(each, UNSEEN_COUNT)) for each in trigrams))
    known = sum(each in tables[best] for each in trigrams) / len(trigrams)
    return best, known * MILLION / max(sum(tables[best].values()), 1)
