"""Caches model-generated texts on disk, and splits their generation among the processes of a run."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import batched, chain
from typing import Any

import xxhash
from accelerate.utils import gather_object
from huggingface_hub import cached_assets_path, constants
from tqdm.auto import tqdm

from ..storage.atomic import write_atomically

Shard = tuple[object, Callable[[], list[str]]]
"""A cache key that covers everything that affects some texts, and the function that generates them."""


def digest(content: object) -> str:
    """Returns a hash of JSON content. Caches and interrupted runs store it, so it must never change."""
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def cached_texts(key: object, generate: Callable[[], list[str]]) -> list[str]:
    """Returns the texts cached under `key`, calling `generate` if the entry is missing or damaged."""
    path = cached_assets_path("hf_lmtools", "synthesis", assets_dir=constants.HF_ASSETS_CACHE) / f"{digest(key)}.json"
    with suppress(FileNotFoundError, ValueError):
        texts = json.loads(path.read_bytes())
        if texts and isinstance(texts, list) and all(isinstance(text, str) for text in texts):
            return texts
    texts = generate()
    write_atomically(path, json.dumps(texts))
    return texts


def generate_shards(shards: Iterable[Shard], accelerator: Any = None) -> Iterator[list[str]]:
    """Yields each shard's texts in order, from the cache where possible.

    With an `accelerator`, every process must make the same call. The processes generate one shard each and then
    exchange them, so that none waits longer than one shard takes.
    """
    rank, processes = (0, 1) if accelerator is None else (accelerator.process_index, accelerator.num_processes)
    for group in batched(shards, processes):
        own = [cached_texts(*shard) for shard in group[rank : rank + 1]]
        yield from gather_object(own) if processes > 1 else own


def generate_texts(shards: Iterable[Shard], total: int, description: str, accelerator: Any) -> list[str]:
    """Returns the `total` texts of all shards as one list, and shows a progress bar meanwhile."""
    texts = chain.from_iterable(generate_shards(shards, accelerator))
    return list(tqdm(texts, description, total, unit=" texts", disable=not shows_progress(accelerator)))


def shows_progress(accelerator: Any) -> bool:
    return accelerator is None or accelerator.is_local_main_process
