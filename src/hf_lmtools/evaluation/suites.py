"""Reads translation, maths and summary test sets, in the layouts that FLORES, MGSM and XL-Sum are published in."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

import regex

from ..data.corpus import languages_in, match_languages, read_corpus
from ..data.files import uncompressed
from ..data.tables import (
    BINARY_SUFFIXES,
    JSON_SUFFIXES,
    TABLE_SUFFIXES,
    column_key,
    read_cells,
    read_table,
    starts_like_a_table,
    suffix_of,
)
from ..data.tasks import read_task_rows
from ..metrics.answers import accuracy, final_number, rouge_l
from ..metrics.score import Metric
from ..metrics.translation import bleu, chrf_plus_plus
from ..text.languages import ENGLISH, as_tag, is_english, parse_tag, same_language
from ..text.numbers import respell
from ..text.spans import NUMBER

QUESTION_COLUMNS = ("question", "problem", "query", "prompt", "text")
NUMBER_COLUMNS = ("answer_number", "final_answer", "correct_answer", "answer", "number", "target", "output")
MIN_QUESTION_LETTERS = 8
NAME_FILLERS = {"mgsm", "xlsum", "test", "val", "valid", "validation", "dev", "devtest"}


@dataclass
class Suite:
    """A test set in one source language, with references in each language that it is to be answered in.

    Args:
        source: the language of the texts, such as `"de"`.
        texts: the texts to translate or answer.
        references: for each target language, one reference per text.
    """

    source: str
    texts: list[str]
    references: dict[str, list[str]] = field(default_factory=dict)

    def first(self, count: int | None) -> "Suite":
        """Takes the start of the test set, for a quicker evaluation.

        Args:
            count: how many texts to keep. `None` keeps all of them.

        Returns:
            A new suite with those texts and their references.
        """
        return Suite(self.source, self.texts[:count], {tag: texts[:count] for tag, texts in self.references.items()})


@dataclass(frozen=True)
class Benchmark:
    """Describes how one kind of test set is read, prompted and scored."""

    metrics: dict[str, Metric]
    """The metrics by name. The first is the main one."""
    read: Callable[[Path, Sequence[str]], list[Suite]]
    languages: Callable[[Path], Iterable[str]]
    task: str = "answer"
    instruction: str | None = None
    """The system prompt for a bridge that has none of its own."""


def read_translations(data: Path, languages: Sequence[str]) -> list[Suite]:
    """Reads parallel text. In `languages`, `de` means both directions with English, and `de:fr` one direction."""
    pairs = []
    for entry in languages:
        source, _, target = map(_tag, entry.partition(":"))
        pairs += [(source, target)] if target else [(source, ENGLISH), (ENGLISH, source)] * (source != ENGLISH)
    wanted = sorted({tag for pair in pairs for tag in pair} - {ENGLISH})
    corpus = read_corpus(data, wanted)
    sides = {ENGLISH: corpus.english, **corpus.sources}
    suites: dict[str, Suite] = {}
    _check_found(wanted, sides, data)
    for source, target in pairs:
        suites.setdefault(source, Suite(source, sides[source])).references[target] = sides[target]
    return list(suites.values())


def read_maths(data: Path, languages: Sequence[str]) -> list[Suite]:
    """Reads questions with numeric answers in English notation, from a table or from MGSM's two headerless columns."""
    suites = []
    for language, path in _files(data, languages).items():
        questions, numbers = [], []
        for place, cells in _problems(path):
            if len(cells) != 2:
                raise ValueError(f"{path}, {place}: expected a question, a tab and a number, with no header.")
            if len(cells[0]) < MIN_QUESTION_LETTERS and cells[0].isalpha():  # This catches a "Total" row.
                raise ValueError(f"{path}, {place}: {cells[0]!r} is not a question. Remove the row.")
            if regex.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", cells[1]):
                readings = f"{cells[1].replace('.', '')} or {cells[1]}0"
                raise ValueError(f"{path}, {place}: the point in {cells[1]} may group thousands. Write {readings}.")
            if (number := _reference_number(cells[1])) is None:
                raise ValueError(f"{path}, {place}: the answer {cells[1]!r} is not a number. Correct it.")
            questions.append(cells[0])
            numbers.append(number)
        references = {ENGLISH: numbers, language: [respell(number, ENGLISH, language) for number in numbers]}
        suites.append(Suite(language, questions, references))
    return suites


