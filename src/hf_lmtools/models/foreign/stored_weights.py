"""Reads a checkpoint one tensor at a time, and checks that no tensor is missing or left over."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import get_checkpoint_shard_files

from ..common.loading import find_file

REMEDY = "Check that the files are complete, and that config.json belongs to them."


class StoredWeights:
    """Gives access to the safetensors files of a model id or a folder. Each tensor can be taken once."""

    def __init__(self, source: str) -> None:
        self.source = source
        if single := find_file(source, SAFE_WEIGHTS_NAME):
            shards = [single]
        elif index := find_file(source, SAFE_WEIGHTS_INDEX_NAME):
            shards, _ = get_checkpoint_shard_files(source, index)
        else:
            raise OSError(f"{source} has no {SAFE_WEIGHTS_NAME}, and pickles are not read. Save it as safetensors.")
        self._shard_of: dict[str, str] = {}
        for shard in shards:
            with _opened(shard) as file:
                self._shard_of |= dict.fromkeys(file.keys(), shard)

    def __contains__(self, name: str) -> bool:
        return name in self._shard_of

    def take(self, name: str, *shape: int, remedy: str = REMEDY) -> Tensor:
        """Returns a tensor after checking its shape and dtype. Its shard stays memory-mapped only while it lives."""
        if name not in self:
            raise ValueError(f"{self.source} lacks the tensor {name!r}. {remedy}")
        with _opened(self._shard_of.pop(name)) as file:
            tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise ValueError(f"{name!r} in {self.source} has the shape {tuple(tensor.shape)}, not {shape}. {remedy}")
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            raise ValueError(f"{name!r} in {self.source} is quantised to {tensor.dtype}. Use the original weights.")
        return tensor

    def discard(self, *names: str) -> None:
        for name in names:
            self._shard_of.pop(name, None)

    def check_none_left(self) -> None:
        """Raises if a tensor was neither taken nor discarded, since ignoring it would give a different model."""
        if self._shard_of:
            raise ValueError(f"{self.source} holds the unknown tensor {min(self._shard_of)!r}. {REMEDY}")


@contextmanager
def _opened(shard: str) -> Iterator[Any]:
    try:
        with safe_open(shard, "pt") as file:
            yield file
    except SafetensorError as error:
        raise OSError(f"{shard} is damaged ({error}). Download it again.") from error


def renamed(name: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        name = name.replace(old, new)
    return name
