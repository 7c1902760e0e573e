"""Scores generated answers, in any script."""

import unicodedata
from collections.abc import Sequence
from types import SimpleNamespace

import regex

from ..text.detection import is_in_language
from ..text.languages import UNSPACED_LETTERS
from ..text.numbers import read_number
from ..text.spans import NUMBER
from .score import Proportion, Score

_NUMBER = regex.compile(NUMBER)
_TOKEN = regex.compile(
    rf"(?V1)(?=[{UNSPACED_LETTERS}])(?=[\p{{L}}\p{{N}}])\X|[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED_LETTERS}]]+"
)


def final_number(text: str, language: str) -> str | None:
    """Returns the last number in a text in a canonical form, read as `language` writes numbers, or `None`."""
    if not (numbers := _NUMBER.findall(text)):
        return None
    value = read_number(numbers[-1], language)
    return value.rstrip("0").rstrip(".") if value.count(".") == 1 else value


def accuracy(outputs: Sequence[str], references: Sequence[str], language: str) -> Score:
    """Scores the percentage of outputs whose last number equals that of their reference."""
    found, expected = ([final_number(text, language) for text in texts] for texts in (outputs, references))
    is_right = [number is not None and number == wanted for number, wanted in zip(found, expected, strict=True)]
    return Proportion.mean_of(is_right, "answer:last-number")


def rouge_l(outputs: Sequence[str], references: Sequence[str], language: str) -> Score:
    """Scores the mean ROUGE-L F1 (Lin, 2004) without stemming, over words or, in unspaced scripts, characters."""
    from rouge_score.rouge_scorer import RougeScorer  # It takes a second to import.

    # ROUGE's default tokenizer drops all letters but a to z, so it would score most languages 0.
    tokenizer = SimpleNamespace(tokenize=lambda text: _TOKEN.findall(unicodedata.normalize("NFKC", text).casefold()))
    scorer = RougeScorer(["rougeL"], tokenizer=tokenizer)
    scores = [scorer.score(*pair)["rougeL"].fmeasure for pair in zip(references, outputs, strict=True)]
    return Score.mean_of(scores, "f1|case:folded|tok:words-or-characters|stem:no")


def wrong_language(outputs: Sequence[str], language: str, rivals: Sequence[str]) -> Score:
    """Scores the percentage of outputs not in `language`. `rivals` are the languages they are likely to slip into."""
    is_wrong = [not is_in_language(output, language, rivals) for output in outputs]
    return Proportion.mean_of(is_wrong, "detector:py3langid")
