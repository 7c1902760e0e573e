"""Generates answers and scores them, for validation, the choice of routes, the quickstart and `eval xbridge` alike."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..metrics.score import Metric, Score
from ..models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration
from ..models.xbridge.processing_xbridge import XBridgeProcessor
from ..pipelines.answering import answer_texts


class References(NamedTuple):
    """The right answer to each text, in one language for all of them or in one for each."""

    language: str | Sequence[str]
    texts: Sequence[str]


class ScoredAnswers(NamedTuple):
    outputs: list[str]
    scores: dict[str, Score]
    truncated: int


def generate_and_score(
    model: XBridgeForConditionalGeneration,
    processor: XBridgeProcessor,
    texts: Sequence[Any],
    references: Sequence[References],
    metrics: Mapping[str, Metric],
    **options: Any,
) -> list[ScoredAnswers]:
    """Answers the texts in the language of each set of references, from one pass of the LLM, and scores each set.

    Args:
        references: if one set has a language for each text, any other set must be in English.
        options: for the pipeline.
    """
    mixed = next((each.language for each in references if not isinstance(each.language, str)), None)
    targets = {"tgt_lang": mixed} if mixed else {"tgt_langs": [each.language for each in references]}
    replies, results = answer_texts(model, processor, texts, **options | targets), []
    for column, (language, right) in enumerate(references):
        answers = [row[0 if mixed else column] for row in replies]
        outputs = [each["english_text" if mixed and language is not mixed else "generated_text"] for each in answers]
        # In a mix of languages, BLEU splits at spaces as it does for English.
        tag = language if isinstance(language, str) else "en"
        scores = {name: metric(outputs, right, tag) for name, metric in metrics.items()}
        results.append(ScoredAnswers(outputs, scores, sum(each["truncated"] for each in answers)))
    return results
