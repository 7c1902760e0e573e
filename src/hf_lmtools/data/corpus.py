"""Reads parallel text and turns it into training rows."""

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
ROLE_SUFFIX = r"(?:[-_.](?:src|ref|source|reference))?"  # NTREX's and WMT's file names have these.
TASK_COLUMNS = ("source", "src_lang", "english")


@dataclass
class Corpus:
    """Holds English sentences and their aligned translations.

    Args:
        english: the English sentences.
        sources: by language, the translations that the encoder reads.
        targets: by language, the translations that the decoder learns to write. They usually equal `sources`, but
            differ when the encoder reads machine translations of a corpus that has human ones.
    """

    english: list[str]
    sources: dict[str, list[str]] = field(default_factory=dict)
    targets: dict[str, list[str]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.english)

    def select(self, indices: Iterable[int]) -> "Corpus":
        """Selects sentences by position.

        Args:
            indices: the positions to take, in the order wanted.

        Returns:
            A new corpus with those sentences in every language.
        """
        indices = list(indices)

        def pick(sides: dict[str, list[str]]) -> dict[str, list[str]]:
            return {language: [texts[index] for index in indices] for language, texts in sides.items()}

        return Corpus([self.english[index] for index in indices], pick(self.sources), pick(self.targets))

    def only(self, languages: Sequence[str]) -> "Corpus":
        """Selects languages.

        Args:
            languages: the keys of `sources` and `targets` to keep. English is always kept.

        Returns:
            A new corpus in those languages.
        """
        sides = (
            {tag: texts for tag, texts in each.items() if tag in languages} for each in (self.sources, self.targets)
        )
        return Corpus(self.english, *sides)

    def sample(self, count: int, seed: int) -> "Corpus":
        """Draws a random sample of sentences without replacement.

        Args:
            count: the number of sentences.
            seed: the random seed.

        Returns:
            The sample, or this corpus if it has no more than `count` sentences.
        """
        return self if count >= len(self) else self.select(random.Random(seed).sample(range(len(self)), count))

    def hold_out(self, count: int, seed: int) -> tuple["Corpus", "Corpus"]:
        """Splits off random sentences for validation, and removes their duplicates from the training part.

        Args:
            count: the number of sentences to hold out.
            seed: the random seed.

        Returns:
            The training corpus and the held-out corpus.
        """
        held = self.sample(count, seed)
        seen = set(held.english)
        return self.select(index for index, text in enumerate(self.english) if text not in seen), held


class TranslationRows(Sequence[Row]):
    """Presents a corpus as a dataset for `XBridgeTrainer`, with one row per sentence and source language.

    Each row lists every target language, with the row's own language last. `XBridgeTrainer` takes the next one on each
    pass over the row.

    Args:
        corpus: a corpus with at least one language besides English.

    Raises:
        ValueError: if the corpus is in English only.
    """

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
    """Reads parallel text: the English side, and each of `languages` that the data has.

    A language that the data lacks is left out without an error, since `complete_corpus` can add it.

    Args:
        data: the common prefix of aligned files (`train` for `train.en` and `train.de`), a folder laid out like FLORES,
            a text file in English, or a table with one column per language. A table is a CSV, TSV, JSON, Parquet or
            Arrow file, `hub:owner/name[:subset][@split]`, a `datasets.Dataset`, a list of rows or a dict of columns.
        languages: ISO tags or a translator's codes. File endings and column names may use either, or a language's
            English name.

    Returns:
        The corpus, whose `sources` and `targets` have the entries of `languages` as keys.

    Raises:
        FileNotFoundError: if no file matches `data`.
        ValueError: if there is no English side, the sides differ in length, or a text is empty.

    Example:
        ```python
        from hf_lmtools import read_corpus

        corpus = read_corpus("corpus/train", ["de", "fr"])  # Reads corpus/train.en, .de and .fr.
        print(corpus.english[0], corpus.sources["de"][0])
        training, validation = corpus.hold_out(2, seed=0)
        ```
    """
    if not is_table(data, _is_english_name):
        sides = _read_aligned(Path(data), languages)
    else:
        table = read_table(data, _is_english_name)
        columns = _match_with_english(table.columns, languages, table.name, "column")
        sides = {language: table.texts(column) for language, column in columns.items()}
    english = sides.pop(ENGLISH)
    return Corpus(english, sides, dict(sides))


def languages_in(data: Path) -> list[str]:
    """Returns the languages that parallel text has besides English."""
    if is_table(data, _is_english_name):  # A column named `id` is seldom Indonesian.
        names = [column for column in read_table(data, _is_english_name).columns if column.lower() != "id"]
    else:
        names = list(_aligned_files(data))
    return [tag for tag in map(_language_of, names) if parse_tag(tag) and not is_english(tag)]


