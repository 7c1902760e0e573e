"""BLEU and chrF of a corpus, as sacrebleu computes them by default."""

from collections.abc import Sequence

from sacrebleu.metrics import BLEU, CHRF


def translation_scores(hypotheses: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """BLEU splits words at spaces, so only chrF means something for Chinese, Japanese or Thai."""
    metrics = {"bleu": BLEU(force=True), "chrf": CHRF()}
    return {name: metric.corpus_score(hypotheses, [references]).score for name, metric in metrics.items()}