def _problems(path: Path) -> list[tuple[str, list[str]]]:
    """Returns each problem's position in the file, for error messages, and its question and answer cells."""

    def is_question(column: str) -> bool:
        return column_key(column) in QUESTION_COLUMNS

    if suffix_of(path) not in (*JSON_SUFFIXES, *BINARY_SUFFIXES) and not starts_like_a_table(path, is_question):
        return read_cells(path)
    table = read_table(path, is_question, header="question,answer")
    columns = {column_key(column): column for column in table.columns}
    found = [
        next((columns[name] for name in names if name in columns), None) for names in (QUESTION_COLUMNS, NUMBER_COLUMNS)
    ]
    if None in found:
        raise ValueError(f"{path} has the columns {table.columns}. Name two of them 'question' and 'answer'.")
    pairs = zip(*(table.texts(str(column)) for column in found), strict=True)
    return list(zip(table.places, map(list, pairs), strict=True))


def _reference_number(cell: str) -> str | None:
    """Returns the number if the cell holds nothing else, so that a spreadsheet's `#DIV/0!` is not read as 0."""
    cell = regex.sub(r"\p{Sc}", "", cell.rpartition("####")[2]).strip()  # GSM8K puts its number after that mark.
    if regex.fullmatch(r"-?\d([.,]\d+)?[eE][-+]?\d{1,2}", cell):
        return format(Decimal(cell.replace(",", ".")).normalize(), "f")
    number = final_number(cell, ENGLISH) if regex.fullmatch(NUMBER, cell) else None
    return number if number and number.count(".") < 2 else None


def read_summaries(data: Path, languages: Sequence[str]) -> list[Suite]:
    """Reads tables with `text` and `summary` columns, as in XL-Sum, or in any other layout that task data may have."""
    suites = []
    for language, path in _files(data, languages).items():
        rows = read_task_rows(path)
        if not all("request" in row and "english" in row for row in rows):
            raise ValueError(f"{path} has no references. Give it the columns 'text' and 'summary'.")
        suites.append(Suite(language, [row["request"] for row in rows], {language: [row["english"] for row in rows]}))
    return suites


def _files_by_name(data: Path) -> dict[str, Path]:
    """Returns the files by language, which is read from names such as `mgsm_de.tsv` or `chinese_simplified.jsonl`."""
    files: dict[str, Path] = {}
    for path in sorted(data.iterdir()) if data.is_dir() else [data]:
        words = [word for word in re.split(r"[_. ]", uncompressed(path).stem) if word.lower() not in NAME_FILLERS]
        tags = (as_tag(name) for name in ("_".join(words), " ".join(words), " ".join(reversed(words))))
        tag = next(filter(parse_tag, tags), None)
        if tag and suffix_of(path) in (*TABLE_SUFFIXES, ".txt") and files.setdefault(tag, path) != path:
            raise ValueError(f"{files[tag]} and {path} are both in {tag!r}. Pass one of them, or move the other.")
    return files


def _files(data: Path, languages: Sequence[str]) -> dict[str, Path]:
    files, tags = _files_by_name(data), list(map(_tag, languages))
    if not data.is_dir() and len(tags) == 1 and all(same_language(name, tags[0]) for name in files):
        return {tags[0]: data}
    found = match_languages(list(files), tags, data, "file")
    _check_found(tags, found, data)
    return {tag: files[found[tag]] for tag in tags}


def _tag(language: str) -> str:
    return ENGLISH if is_english(as_tag(language)) else as_tag(language)


def _check_found(languages: Sequence[str], found: dict, data: Path) -> None:
    if missing := [tag for tag in languages if tag not in found]:
        raise ValueError(f"{data} has nothing in {', '.join(missing)}. Add that, or leave it out of the languages.")


BENCHMARKS = {
    "translation": Benchmark({"BLEU": bleu, "chrF++": chrf_plus_plus}, read_translations, languages_in, "translate"),
    "maths": Benchmark(
        {"accuracy": accuracy},
        read_maths,
        _files_by_name,
        instruction="Solve the problem step by step, and end with the answer as a number.",
    ),
    "summary": Benchmark(
        {"ROUGE-L": rouge_l}, read_summaries, _files_by_name, instruction="Summarise the text in one or two sentences."
    ),
}
