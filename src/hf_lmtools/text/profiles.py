"""A small language classifier that a bridge fits on its own training text, and carries in its processor."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict

import regex

PROFILE_SIZE, MILLION, UNSEEN_COUNT = 2000, 10**6, 5
MAX_TEXTS, CLASSIFIED_TEXTS, MIN_LABEL_SHARE = 5000, 200, 0.03


class Profile(TypedDict):
    """What a language's training text looked like."""

    trigrams: dict[str, int]
    """Its most common character trigrams, with how often each occurs per million."""
    labels: list[str]
    """What a general language identifier often took it for, rightly or wrongly."""


def _trigrams(text: str) -> list[str]:
    words = regex.findall(r"[\p{L}\p{M}]+", text.casefold())
    return [f" {word} "[place : place + 3] for word in words for place in range(len(word))]


def fit_profile(texts: Sequence[str], identify: Callable[[str], str]) -> Profile:
    """Returns the profile of the language that `texts` are in. `identify` is the general language identifier."""
    counts = Counter(trigram for text in texts[:MAX_TEXTS] for trigram in _trigrams(text))
    labels, total = Counter(map(identify, texts[:CLASSIFIED_TEXTS])), counts.total()
    return {
        "trigrams": {
            key: max(count * MILLION // total, UNSEEN_COUNT) for key, count in counts.most_common(PROFILE_SIZE)
        },
        "labels": [label for label, count in labels.items() if count >= MIN_LABEL_SHARE * labels.total()],
    }


def best_profile(text: str, profiles: Mapping[str, Profile]) -> tuple[str, float] | None:
    """The language under whose profile a text is likeliest, and how well it fits that.

    The fit is the share of the text's trigrams that the profile has, over that share for its own training text.
    """
    if not profiles or not (trigrams := _trigrams(text)):
        return None
    tables = {tag: profile["trigrams"] for tag, profile in profiles.items()}
    best = max(tables, key=lambda tag: sum(math.log(tables[tag].get(each, UNSEEN_COUNT)) for each in trigrams))
    known = sum(each in tables[best] for each in trigrams) / len(trigrams)
    return best, known * MILLION / max(sum(tables[best].values()), 1)
