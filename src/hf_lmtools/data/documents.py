"""Reads the documents that a language model trains on."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .files import check_size, is_table, read_table, read_text, split_lines

DOCUMENT_KINDS = ("line", "paragraph", "file")
HELD_OUT_SHARE, MAX_HELD_OUT_CHARACTERS = 0.02, 1_000_000


def read_documents(source: Any, document: str = "line", text_column: str = "text") -> list[str]:
    """Reads a text file, a folder of `.txt` files, a table, a `datasets.Dataset`, a list of texts or the Hub.

    Args:
        source: on the Hub, `hub:owner/name[:subset][@split]`; the split is by default `train`.
        document: what one document is in a text file: a `"line"`, a `"paragraph"` (up to a blank line) or the
            `"file"`. In a table it is a row.
        text_column: a table's column, in any letter case.
    """
    if document not in DOCUMENT_KINDS:
        raise ValueError(f"`document` is {document!r}. Use one of {DOCUMENT_KINDS}.")
    name = source if isinstance(source, str | Path) else "The data"
    texts: Iterable[str]
    if not is_table(source):
        paths = sorted(Path(source).rglob("*.txt")) if Path(source).is_dir() else [Path(source)]
        check_size(sum(path.stat().st_size for path in paths), name)
        texts = (text for path in paths for text in _split(read_text(path), document))
    elif isinstance(source, list | tuple) and all(isinstance(text, str) for text in source):
        texts = source
    else:
        texts = _column(source, text_column)
    if not (documents := [stripped for text in texts if (stripped := text.strip())]):
        raise ValueError(f"{name} holds no text. Pass a text file, a folder of .txt files or a table that has some.")
    return documents


def _split(text: str, document: str) -> list[str]:
    """A longer document keeps its lines' indentation."""
    if document == "line":
        return split_lines(text)
    text = "\n".join(split_lines(text, keep_indentation=True))
    return [text] if document == "file" else text.split("\n\n")


def _column(source: Any, text_column: str) -> list[str]:
    def is_wanted(column: str) -> bool:
        return column.casefold() == text_column.casefold()

    table = read_table(source, is_wanted, header=text_column)
    if (column := next(filter(is_wanted, table.columns), None)) is None:
        raise ValueError(f"{table.name} has no column {text_column!r}. Set `text_column` to one of {table.columns}.")
    return table.texts(column, may_be_empty=True)


def hold_out(documents: list[str]) -> tuple[list[str], list[str]]:
    """Takes the end of the text for validation. A document is cut only if it is far too long to take whole."""
    wanted = min(int(HELD_OUT_SHARE * sum(map(len, documents))), MAX_HELD_OUT_CHARACTERS)
    first, missing = len(documents), wanted
    while missing > 0 and len(documents[first - 1]) <= missing + wanted:
        first -= 1
        missing -= len(documents[first])
    kept, held_out = documents[:first], documents[first:]
    if missing > wanted // 2:
        text = kept[-1]
        cut = len(text) - missing
        space = re.search(r"\s", text[cut:])  # some scripts have none
        cut += space.start() if space else 0
        kept[-1], held_out = text[:cut].rstrip(), [text[cut:].lstrip(), *held_out]
    return kept, held_out
