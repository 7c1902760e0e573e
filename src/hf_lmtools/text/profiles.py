"""A small language classifier that a bridge fits on its own training text, and carries in its processor."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

import regex

Profile = dict[str, int]
"""A language's commonest character trigrams, with how often each occurs in a million."""
PROFILE_SIZE, MILLION, UNSEEN_COUNT = 2000, 10**6, 5
MAX_TEXTS = 5000


def _trigrams(text: str) -> list[str]:
    words = regex.findall(r"[\p{L}\p{M}]+", text.casefold())
    return [f" {word} "[place : place + 3] for word in words for place in range(len(word))]


def fit_profile(texts: Iterable[str]) -> Profile:
    """Returns the profile of the language that `texts` are in."""
    counts = Counter(trigram for text, _ in zip(texts, range(MAX_TEXTS), strict=False) for trigram in _trigrams(text))
    total = counts.total()
    return {trigram: max(count * MILLION // total, UNSEEN_COUNT) for trigram, count in counts.most_common(PROFILE_SIZE)}


def best_profile(text: str, profiles: Mapping[str, Profile]) -> tuple[str, float] | None:
    """The language under whose profile a text is likeliest, and how well it fits that.

    The fit is the share of the text's trigrams that the profile has, over that share for its own training text.
    """
    if not profiles or not (trigrams := _trigrams(text)):
        return None
    best = max(profiles, key=lambda tag: sum(math.log(profiles[tag].get(each, UNSEEN_COUNT)) for each in trigrams))
    known = sum(each in profiles[best] for each in trigrams) / len(trigrams)
    return best, known * MILLION / max(sum(profiles[best].values()), 1)
