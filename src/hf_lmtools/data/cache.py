"""Texts that take a model long to write: cached on disk, and shared out among a run's processes."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import xxhash
from accelerate.utils import gather_object
from huggingface_hub import cached_assets_path, constants

from ..storage.atomic import write_atomically

Shard = tuple[object, Callable[[], list[str]]]
"""A key that holds all that affects some texts, and the function that writes them."""


def digest(content: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def cached_texts(key: object, write: Callable[[], list[str]]) -> list[str]:
    """Returns what `write` returned when it was first called with this key. A damaged entry is written again."""
    path = cached_assets_path("hf_lmtools", "synthesis", assets_dir=constants.HF_ASSETS_CACHE) / f"{digest(key)}.json"
    with suppress(FileNotFoundError, ValueError):
        texts = json.loads(path.read_bytes())
        if texts and isinstance(texts, list) and all(isinstance(text, str) for text in texts):
            return texts
    texts = write()
    write_atomically(path, json.dumps(texts))
    return texts


def written_shards(shards: Iterable[Shard], accelerator: Any = None) -> Iterator[list[str]]:
    """Yields each shard's texts in order. With an `accelerator`, each of its processes must make the same call.

    They then write one shard each and exchange them, so none waits for longer than a shard takes.
    """
    rank, processes = (0, 1) if accelerator is None else (accelerator.process_index, accelerator.num_processes)
    shards = iter(shards)
    while group := list(islice(shards, processes)):
        own = [cached_texts(*shard) for shard in group[rank : rank + 1]]
        yield from gather_object(own) if processes > 1 else own


def shows_progress(accelerator: Any) -> bool:
    return accelerator is None or accelerator.is_local_main_process
