"""Recognises the code files that the first release wrote into checkpoints, which kept no record of them."""

import json
from pathlib import Path

import xxhash

FIRST_RELEASE_CODE: dict[str, str] = json.loads(Path(__file__).with_suffix(".json").read_bytes())
"""The digest of each file, by name."""


def is_first_release_code(path: Path) -> bool:
    """Returns whether the file is exactly as that release wrote it. A file that was edited belongs to the user."""
    if path.name not in FIRST_RELEASE_CODE or not path.is_file():
        return False
    return xxhash.xxh3_128_hexdigest(path.read_bytes().replace(b"\r\n", b"\n")) == FIRST_RELEASE_CODE[path.name]
