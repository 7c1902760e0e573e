"""Scores of answers that work in every script."""

import unicodedata
from collections.abc import Sequence
from types import SimpleNamespace

import regex

from ..text.detection import is_in_language
from ..text.languages import UNSPACED_LETTERS
from ..text.numbers import read_number
from ..text.spans import NUMBER
from .score import Score, Share

_NUMBER = regex.compile(NUMBER)
_TOKEN = regex.compile(
    rf"(?V1)(?=[{UNSPACED_LETTERS}])(?=[\p{{L}}\p{{N}}])\X|[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED_LETTERS}]]+"
)


def final_number(text: str, language: str) -> str | None:
    if not (numbers := _NUMBER.findall(text)):
        return None
    value = read_number(numbers[-1], language)
    return value.rstrip("0").rstrip(".") if value.count(".") == 1 else value


def accuracy(outputs: Sequence[str], references: Sequence[str], language: str) -> Score:
    """Whether an answer's last number is its reference's."""
    pairs = (
        (final_number(output, language), final_number(wanted, language))
        for output, wanted in zip(outputs, references, strict=True)
    )
    return Share.mean_of([found is not None and found == wanted for found, wanted in pairs], "answer:last-number")


def rouge_l(outputs: Sequence[str], references: Sequence[str], language: str) -> Score:
    """The mean F1 (Lin, 2004) over words, or over characters in scripts without spaces, with no stemming."""
    from rouge_score.rouge_scorer import RougeScorer  # takes a second to import

    # Its own tokenizer keeps only a to z, and so scores most languages 0.
    tokenizer = SimpleNamespace(tokenize=lambda text: _TOKEN.findall(unicodedata.normalize("NFKC", text).casefold()))
    scorer = RougeScorer(["rougeL"], tokenizer=tokenizer)
    scores = [
        scorer.score(wanted, output)["rougeL"].fmeasure for output, wanted in zip(outputs, references, strict=True)
    ]
    return Score.mean_of(scores, "f1|case:folded|tok:words-or-characters|stem:no")


def wrong_language(outputs: Sequence[str], language: str, rivals: Sequence[str]) -> Score:
    """`rivals` are the languages that an answer is apt to slip into."""
    return Share.mean_of([not is_in_language(output, language, rivals) for output in outputs], "detector:py3langid")
