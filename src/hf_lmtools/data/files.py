"""The reader behind every command: text files, tables and the Hub, with errors that name the line.

`datasets` reads the Hub, Parquet, Arrow and its own folders. CSV and JSON come through the standard library, since
its readers of those drop the line numbers, and take `007` for a number and a date-like text for a date.
"""

import csv
import io
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

TEXT_TABLE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv")
TABLE_SUFFIXES = (*TEXT_TABLE_SUFFIXES, ".parquet", ".arrow")
HUB = "hub:"
MAX_TITLE_LINES = 10
MAX_BYTES = 4 * 2**30  # data is held in memory

csv.field_size_limit(2**31 - 1)  # a cell may hold a whole document


@dataclass
class Table:
    """Rows whose column names are stripped and whose `translation` column, as in WMT, is spread out."""

    name: str
    rows: list[dict[str, Any]]
    places: list[str]
    """Where each row stands, such as `line 3`."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row))

    def texts(self, column: str, may_be_empty: bool = False, may_be_absent: bool = False) -> list[str]:
        texts = []
        for row, place in zip(self.rows, self.places, strict=True):
            cell = row.get(column)
            is_missing = cell is None or cell != cell
            text = "" if is_missing else _clean(str(cell))
            if not (is_missing or isinstance(cell, str | int | float)) or not (
                text or (may_be_empty and (may_be_absent or column in row))
            ):
                raise ValueError(f"{self.name}, {place}: {column!r} is empty or no text. Fill it in or remove the row.")
            texts.append(text)
        return texts


def is_table(source: Any) -> bool:
    """Anything that `read_table` takes, as against text files and their folders."""
    if not isinstance(source, str | Path) or str(source).startswith(HUB):
        return True
    return Path(source).suffix.lower() in TABLE_SUFFIXES or any(Path(source).glob("dataset_*.json"))


def check_size(size: int, name: object) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{name} is larger than the limit of {MAX_BYTES / 2**30:g} GiB. Pass a part of it.")


def read_text(path: Path | None) -> str:
    """Reads a file, or else standard input."""
    name = path or "Standard input"
    if path is None:
        content = b"".join(islice(iter(lambda: sys.stdin.buffer.read(2**20), b""), MAX_BYTES // 2**20 + 1))
    else:
        check_size(path.stat().st_size, name)
        content = path.read_bytes()
    check_size(len(content), name)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{name} holds NUL bytes, as UTF-16 does. Save the file as UTF-8.")
    return text


def split_lines(text: str, keep_indentation: bool = False) -> list[str]:
    """Unlike `splitlines`, does not split at U+2028 or a form feed, which would make aligned files slip."""
    return [_clean(line, keep_indentation) for line in io.StringIO(text.rstrip(), newline=None)]


def _clean(text: str, keep_indentation: bool = False) -> str:
    """No-break spaces come from word processors and web pages, and an LLM's tokenizer does not take them as spaces."""
    text = text.replace("\N{NO-BREAK SPACE}", " ").rstrip()
    return text if keep_indentation else text.lstrip()


def read_lines(path: Path) -> list[str]:
    return split_lines(read_text(path))


def read_cells(path: Path) -> list[tuple[str, list[str]]]:
    """The place and the cells of each row of a TSV or CSV file that has no header."""
    lines = list(io.StringIO(text := read_text(path), newline=None))
    delimiter = ";" if all(";" in line for line in lines if line.strip()) else ","
    rows = _tsv_rows(lines) if "\t" in text else _csv_rows(lines, delimiter, path, 0)
    cleaned = ((f"line {number}", [_clean(cell) for cell in cells if cell.strip()]) for number, cells in rows)
    if not (found := [(place, cells) for place, cells in cleaned if cells]):
        raise ValueError(f"{path} has no rows. Pass data with at least one.")
    return found


def read_table(source: Any, is_known_column: Callable[[str], bool], header: str = "en,de") -> Table:
    """Reads a file, `hub:owner/name[:subset][@split]`, a `datasets.Dataset` or its folder, rows, or a dict of columns.

    In CSV and TSV, the header is the first line with a known column; an error suggests `header`.
    """
    name = str(source) if isinstance(source, str | Path) else "The data"
    if Path(name).suffix.lower() in TEXT_TABLE_SUFFIXES and not name.startswith(HUB):
        records = _file_records(Path(name), is_known_column, header)
    else:
        records = _numbered_rows(_as_rows(_dataset(name) if isinstance(source, str | Path) else source, name))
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


