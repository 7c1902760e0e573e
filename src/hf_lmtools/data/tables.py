"""Reads tables from files, the Hub and memory, with errors that name the line.

The `datasets` library reads the Hub, Parquet, Arrow and its own folders. CSV and JSON go through the standard library
instead, because `datasets` loses their line numbers, and converts `007` to a number and date-like text to a date.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from .files import check_size, clean, read_first_lines, read_text, uncompressed

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
BINARY_SUFFIXES = (".parquet", ".arrow")
TABLE_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", *BINARY_SUFFIXES)
HUB = "hub:"
MAX_TITLE_LINES = 10
COLUMN_NAME = re.compile(r"[\w ()-]{0,30}")

ColumnTest = Callable[[str], bool]
"""Tells from a column's name whether the caller reads that column."""

csv.field_size_limit(2**31 - 1)  # A cell may hold a whole document.


@dataclass
class Table:
    """Holds a table's rows. Column names are stripped, and a nested `translation` column, as in WMT, is flattened."""

    name: str
    rows: list[dict[str, Any]]
    places: list[str]
    """Where each row came from, such as `line 3`, for error messages."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row))

    def texts(
        self, column: str, may_be_empty: bool = False, may_be_absent: bool = False, exact: bool = False
    ) -> list[str]:
        """Returns a column's cells as strings, stripped unless `exact` is set.

        An empty cell is an error unless `may_be_empty` is set. A row without the column also needs `may_be_absent`.
        """
        texts = []
        for row, place in zip(self.rows, self.places, strict=True):
            cell = row.get(column)
            is_missing = cell is None or cell != cell  # Only NaN differs from itself.
            text = "" if is_missing else str(cell) if exact else clean(str(cell))
            is_scalar = is_missing or isinstance(cell, str | int | float)
            if not is_scalar or not (text or (may_be_empty and (may_be_absent or column in row))):
                problem = f"{column!r} is empty or is not text"
                raise ValueError(f"{self.name}, {place}: {problem}. Fill it in or remove the row.")
            texts.append(text)
        return texts


def column_key(name: str) -> str:
    """Normalises a column's name, so that `Correct Answer` and `correctAnswer` both become `correct_answer`."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).casefold()


def is_table(source: Any, is_known_column: ColumnTest) -> bool:
    """Returns whether `source` is a table. A file with another suffix, such as .txt, is one if it starts like one."""
    if not isinstance(source, str | Path) or str(source).startswith(HUB):
        return True
    path = Path(source)
    if suffix_of(path) in TABLE_SUFFIXES or any(path.glob("dataset_*.json")):
        return True
    return path.is_file() and starts_like_a_table(path, is_known_column)


def suffix_of(path: str | Path) -> str:
    return uncompressed(path).suffix.lower()


def starts_like_a_table(path: Path, is_known_column: ColumnTest) -> bool:
    """Returns whether a text file starts with a JSON object or a header that names a known column."""
    lines = [line for line in read_first_lines(path)[: 2 * MAX_TITLE_LINES] if line.strip()] or [""]
    with suppress(ValueError):
        if isinstance(record := json.loads(lines[0]), dict):
            return any(is_known_column(name) or name == "translation" for name in record)
    for delimiter in "\t,;|":
        # Prose has commas too, so only a header with tabs may follow a title.
        for line in lines[: MAX_TITLE_LINES if delimiter == "\t" else 1]:
            names = _header_cells(line, delimiter)
            is_header = len(names) > 1 and all(map(COLUMN_NAME.fullmatch, names)) and any(map(is_known_column, names))
            if is_header and (delimiter == "\t" or all(delimiter in each for each in lines[1:2])):
                return True
    return False


def _header_cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip().strip('"').strip() for cell in line.split(delimiter)]


def read_cells(path: Path) -> list[tuple[str, list[str]]]:
    """Returns the line and the non-empty cells of each row of a TSV or CSV file that has no header."""
    lines = list(io.StringIO(text := read_text(path)))
    delimiter = ";" if all(";" in line for line in lines if line.strip()) else ","
    rows = _tsv_rows(lines) if "\t" in text else _csv_rows(lines, delimiter, path, 0)
    cleaned = ((f"line {number}", [clean(cell) for cell in cells if cell.strip()]) for number, cells in rows)
    if not (found := [(place, cells) for place, cells in cleaned if cells]):
        raise ValueError(f"{path} has no rows. Pass data with at least one.")
    return found


def read_table(source: Any, is_known_column: ColumnTest, header: str = "en,de", exact: bool = False) -> Table:
    """Reads a table from a file, the Hub or memory.

    Args:
        source: a file, `hub:owner/name[:subset][@split]`, a `datasets.Dataset` or its folder, a list of rows, or a dict
            of columns.
        is_known_column: finds the header of a CSV or TSV file, which is the first line with a known column.
        header: the header that the error suggests when a file has none.
        exact: whether cells keep their leading white space. It is still dropped if the header has a space after its
            delimiters too.
    """
    name = str(source) if isinstance(source, str | Path) else "The data"
    is_file = isinstance(source, str | Path) and not name.startswith(HUB) and not Path(name).is_dir()
    if is_file and suffix_of(name) not in BINARY_SUFFIXES:
        records = _file_records(Path(name), is_known_column, header, exact)
    else:
        records = _numbered_rows(_as_rows(_load_dataset(name) if isinstance(source, str | Path) else source, name))
    table = Table(name, [], [])
    for place, record in records:
        if not isinstance(record, Mapping):
            raise ValueError(f'{name}, {place}: expected a row such as {{"en": "A dog.", "de": "Ein Hund."}}.')
        nested = record.get("translation")
        cells = {**record, **nested} if isinstance(nested, Mapping) else record
        table.rows.append({str(column).strip(): cell for column, cell in cells.items()})
        table.places.append(place)
    if not table.rows:
        raise ValueError(f"{name} has no rows. Pass data with at least one.")
    return table


