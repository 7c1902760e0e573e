"""Replaces a file in one step, so that readers see either all of the old content or all of the new."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

PARTIAL_FILES = ".hf-lmtools-*.partial"


@contextmanager
def replaced(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, and renames it to `path` if the block ends without an error."""
    path = path.resolve()  # If this is a symlink, its target is replaced and the link stays.
    partial = path.with_name(PARTIAL_FILES.replace("*", uuid4().hex))
    try:
        yield partial
        flush_to_disk(partial)
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    with replaced(path) as partial:
        partial.write_bytes(text.encode())


def flush_to_disk(path: Path) -> None:
    """Syncs a file to disk. Otherwise a power cut soon after a rename can leave an empty file under the new name."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
