"""Scores the answers that a bridge generates for validation rows."""

from collections.abc import Sequence

from ...data.collator import as_chat, pick_target
from ...data.corpus import Row
from ...evaluation.scoring import References, generate_and_score
from ...metrics.translation import bleu, chrf
from ...models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration
from ...models.xbridge.processing_xbridge import XBridgeProcessor
from ...text.languages import ENGLISH

SPARE_TOKENS = 8  # Early in training, answers may never end.


def score_outputs(
    model: XBridgeForConditionalGeneration, processor: XBridgeProcessor, rows: Sequence[Row], with_targets: bool
) -> tuple[dict[str, float], list[str]]:
    """Returns BLEU and chrF for the English answers and for their translations, and a printable line per row."""
    sides = {"english": References(ENGLISH, [row["english"] for row in rows])}
    if with_targets:
        languages, texts = ([pick_target(row[column], 0) for row in rows] for column in ("tgt_lang", "target"))
        sides["target"] = References(languages, texts)
    limit = max(map(len, processor.llm_vocabulary.encode(sides["english"].texts))) + SPARE_TOKENS
    options = {"src_lang": [row["src_lang"] for row in rows], "route": "mappings", "max_new_tokens": limit}
    options["repair"] = False  # Repairs would hide what the mappings get wrong.
    chats, metrics = list(map(as_chat, rows)), {"bleu": bleu, "chrf": chrf}
    results = generate_and_score(model, processor, chats, list(sides.values()), metrics, **options)
    scores = {
        f"{side}_{name}": score.value
        for side, each in zip(sides, results, strict=True)
        for name, score in each.scores.items()
    }
    lines = zip((row["source"] for row in rows), *(each.outputs for each in results), strict=True)
    return scores, [" -> ".join(map(repr, line)) for line in lines]
