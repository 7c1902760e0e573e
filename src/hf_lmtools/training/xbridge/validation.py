"""Scores what a bridge writes for validation rows, and shows some of it."""

from collections.abc import Sequence

from ...data.collator import chat_of, pick
from ...data.corpus import Row
from ...metrics.translation import translation_scores
from ...models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration
from ...models.xbridge.processing_xbridge import XBridgeProcessor
from ...pipelines.answering import answer_texts
from ...text.languages import ENGLISH

SPARE_TOKENS = 8


def score_outputs(
    model: XBridgeForConditionalGeneration, processor: XBridgeProcessor, rows: Sequence[Row], with_targets: bool
) -> tuple[dict[str, float], list[str]]:
    """Returns BLEU and chrF of the English answers and of the decoded ones, and a line to show for each row."""
    references = {"english": [row["english"] for row in rows]}
    languages = [pick(row["tgt_lang"], 0) if with_targets else ENGLISH for row in rows]
    # Early in training, answers may never end.
    limit = max(map(len, processor.llm_vocabulary.encode(references["english"]))) + SPARE_TOKENS
    sources, source_languages = [row["source"] for row in rows], [row["src_lang"] for row in rows]
    options = {"src_lang": source_languages, "tgt_lang": languages, "max_new_tokens": limit}
    # Repairs would hide what the mappings get wrong.
    replies = answer_texts(model, processor, list(map(chat_of, rows)), route="mappings", repair=False, **options)
    answers = [answer for (answer,) in replies]
    outputs = {"english": [answer["english_text"] for answer in answers]}
    if with_targets:
        references["target"] = [pick(row["target"], 0) for row in rows]
        outputs["target"] = [answer["generated_text"] for answer in answers]
    scores = {
        f"{side}_{name}": score
        for side in outputs
        for name, score in translation_scores(outputs[side], references[side]).items()
    }
    return scores, [" -> ".join(map(repr, texts)) for texts in zip(sources, *outputs.values(), strict=True)]