def _load_dataset(name: str) -> Any:
    import datasets  # This import takes a second, so it waits until it is needed.

    if name.startswith(HUB):
        name, _, split = name.removeprefix(HUB).partition("@")
        builder = datasets.load_dataset_builder(*name.split(":", 1))
        check_size(builder.info.dataset_size or 0, name)  # All splits are downloaded, whichever is wanted.
        builder.download_and_prepare()
        return builder.as_dataset(split or "train")
    if (path := Path(name)).is_dir():
        return datasets.load_from_disk(name)
    readers = {".parquet": datasets.Dataset.from_parquet, ".arrow": datasets.Dataset.from_file}
    if path.suffix.lower() not in readers:
        raise ValueError(f"{path} cannot be read inside an archive. Unpack it first.")
    check_size(path.stat().st_size, name)
    return readers[path.suffix.lower()](name)


def _as_rows(source: Any, name: str) -> Iterable[Any]:
    if not isinstance(source, Mapping):
        check_size(getattr(getattr(source, "data", None), "nbytes", 0), name)
        return source
    if any(hasattr(value, "column_names") for value in source.values()):
        raise ValueError(f"{name} has the splits {', '.join(source)}. Pass one of them.")
    sizes = {column: len(cells) for column, cells in source.items()}
    if len(set(sizes.values())) > 1:
        raise ValueError(f"The columns differ in length: {sizes}. Give each column one text per row.")
    return (dict(zip(source, cells, strict=True)) for cells in zip(*source.values(), strict=True))


def _numbered_rows(rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _file_records(path: Path, is_known_column: ColumnTest, header: str, exact: bool) -> Iterator[tuple[str, Any]]:
    text = read_text(path)
    if suffix_of(path) in JSON_SUFFIXES or re.match(r'\s*\{\s*"', text):
        return _json_records(text, path, exact)
    lines = list(io.StringIO(text))
    return _delimited_records(lines, path, *_find_header(lines, path, is_known_column, header), exact)


def _json_records(text: str, path: Path, exact: bool) -> Iterator[tuple[str, Any]]:
    number = 1
    try:
        if text.lstrip().startswith("["):
            yield from _numbered_rows(json.loads(text))
            return
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield f"line {number}", json.loads(line.strip() if exact else clean(line))
    except json.JSONDecodeError as error:
        line_number = number + error.lineno - 1
        raise ValueError(f"{path}, line {line_number}: {error.msg}. Write one JSON object per line.") from None


def _delimited_records(
    lines: list[str], path: Path, start: int, delimiter: str, exact: bool
) -> Iterator[tuple[str, Any]]:
    body, skips_spaces = lines[start:], not exact or f"{delimiter} " in lines[start]
    cell_rows = _tsv_rows(body) if delimiter == "\t" else _csv_rows(body, delimiter, path, start, skips_spaces)
    header = [cell.strip() for cell in next(cell_rows)[1]]
    if repeated := [column for column in header if column and header.count(column) > 1]:
        raise ValueError(f"{path}, line {start + 1}: two columns are named {repeated[0]!r}. Rename or remove one.")
    while not header[-1]:
        header.pop()
    if header.count("") > 1:
        header = [column or f"column {number}" for number, column in enumerate(header, 1)]
    for number, cells in cell_rows:
        if "".join(cells[len(header) :]).strip():
            raise ValueError(
                f"{path}, line {start + number}: {len(cells)} cells under {len(header)} headers. "
                f"A text holds {delimiter!r}: remove it or, in CSV, put the text in double quotes."
            )
        if "".join(cells).strip():
            yield f"line {start + number}", dict(zip_longest(header, cells[: len(header)]))


def _find_header(lines: list[str], path: Path, is_known_column: ColumnTest, header: str) -> tuple[int, str]:
    for index, line in enumerate(lines[:MAX_TITLE_LINES]):
        delimiter = max(",;\t|" if suffix_of(path) == ".csv" else "\t,;|", key=line.count)
        if any(map(is_known_column, _header_cells(line, delimiter))):
            return index, delimiter
    raise ValueError(f"{path} has no header that names a column to read. Add a first line such as `{header}`.")


def _csv_rows(
    lines: list[str], delimiter: str, path: Path, start: int, skips_spaces: bool = True
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=skips_spaces, strict=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"{path}, line {start + reader.line_num}: {error}. Check the double quotes.") from None


def _tsv_rows(lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    """Splits TSV lines into cells.

    Quotes count as ordinary text, since an unmatched one would swallow the following rows. The exception is a file
    whose quoting is exactly what a spreadsheet would write.
    """
    try:
        rows = list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error:
        rows = []
    if any("\t" in cell for row in rows for cell in row):  # A quotation has run over several rows.
        rows = []
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
        written = io.StringIO()
        csv.writer(written, delimiter="\t", lineterminator="\n", quoting=quoting).writerows(rows)
        if written.getvalue().rstrip("\n") == "".join(lines).rstrip("\n"):
            return enumerate(rows, 1)
    return enumerate((line.rstrip("\n").split("\t") for line in lines), 1)
