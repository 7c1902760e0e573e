"""Reads text files and standard input, with errors that name the line."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

MAX_BYTES = 4 * 2**30  # There is a limit because data is held in memory.
CHUNK_BYTES = 2**20
COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
NOT_TEXT = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "Save the sheet as CSV in UTF-8."),
    **dict.fromkeys((".docx", ".odt", ".pdf"), "Save its text as a .txt file in UTF-8."),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".zst", ".7z"), "Unpack it first."),
}


def uncompressed(path: str | Path) -> Path:
    """Returns the path without its compression suffix, so that the remaining suffix tells the format."""
    return Path(path).with_suffix("") if Path(path).suffix.lower() in COMPRESSED else Path(path)


def check_size(size: int, name: object) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{name} is larger than the limit of {MAX_BYTES / 2**30:g} GiB. Pass a part of it.")


@contextmanager
def _open_binary(path: Path) -> Iterator[Any]:
    if remedy := NOT_TEXT.get(uncompressed(path).suffix.lower()):
        raise ValueError(f"{path} is not a text file. {remedy}")
    check_size(path.stat().st_size, path)
    try:
        with COMPRESSED.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        raise ValueError(f"{path} cannot be unpacked: {error}. Copy or download it again.") from None


def read_text(path: Path | None) -> str:
    """Reads a UTF-8 file, or standard input if `path` is `None`. It drops a BOM and normalises line endings."""
    name = path or "Standard input"
    with nullcontext(sys.stdin.buffer) if path is None else _open_binary(path) as file:
        content = b"".join(islice(iter(partial(file.read, CHUNK_BYTES), b""), MAX_BYTES // CHUNK_BYTES + 1))
    check_size(len(content), name)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{name} holds NUL bytes, as UTF-16 does. Save the file as UTF-8.")
    return io.StringIO(text, newline=None).read()


def read_first_lines(path: Path) -> list[str]:
    """Returns the first lines of a file, from which its format can be guessed."""
    with _open_binary(path) as file:
        return io.StringIO(file.read(CHUNK_BYTES).decode("utf-8-sig", "replace"), newline=None).read().split("\n")


def split_lines(text: str) -> list[str]:
    """Returns the cleaned lines. Unlike `str.splitlines`, it ignores U+2028, which would misalign parallel files."""
    return list(map(clean, text.rstrip().split("\n"))) if text.strip() else []


def clean(text: str) -> str:
    """Strips the text and replaces no-break spaces, which an LLM's tokenizer does not treat as spaces."""
    return text.replace("\N{NO-BREAK SPACE}", " ").strip()


def read_lines(path: Path) -> list[str]:
    """Reads a file that should hold one sentence or prompt per line, and rejects a table without a header."""
    lines = split_lines(read_text(path))
    tabbed = [number for number, line in enumerate(lines, 1) if "\t" in line]
    if len(tabbed) > max(1, sum(map(bool, lines)) // 2):
        raise ValueError(
            f"{path}, line {tabbed[0]}: most lines hold a tab, so this is a table with no known header. Name its "
            "columns in a first line, such as `en` and `de` or `question` and `answer`, or remove the tabs."
        )
    return lines
