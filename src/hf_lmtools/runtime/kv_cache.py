"""Runs decoding steps over a KV cache with room to spare, so that many steps have the same shapes and addresses."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import Cache, DynamicLayer

from .cuda_graphs import Replay
from .fallback import runs_plainly

# Making room copies the cache and, on a GPU, captures a new graph. Unused room costs memory and attention.
MIN_ROOM, MAX_ROOM, GPU_ROOM_OVER_ALL_ROWS, CPU_ROOM_SHARE = 16, 256, 8192, 1 / 8
SLOT_MULTIPLE = 16  # Otherwise fused attention pads its mask in every layer.


class SlotLayer(DynamicLayer):
    """One layer's KV cache, written at a cursor that stays on the device. The layer can take it as its whole cache."""

    def __init__(self, layer: DynamicLayer, cursor: Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.cursor, self.is_initialized = layer.keys, layer.values, cursor, True
        self.length = layer.get_seq_length()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self.keys.index_copy_(2, self.cursor, key_states), self.values.index_copy_(2, self.cursor, value_states)

    def add_room(self, slots: int) -> None:
        self.keys, self.values = (F.pad(states, (0, 0, 0, slots)) for states in (self.keys, self.values))

    def get_seq_length(self, *args: Any) -> int:
        return self.length


def keep_rows(layers: Iterable[DynamicLayer], kept: Tensor) -> None:
    """Does what `batch_select_indices` does, but in place, so that only the rows that move are copied."""
    places = (kept != torch.arange(len(kept), device=kept.device)).nonzero()[:, 0]
    sources = kept[places]
    for layer in layers:
        for states in (layer.keys, layer.values):
            states[places.to(states.device)] = states[sources.to(states.device)]
        layer.keys, layer.values = layer.keys[: len(kept)], layer.values[: len(kept)]


class DecodeRunner:
    """Feeds one token per row to `forward`, as a CUDA graph where it can.

    Args:
        forward: takes the token and which of the cache's slots each row sees, `(rows, slots)`, the token's included,
            and then `row_inputs`. It must not refer to the runner's owner, as that cycle would keep the cache alive.
        cache: the KV cache after the prefill. Its layers are replaced.
        visible: which of its slots each row sees.
        model: what `forward` runs.
        row_inputs: other tensors with an entry for each row, which shrink with the batch.
    """

    def __init__(
        self, forward: Callable[..., Any], cache: Cache, visible: Tensor, model: nn.Module, *row_inputs: Tensor
    ):
        self.visible, self.is_plain = visible, runs_plainly(model)
        # This saves a CPU some time in each small operation, but a user's hook may need tensors that allow gradients.
        self.forward = torch.inference_mode()(forward) if visible.is_cpu and self.is_plain else forward
        self.length, self.row_inputs = visible.shape[1], row_inputs
        self.cursor = torch.tensor([self.length], device=visible.device)
        cursors = {layer.keys.device: self.cursor.to(layer.keys.device) for layer in cache.layers}
        self.cursors = list((cursors | {self.cursor.device: self.cursor}).values())
        self.layers = cache.layers = [SlotLayer(layer, cursors[layer.keys.device]) for layer in cache.layers]
        self.replay: Replay | None = None

    def __call__(self, token: Tensor) -> Any:
        if self.length == self.visible.shape[1]:
            self._make_room()
        self.replay = self.replay or Replay(self.is_plain)
        output = self.replay(self._step, token)
        self.length += 1
        for layer in self.layers:
            layer.length = self.length
        return output

    def shrink(self, kept: Tensor) -> None:
        keep_rows(self.layers, kept)
        self.visible, self.replay = self.visible[kept], None
        self.row_inputs = tuple(each[kept] for each in self.row_inputs)

    def _step(self, token: Tensor) -> Any:
        output = self.forward(token, self.visible.index_fill_(1, self.cursor, True), *self.row_inputs)
        for cursor in self.cursors:
            cursor += 1
        return output

    def _make_room(self) -> None:
        rows, length = self.visible.shape
        wanted = GPU_ROOM_OVER_ALL_ROWS // rows if self.visible.is_cuda else int(length * CPU_ROOM_SHARE)
        room = min(max(wanted, MIN_ROOM), MAX_ROOM)
        room += -(self.length + room) % SLOT_MULTIPLE
        self.visible, self.replay = F.pad(self.visible, (0, room)), None
        for layer in self.layers:
            layer.add_room(room)
