"""Generates answers and scores them. Validation, route selection, the quickstart and `eval xbridge` all use this."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..metrics.score import Metric, Score
from ..models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration
from ..models.xbridge.processing_xbridge import XBridgeProcessor
from ..pipelines.answering import answer_texts


class References(NamedTuple):
    """The reference answer for each text. `language` is one tag for all of them, or one tag per text."""

    language: str | Sequence[str]
    texts: Sequence[str]


class ScoredAnswers(NamedTuple):
    """The generated texts, their scores by metric name, and how many of them hit a token limit."""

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
    """Answers the texts in the language of each set of references, and scores each set. The LLM runs only once.

    If one set has a language per text, any other set must be in English. `options` are passed to the pipeline.
    """
    mixed = next((each.language for each in references if not isinstance(each.language, str)), None)
    targets = {"tgt_lang": mixed} if mixed else {"tgt_langs": [each.language for each in references]}
    replies, results = answer_texts(model, processor, texts, **options | targets), []
    for column, (language, expected) in enumerate(references):
        answers = [row[0 if mixed else column] for row in replies]
        outputs = [each["english_text" if mixed and language is not mixed else "generated_text"] for each in answers]
        tag = language if isinstance(language, str) else "en"  # For mixed languages, BLEU tokenises as for English.
        scores = {name: metric(outputs, expected, tag) for name, metric in metrics.items()}
        results.append(ScoredAnswers(outputs, scores, sum(each["truncated"] for each in answers)))
    return results
