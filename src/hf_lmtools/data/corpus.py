"""Parallel text, and the training rows that are made of it."""

import glob
import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..text.languages import ENGLISH, as_tag, is_english, match_code, parse_tag, script_of
from .files import read_lines, uncompressed
from .tables import is_table, read_table

Row = dict[str, Any]
ENGLISH_COLUMNS = ("english", "text")
COLUMN_FILLER = re.compile(r"(?i)(?<![a-z])(text|sentence|translation|source|target|src|tgt)s?(?![a-z])")
SIDE_MARK = r"(?:[-_.](?:src|ref|source|reference))?"  # as in NTREX's and WMT's file names
TASK_COLUMNS = ("source", "src_lang", "english")


@dataclass
class Corpus:
    """English sentences and their translations, by language."""

    english: list[str]
    sources: dict[str, list[str]] = field(default_factory=dict)
    """What the encoder reads."""
    targets: dict[str, list[str]] = field(default_factory=dict)
    """What the decoder learns to write: the same texts, unless the sources are machine-made and these are not."""

    def __len__(self) -> int:
        return len(self.english)

    def select(self, indices: Iterable[int]) -> "Corpus":
        indices = list(indices)

        def pick(sides: dict[str, list[str]]) -> dict[str, list[str]]:
            return {language: [texts[index] for index in indices] for language, texts in sides.items()}

        return Corpus([self.english[index] for index in indices], pick(self.sources), pick(self.targets))

    def only(self, languages: Sequence[str]) -> "Corpus":
        sides = (
            {tag: texts for tag, texts in each.items() if tag in languages} for each in (self.sources, self.targets)
        )
        return Corpus(self.english, *sides)

    def sample(self, count: int, seed: int) -> "Corpus":
        return self if count >= len(self) else self.select(random.Random(seed).sample(range(len(self)), count))

    def hold_out(self, count: int, seed: int) -> tuple["Corpus", "Corpus"]:
        """Splits off `count` sentences. Their repeats leave the training part too."""
        held = self.sample(count, seed)
        seen = set(held.english)
        return self.select(index for index, text in enumerate(self.english) if text not in seen), held


class TranslationRows(Sequence[Row]):
    """One row for each sentence and source language. A row lists every target language; epochs take them in turn."""

    def __init__(self, corpus: Corpus) -> None:
        if not corpus.sources:
            raise ValueError("The corpus is in English only. Add other languages with `complete_corpus`.")
        self.corpus = corpus

    def __len__(self) -> int:
        return len(self.corpus) * len(self.corpus.sources)

    def __getitem__(self, index: int) -> Row:  # type: ignore[override]
        corpus = self.corpus
        sentence, side = divmod(range(len(self))[index], len(corpus.sources))
        language = list(corpus.sources)[side]
        row: Row = {"source": corpus.sources[language][sentence], "src_lang": language}
        row["english"] = corpus.english[sentence]
        if targets := [target for target in corpus.targets if target != language]:
            shift = sentence % len(targets)
            targets = targets[shift:] + targets[:shift]
        targets += [language] if language in corpus.targets else []
        if targets:
            row |= {"tgt_lang": targets, "target": [corpus.targets[target][sentence] for target in targets]}
        return row


def read_corpus(data: Any, languages: Sequence[str]) -> Corpus:
    """Reads the English side of `data`, and those of `languages` that it has.

    Args:
        data: the common start of aligned files (`train` for `train.en`, `train.de`), a folder as FLORES has, a text
            file in English, or a table with a column a language, in any form that `read_table` takes.
        languages: ISO tags or a translator's codes. File endings and column names may be either too.
    """
    if not is_table(data, _names_english):
        sides = _read_aligned(Path(data), languages)
    else:
        table = read_table(data, _names_english)
        columns = _with_english(table.columns, languages, table.name, "column")
        sides = {language: table.texts(column) for language, column in columns.items()}
    english = sides.pop(ENGLISH)
    return Corpus(english, sides, dict(sides))


def languages_in(data: Path) -> list[str]:
    """The languages of parallel text besides English."""
    if is_table(data, _names_english):  # where `id` is seldom Indonesian
        names = [column for column in read_table(data, _names_english).columns if column.lower() != "id"]
    else:
        names = list(_aligned_files(data))
    return [tag for tag in map(_tag_in, names) if parse_tag(tag) and not is_english(tag)]


def _names_english(name: str) -> bool:
    return name.lower() in ENGLISH_COLUMNS or is_english(_tag_in(name))


def _tag_in(name: str) -> str:
    """The language that a column such as `de`, `German`, `text_de` or `Translation (German)` is named after."""
    return as_tag(COLUMN_FILLER.sub("", name).strip(" _-.()") or name)


