"""Reads the documents that a language model trains on."""

import re
from collections.abc import Iterable
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from .files import check_size, clean, read_text
from .tables import is_table, read_table, suffix_of

DOCUMENT_KINDS = ("line", "paragraph", "file")
HELD_OUT_SHARE, MAX_HELD_OUT_CHARACTERS = 0.02, 1_000_000


def read_documents(source: Any, document: str = "line", text_column: str = "text") -> list[str]:
    """Reads the documents of a text file, a folder or a table.

    Each document keeps its white space, since a model scores that too. Blank documents are left out.

    Args:
        source: a text file, a folder of `.txt` files, a table file (CSV, TSV, JSON, Parquet or Arrow), a
            `datasets.Dataset`, a list of texts, or `hub:owner/name[:subset][@split]`, whose default split is `train`.
        document: what counts as one document in a text file: a `"line"`, a `"paragraph"` (up to a blank line) or the
            whole `"file"`. In a table, each row is a document.
        text_column: the table's column of text, in any letter case.

    Returns:
        The documents, in their order.

    Raises:
        ValueError: if the source holds no text, is not UTF-8, exceeds 4 GiB, or lacks `text_column`.
    """
    if document not in DOCUMENT_KINDS:
        raise ValueError(f"`document` is {document!r}. Use one of {DOCUMENT_KINDS}.")
    name = source if isinstance(source, str | Path) else "The data"
    texts: Iterable[str]
    if not _is_table(source, text_column):
        paths = [Path(source)]
        if paths[0].is_dir():
            paths = sorted(path for path in paths[0].rglob("*.*") if suffix_of(path) == ".txt" and path.is_file())
        check_size(sum(path.stat().st_size for path in paths), name)
        texts = (text for path in paths for text in _split(read_text(path), document))
    elif _is_list_of_texts(source):
        texts = source
    else:
        table = read_table(source, partial(_is_named, text_column), header=text_column, exact=True)
        if not (found := [column for column in table.columns if _is_named(text_column, column)]):
            raise ValueError(f"{name} has no column {text_column!r}. Set `text_column` to one of {table.columns}.")
        texts = table.texts(found[0], may_be_empty=True, exact=True)
    if not (documents := [text for text in texts if text.strip()]):
        raise ValueError(f"{name} holds no text. Pass a text file, a folder of .txt files or a table that has some.")
    return documents


def _split(text: str, document: str) -> list[str]:
    if document == "file":
        return [text]
    if document == "line":
        return text.split("\n")
    return ["\n".join(group) for _, group in groupby(text.split("\n"), lambda line: not line.strip())]


def _is_named(wanted: str, column: str) -> bool:
    return column.casefold() == wanted.casefold()


def _is_table(source: Any, text_column: str) -> bool:
    return is_table(source, partial(_is_named, text_column))


def _is_list_of_texts(source: Any) -> bool:
    return isinstance(source, list | tuple) and all(isinstance(text, str) for text in source)


def unused_reading_options(text_column: str, *sources: Any) -> dict[str, str]:
    """Returns which of `document` and `text_column` have no effect on these sources, each with the reason."""
    are_tables = {_is_table(source, text_column) for source in sources if source is not None}
    unused = {} if False in are_tables else {"document": "no text file is read"}
    return unused | ({} if True in are_tables else {"text_column": "no table is read"})


def cleaned_as_in_first_release(documents: list[str], source: Any, text_column: str) -> list[str]:
    """Strips the documents' white space as the first release did, so that a run that it started can resume."""
    if _is_list_of_texts(source):
        return [text.strip() for text in documents]
    if _is_table(source, text_column):
        return list(map(clean, documents))
    return [clean("\n".join(line.rstrip() for line in text.split("\n"))) for text in documents]


def hold_out(documents: list[str]) -> tuple[list[str], list[str]]:
    """Splits the documents into a training part and a validation part, which is taken from the end.

    A document is cut in two only if it is far too long to hold out whole.
    """
    wanted = min(int(HELD_OUT_SHARE * sum(map(len, documents))), MAX_HELD_OUT_CHARACTERS)
    first, missing = len(documents), wanted
    while missing > 0 and len(documents[first - 1]) <= missing + wanted:
        first -= 1
        missing -= len(documents[first])
    kept, held_out = documents[:first], documents[first:]
    if missing > wanted // 2:
        text = kept[-1]
        cut = len(text) - missing
        space = re.search(r"\s", text[cut:])  # Some scripts have no spaces.
        cut += space.start() if space else 0
        kept[-1], held_out = text[:cut].rstrip(), [text[cut:].lstrip(), *held_out]
    return kept, held_out
