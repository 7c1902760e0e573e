"""Runs a small model without the package's runtime: with a dense mask, stock attention and stock `generate`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache, GenerationMixin

from .layers import AttentionInputs
from .masks import AttentionPattern, TokenPositions, dense_mask

LOSS_CHUNK_ROWS = 1024
Rotation = tuple[Tensor, Tensor] | None


class BlockDecoder:
    """Computes one block's hidden states for the diffusion sampler, with a KV cache of the finished blocks.

    The sampler changes `ids` in place between calls.
    """

    def __init__(self, model: Any, ids: Tensor, is_real: Tensor, block_size: int, use_cache: bool) -> None:
        self.model, self.ids, self.size, self.use_cache = model, ids, block_size, use_cache
        self.places = model.model.locate(ids, is_real, None)
        self.columns = torch.arange(ids.shape[1], device=ids.device)
        self.cache, self.finished = DynamicCache(), 0

    def states(self, start: int) -> Tensor:
        """Returns the hidden states of the block that begins at column `start`. Earlier blocks must be finished."""
        first, stop = min(self.finished, self.cache.get_seq_length()), start + self.size
        self.cache.crop(first - self.cache.get_seq_length())
        self.finished = start
        return self.read(self.columns[first:stop], stop)[:, start - first :]

    def read(self, columns: Tensor, keys: int | None = None) -> Tensor:
        """Runs the backbone on these columns, with the first `keys` columns as attention keys (by default all)."""
        places, seen = (TokenPositions(*(field[:, part] for field in self.places)) for part in (columns, slice(keys)))
        mask, cache = dense_mask(places, seen, self.model.config.block_size), self.cache if self.use_cache else None
        return self.model.model(self.ids[:, columns], mask, cache=cache, use_cache=False, places=places)[0]


class LMToolsExecutor:
    """Runs a small model's layers, loss and generation. `hf_lmtools.runtime` has a faster subclass."""

    def run_layers(self, backbone: Any, hidden: Tensor, pattern: AttentionPattern, rotation: Rotation) -> Tensor:
        shared = AttentionInputs(*pattern.as_mask(hidden.dtype), rotation)
        for layer in backbone.layers:
            hidden = layer(hidden, shared, cache=pattern.cache)
        return hidden

    def summed_loss(self, head: nn.Module, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Sums the weighted cross-entropy of states `(tokens, hidden)`, with only one chunk of logits in memory."""

        def loss(hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
            return (F.cross_entropy(head(hidden).float(), targets, reduction="none") * weights).sum()

        chunks = zip(*(each.split(LOSS_CHUNK_ROWS) for each in (hidden, targets, weights)), strict=True)
        return torch.stack([checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks]).sum()

    def generate(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        return GenerationMixin.generate(model, *args, **kwargs)

    def block_decoder(self, model: Any, ids: Tensor, is_real: Tensor, block_size: int, use_cache: bool) -> BlockDecoder:
        return BlockDecoder(model, ids, is_real, block_size, use_cache)
