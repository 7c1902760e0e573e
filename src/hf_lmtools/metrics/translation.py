"""BLEU and chrF, as sacrebleu computes them."""

from collections.abc import Sequence

import numpy as np
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.metrics.base import Metric

from ..text.languages import has_spaces, same_language
from .score import Score


def bleu(outputs: Sequence[str], references: Sequence[str], language: str) -> Score:
    """Counts characters in scripts without spaces. The signature says which."""
    tokenizer = "13a" if has_spaces(language) else "zh" if same_language(language, "zh") else "char"
    return _score(BLEU(force=True, tokenize=tokenizer), outputs, references)


def chrf(outputs: Sequence[str], references: Sequence[str], language: str) -> Score:
    return _score(CHRF(), outputs, references)


def chrf_plus_plus(outputs: Sequence[str], references: Sequence[str], language: str) -> Score:
    return _score(CHRF(word_order=2), outputs, references)


def _score(metric: Metric, outputs: Sequence[str], references: Sequence[str]) -> Score:
    # The two methods that sacrebleu's own significance tests are built on.
    statistics = np.array(metric._extract_corpus_statistics(outputs, [references]))
    return Score(
        statistics, lambda sums: metric._compute_score_from_stats(sums.tolist()).score, str(metric.get_signature())
    )