def _is_english_name(name: str) -> bool:
    return name.lower() in ENGLISH_COLUMNS or is_english(_language_of(name))


def _language_of(name: str) -> str:
    """Returns the language tag in a name such as `de`, `German`, `text_de` or `Translation (German)`."""
    return as_tag(COLUMN_FILLER.sub("", name).strip(" _-.()") or name)


def match_languages(names: Sequence[str], languages: Sequence[str], where: object, kind: str) -> dict[str, str]:
    """Maps each language to the file ending or column among `names` that holds it, if there is one.

    `where` and `kind` describe the data and the names in the error for an ambiguous match.
    """
    sides = {}
    for language in languages:
        found = [name for name in names if name == language]
        # English names count too. Otherwise machine translations would silently replace a column named `German`.
        found = found or [name for name in names if match_code(as_tag(name), (language,))]
        found = found or [name for name in names if match_code(_language_of(name), (language,))]
        if language == ENGLISH:
            found = found or [name for name in names if _is_english_name(name)]
        if len(found) > 1:  # FLORES has Chinese and Arabic in two scripts.
            found = [name for name in found if script_of(as_tag(name)) == script_of(language)] or found
        if len(found) > 1:
            raise ValueError(f"{where}: the {kind}s {found} all mean {language!r}. Rename or remove all but one.")
        if found:
            sides[language] = found[0]
    return sides


def _match_with_english(names: Sequence[str], languages: Sequence[str], where: object, kind: str) -> dict[str, str]:
    if ENGLISH not in (sides := match_languages(names, [ENGLISH, *languages], where, kind)):
        raise ValueError(f"{where} has no English {kind} among {list(names)}. Name that one 'en'.")
    return sides


def _stripped_name(path: Path) -> str:
    """Returns the file's name without a compression suffix or `.txt`."""
    return re.sub(r"(?i)\.txt$", "", uncompressed(path).name)


def _files_with_prefix(prefix: Path) -> dict[str, Path]:
    """Returns the files with this prefix, keyed by the rest of their names. `train.de` wins over `train.de.gz`."""
    start = re.sub(f"{ROLE_SUFFIX}$", "", prefix.name, count=1)
    paths = sorted(prefix.parent.glob(f"{glob.escape(start)}*"), key=lambda path: (len(path.name), path.name))
    files: dict[str, Path] = {}
    for pattern in (rf"{re.escape(prefix.name)}\.(.+)", rf"{re.escape(start)}{ROLE_SUFFIX}[-_.](.+)"):
        for path in filter(Path.is_file, paths):
            if match := re.fullmatch(pattern, _stripped_name(path)):
                files.setdefault(match[1], path)
    return dict(sorted(files.items()))


def _aligned_files(prefix: Path) -> dict[str, Path]:
    """Returns aligned files by language: `train.de` or `train-ref.deu.txt` for `train`, or those of a FLORES folder."""
    files = {
        name: path
        for name, path in _files_with_prefix(prefix).items()
        if parse_tag(as_tag(name)) or not prefix.is_dir()
    }
    for pattern in ("*.devtest", "devtest/*.devtest", "*.dev"):
        files = files or {path.stem: path for path in sorted(prefix.glob(pattern))}
    for path in () if files else sorted(filter(Path.is_file, prefix.glob("*"))):
        if parse_tag(as_tag(name := _stripped_name(path).rpartition(".")[2])) and files.setdefault(name, path) != path:
            raise ValueError(f"{files[name]} and {path} are both in {name!r}. Pass the prefix of one set of files.")
    if not files:
        raise FileNotFoundError(f"Found neither a file {prefix} nor files such as {prefix}.en. Check the path.")
    return files


def _read_aligned(prefix: Path, languages: Sequence[str]) -> dict[str, list[str]]:
    if prefix.is_file():
        start, _, ending = _stripped_name(prefix).rpartition(".")
        if start and parse_tag(ending) and not is_english(ending):
            # Before .txt, a word such as `new` or `all` is seldom meant as a language.
            has_english = any(map(is_english, _files_with_prefix(prefix.with_name(start))))
            if has_english or _stripped_name(prefix) == uncompressed(prefix).name:
                raise ValueError(f"{prefix} is not the English side. Pass {prefix.with_name(start)} to read all sides.")
        paths = {ENGLISH: prefix}
    else:
        files = _aligned_files(prefix)
        found = _match_with_english(list(files), languages, f"{prefix}.*", "file ending")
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
        raise ValueError(f"{paths[ENGLISH]} is empty. Pass a file with one sentence per line.")
    return {language: [line for line in lines if line] for language, lines in sides.items()}
