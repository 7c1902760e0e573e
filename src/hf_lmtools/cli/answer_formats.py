"""Formats the answers of `hf-lmtools generate` as plain text, JSON, CSV or TSV."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..data.files import COMPRESSED, NOT_TEXT
from ..data.tables import BINARY_SUFFIXES
from ..pipelines.answering import Answer
from .outputs import as_json

Record = dict[str, Any]
TEXT, JSON_LINES, JSON, CSV, TSV = "text", ".jsonl", ".json", ".csv", ".tsv"
FORMULA = re.compile(r"\s*(?![-+]?[\d.,]+\Z)[-+=@]|[\t\r]")  # A signed number is not a formula.


def format_for(output: str | None, json_flag: bool) -> str:
    """Returns the output format. `--json` selects JSON Lines, and otherwise the output file's suffix decides."""
    suffix = Path(output or "").suffix.lower().replace(".ndjson", JSON_LINES)
    if suffix in (*BINARY_SUFFIXES, *COMPRESSED, *NOT_TEXT):
        raise ValueError(f"Cannot write a {suffix} file. Name a text file, or one that ends in .csv, .tsv or .jsonl.")
    if json_flag and suffix in (CSV, TSV):
        raise ValueError(f"--json cannot be written to a {suffix} file. Leave it out, or name a .jsonl file.")
    return JSON_LINES if json_flag else suffix if suffix in (JSON_LINES, JSON, CSV, TSV) else TEXT


def record_of(columns: Record, answer: Answer) -> Record:
    """Joins an input row and its answer. An input column that clashes with an answer field gets an `input_` prefix."""
    record = {}
    for name, cell in columns.items():
        if name in answer and name not in ("src_lang", "tgt_lang"):
            while name in columns:
                name = f"input_{name}"
        record[name] = cell
    return record | answer


def as_records(records: Sequence[Record], output_format: str) -> Iterator[str]:
    if output_format == JSON_LINES:
        yield from (as_json(record) + "\n" for record in records)
    elif output_format == JSON:
        yield "[\n" + ",\n".join(map(as_json, records)) + "\n]\n"
    else:
        columns, table = list(dict.fromkeys(name for record in records for name in record)), io.StringIO()
        writer = csv.writer(table, delimiter="\t" if output_format == TSV else ",")
        writer.writerows(map(_as_cell, row) for row in [columns, *(map(record.get, columns) for record in records)])
        yield table.getvalue()


def as_text(rows: Sequence[Sequence[Answer]], line_per_row: bool) -> Iterator[str]:
    """Yields each row's answers with a tab between languages.

    With `line_per_row`, line breaks inside an answer become spaces, so that output and input stay aligned by line.
    """
    for row in rows:
        texts = [answer["generated_text"] for answer in row]
        if line_per_row:
            yield "\t".join(" ".join(text.split()) for text in texts if any(texts)) + "\n"
        else:
            yield ("\n\n" if any("\n" in text for text in texts) else "\t").join(texts) + "\n"


def _as_cell(value: Any) -> str:
    """Formats a CSV cell. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, str):
        return f"'{value}" if FORMULA.match(value) else value
    return "" if value is None else as_json(value) if isinstance(value, list | dict | bool) else str(value)
