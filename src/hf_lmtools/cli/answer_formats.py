"""Writes `generate`'s answers as plain text, JSON or a table."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..data.files import COMPRESSED, NOT_TEXT
from ..data.tables import BINARY_SUFFIXES
from ..pipelines.answering import Answer

Record = dict[str, Any]
TEXT, JSON_LINES, JSON, CSV, TSV = "text", ".jsonl", ".json", ".csv", ".tsv"
FORMULA = re.compile(r"\s*(?![-+]?[\d.,]+\Z)[-+=@]|[\t\r]")  # A signed number is none.


def format_for(output: str | None, as_json: bool) -> str:
    """The format that the output file's suffix names, or else the one that `--json` chooses."""
    suffix = Path(output or "").suffix.lower().replace(".ndjson", JSON_LINES)
    if suffix in (*BINARY_SUFFIXES, *COMPRESSED, *NOT_TEXT):
        raise ValueError(f"Cannot write a {suffix} file. Name a text file, or one that ends in .csv, .tsv or .jsonl.")
    if as_json and suffix in (CSV, TSV):
        raise ValueError(f"--json cannot be written to a {suffix} file. Leave it out, or name a .jsonl file.")
    return JSON_LINES if as_json else suffix if suffix in (JSON_LINES, JSON, CSV, TSV) else TEXT


def record_of(columns: Record, answer: Answer) -> Record:
    """The input's own columns, and then the answer's. One that has the name of an answer's field is renamed."""
    record = {}
    for name, cell in columns.items():
        if name in answer and name not in ("src_lang", "tgt_lang"):
            while name in columns:
                name = f"input_{name}"
        record[name] = cell
    return record | answer


def as_records(records: Sequence[Record], kind: str) -> Iterator[str]:
    if kind == JSON_LINES:
        yield from (_as_json(record) + "\n" for record in records)
    elif kind == JSON:
        yield "[\n" + ",\n".join(map(_as_json, records)) + "\n]\n"
    else:
        columns, table = list(dict.fromkeys(name for record in records for name in record)), io.StringIO()
        writer = csv.writer(table, delimiter="\t" if kind == TSV else ",")
        writer.writerows(map(_as_cell, row) for row in [columns, *(map(record.get, columns) for record in records)])
        yield table.getvalue()


def as_text(rows: Sequence[Sequence[Answer]], is_by_line: bool) -> Iterator[str]:
    """By line, line `n` of the output answers line `n` of the input, with a tab between languages."""
    for row in rows:
        written = [answer["generated_text"] for answer in row]
        if is_by_line:
            yield "\t".join(" ".join(each.split()) for each in written if any(written)) + "\n"
        else:
            yield ("\n\n" if any("\n" in each for each in written) else "\t").join(written) + "\n"


def _as_json(value: Any) -> str:
    """JSON has no NaN, which is how some tables mark an empty cell, and no dates."""
    return json.dumps(json.loads(json.dumps(value, default=str), parse_constant=lambda _: None), ensure_ascii=False)


def _as_cell(value: Any) -> str:
    """An apostrophe goes before any text that a spreadsheet would run as a formula."""
    if isinstance(value, str):
        return f"'{value}" if FORMULA.match(value) else value
    return "" if value is None else _as_json(value) if isinstance(value, list | dict | bool) else str(value)
