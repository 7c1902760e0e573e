"""Computes BLEU, chrF and chrF++ with sacrebleu."""

from collections.abc import Sequence

import numpy as np
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.metrics.base import Metric

from ..text.languages import has_spaces, same_language
from .score import Score


def bleu(outputs: Sequence[str], references: Sequence[str], language: str) -> Score:
    """Scores BLEU over words, or over characters in unspaced scripts. The signature names the tokenizer."""
    tokenizer = "13a" if has_spaces(language) else "zh" if same_language(language, "zh") else "char"
    return _score(BLEU(force=True, tokenize=tokenizer), outputs, references)


def chrf(outputs: Sequence[str], references: Sequence[str], language: str) -> Score:
    return _score(CHRF(), outputs, references)


def chrf_plus_plus(outputs: Sequence[str], references: Sequence[str], language: str) -> Score:
    return _score(CHRF(word_order=2), outputs, references)


def _score(metric: Metric, outputs: Sequence[str], references: Sequence[str]) -> Score:
    # sacrebleu has no public per-sentence statistics. Its own significance tests use these two private methods.
    statistics = np.array(metric._extract_corpus_statistics(outputs, [references]))
    signature = str(metric.get_signature())
    return Score(statistics, lambda sums: metric._compute_score_from_stats(sums.tolist()).score, signature)