def match_sides(names: Sequence[str], languages: Sequence[str], where: object, kind: str) -> dict[str, str]:
    """Which of the files' or columns' `names` means each language."""
    sides = {}
    for language in languages:
        found = [name for name in names if name == language]
        # By name too, or a column `German` would be passed over, and machine translations used in its place.
        found = found or [name for name in names if match_code(as_tag(name), (language,))]
        found = found or [name for name in names if match_code(_tag_in(name), (language,))]
        if language == ENGLISH:
            found = found or [name for name in names if _names_english(name)]
        if len(found) > 1:  # FLORES has Chinese and Arabic in two scripts
            found = [name for name in found if script_of(as_tag(name)) == script_of(language)] or found
        if len(found) > 1:
            raise ValueError(f"{where}: the {kind}s {found} all mean {language!r}. Rename or remove all but one.")
        if found:
            sides[language] = found[0]
    return sides


def _with_english(names: Sequence[str], languages: Sequence[str], where: object, kind: str) -> dict[str, str]:
    if ENGLISH not in (sides := match_sides(names, [ENGLISH, *languages], where, kind)):
        raise ValueError(f"{where} has no English {kind} among {list(names)}. Name that one 'en'.")
    return sides


def _bare_name(path: Path) -> str:
    return re.sub(r"(?i)\.txt$", "", uncompressed(path).name)


def _files_starting(prefix: Path) -> dict[str, Path]:
    """By what follows the prefix in their names. Of `train.de` and `train.de.gz`, the plainer one counts."""
    start = re.sub(f"{SIDE_MARK}$", "", prefix.name, count=1)
    paths = sorted(prefix.parent.glob(f"{glob.escape(start)}*"), key=lambda path: (len(path.name), path.name))
    files: dict[str, Path] = {}
    for pattern in (rf"{re.escape(prefix.name)}\.(.+)", rf"{re.escape(start)}{SIDE_MARK}[-_.](.+)"):
        for path in filter(Path.is_file, paths):
            if match := re.fullmatch(pattern, _bare_name(path)):
                files.setdefault(match[1], path)
    return dict(sorted(files.items()))


def _aligned_files(prefix: Path) -> dict[str, Path]:
    """`train.de` or `train-ref.deu.txt` for the prefix `train`, or one text's files in a folder as FLORES has."""
    files = {
        name: path for name, path in _files_starting(prefix).items() if parse_tag(as_tag(name)) or not prefix.is_dir()
    }
    for pattern in ("*.devtest", "devtest/*.devtest", "*.dev"):
        files = files or {path.stem: path for path in sorted(prefix.glob(pattern))}
    for path in () if files else sorted(filter(Path.is_file, prefix.glob("*"))):
        if parse_tag(as_tag(name := _bare_name(path).rpartition(".")[2])) and files.setdefault(name, path) != path:
            raise ValueError(
                f"{files[name]} and {path} are both in {name!r}. Pass the common start of one set of files."
            )
    if not files:
        raise FileNotFoundError(f"Found neither a file {prefix} nor files such as {prefix}.en. Check the path.")
    return files


def _read_aligned(prefix: Path, languages: Sequence[str]) -> dict[str, list[str]]:
    if prefix.is_file():
        start, _, ending = _bare_name(prefix).rpartition(".")
        if start and parse_tag(ending) and not is_english(ending):
            # Before .txt, a word such as `new` or `all` is seldom meant as a language.
            has_english = any(map(is_english, _files_starting(prefix.with_name(start))))
            if has_english or _bare_name(prefix) == uncompressed(prefix).name:
                raise ValueError(f"{prefix} is not the English side. Pass {prefix.with_name(start)} to read all sides.")
        paths = {ENGLISH: prefix}
    else:
        files = _aligned_files(prefix)
        found = _with_english(list(files), languages, f"{prefix}.*", "file ending")
        paths = {language: files[name] for language, name in found.items()}

    sides = {language: read_lines(path) for language, path in paths.items()}
    if len({len(lines) for lines in sides.values()}) > 1:
        sizes = ", ".join(f"{paths[language]} has {len(lines)} lines" for language, lines in sides.items())
        raise ValueError(f"Aligned files must be equally long, but {sizes}. Give each sentence one line in each.")
    for number, lines in enumerate(zip(*sides.values(), strict=True), 1):
        if any(lines) and not all(lines):
            path = list(paths.values())[lines.index("")]
            raise ValueError(f"{path}, line {number} is empty. Fill it in, or remove that line from every file.")
    if not sides[ENGLISH]:
        raise ValueError(f"{paths[ENGLISH]} is empty. Pass a file with one sentence a line.")
    return {language: [line for line in lines if line] for language, lines in sides.items()}
