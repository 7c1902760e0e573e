"""Scores what a bridge writes for validation rows, and shows some of it."""

from collections.abc import Sequence

from ...data.collator import chat_of, pick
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
    """Returns BLEU and chrF of the English answers and of the decoded ones, and a line to show for each row."""
    sides = {"english": References(ENGLISH, [row["english"] for row in rows])}
    if with_targets:
        sides["target"] = References(
            [pick(row["tgt_lang"], 0) for row in rows], [pick(row["target"], 0) for row in rows]
        )
    limit = max(map(len, processor.llm_vocabulary.encode(sides["english"].texts))) + SPARE_TOKENS
    # Repairs would hide what the mappings get wrong.
    options = {
        "src_lang": [row["src_lang"] for row in rows],
        "route": "mappings",
        "repair": False,
        "max_new_tokens": limit,
    }
    results = generate_and_score(
        model, processor, list(map(chat_of, rows)), list(sides.values()), {"bleu": bleu, "chrf": chrf}, **options
    )
    scores = {
        f"{side}_{name}": score.value
        for side, each in zip(sides, results, strict=True)
        for name, score in each.scores.items()
    }
    lines = zip((row["source"] for row in rows), *(each.outputs for each in results), strict=True)
    return scores, [" -> ".join(map(repr, texts)) for texts in lines]