def _dataset(name: str) -> Any:
    import datasets  # takes a second

    if name.startswith(HUB):
        name, _, split = name.removeprefix(HUB).partition("@")
        builder = datasets.load_dataset_builder(*name.split(":", 1))
        check_size(builder.info.dataset_size or 0, name)  # all splits are downloaded, whichever is wanted
        builder.download_and_prepare()
        return builder.as_dataset(split or "train")
    if (path := Path(name)).is_dir():
        return datasets.load_from_disk(name)
    readers = {".parquet": datasets.Dataset.from_parquet, ".arrow": datasets.Dataset.from_file}
    if path.suffix.lower() not in readers:
        raise ValueError(f"{path} is of no known kind. Use one of {', '.join(TABLE_SUFFIXES)}.")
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
        raise ValueError(f"The columns differ in length: {sizes}. Give each one text a row.")
    return (dict(zip(source, cells, strict=True)) for cells in zip(*source.values(), strict=True))


def _numbered_rows(rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _file_records(path: Path, is_known_column: Callable[[str], bool], header: str) -> Iterator[tuple[str, Any]]:
    text = read_text(path)
    if path.suffix.lower() in (".jsonl", ".json"):
        return _json_records(text, path)
    lines = list(io.StringIO(text, newline=None))
    return _delimited_records(lines, path, *_find_header(lines, path, is_known_column, header))


def _json_records(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    number = 1
    try:
        if text.lstrip().startswith("["):
            yield from _numbered_rows(json.loads(text))
            return
        for number, line in enumerate(split_lines(text), 1):
            if line:
                yield f"line {number}", json.loads(line)
    except json.JSONDecodeError as error:
        line_number = number + error.lineno - 1
        raise ValueError(f"{path}, line {line_number}: {error.msg}. Write one JSON object a line.") from None


def _delimited_records(lines: list[str], path: Path, start: int, delimiter: str) -> Iterator[tuple[str, Any]]:
    cell_rows = _tsv_rows(lines[start:]) if delimiter == "\t" else _csv_rows(lines[start:], delimiter, path, start)
    header = [cell.strip() for cell in next(cell_rows)[1]]
    if repeated := [column for column in header if column and header.count(column) > 1]:
        raise ValueError(f"{path}, line {start + 1}: two columns are named {repeated[0]!r}. Rename or remove one.")
    while not header[-1]:
        header.pop()
    for number, cells in cell_rows:
        if "".join(cells[len(header) :]).strip():
            raise ValueError(
                f"{path}, line {start + number}: {len(cells)} cells under {len(header)} headers. "
                f"A text holds {delimiter!r}: remove it or, in CSV, put the text in double quotes."
            )
        if "".join(cells).strip():
            yield f"line {start + number}", dict(zip_longest(header, cells[: len(header)]))


def _find_header(lines: list[str], path: Path, is_known_column: Callable[[str], bool], header: str) -> tuple[int, str]:
    for index, line in enumerate(lines[:MAX_TITLE_LINES]):
        delimiter = max("\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|", key=line.count)
        if any(is_known_column(cell.strip().strip('"').strip()) for cell in line.split(delimiter)):
            return index, delimiter
    raise ValueError(f"{path} has no header that names a column to read. Add a first line such as `{header}`.")


def _csv_rows(lines: list[str], delimiter: str, path: Path, start: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"{path}, line {start + reader.line_num}: {error}. Check the double quotes.") from None


def _tsv_rows(lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    """Takes quotes as text, since a lone one would swallow the next rows, unless all are as spreadsheets write them."""
    try:
        rows = list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error:
        rows = []
    if any("\t" in cell for row in rows for cell in row):  # a quotation that runs over several rows
        rows = []
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
        written = io.StringIO()
        csv.writer(written, delimiter="\t", lineterminator="\n", quoting=quoting).writerows(rows)
        if written.getvalue().rstrip("\n") == "".join(lines).rstrip("\n"):
            return enumerate(rows, 1)
    return enumerate((line.rstrip("\n").split("\t") for line in lines), 1)
