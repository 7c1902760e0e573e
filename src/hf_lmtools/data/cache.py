"""A disk cache for texts that took a model long to write."""

import json
import os
from collections.abc import Callable

import xxhash
from huggingface_hub import cached_assets_path, constants


def digest(content: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def cached_texts(key: object, write: Callable[[], list[str]]) -> list[str]:
    """Returns what `write` returned when it was first called with this key, which must hold all that affects it."""
    path = cached_assets_path("hf_lmtools", "synthesis", assets_dir=constants.HF_ASSETS_CACHE) / f"{digest(key)}.json"
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}.partial")
        partial.write_text(json.dumps(write()))
        partial.replace(path)  # so that an interrupted run leaves no half-written entry
    return json.loads(path.read_text())
