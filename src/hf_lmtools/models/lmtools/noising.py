"""Which tokens the masked and the diffusion objective hide, and how much each hidden token's loss weighs.

Each function returns weights `(batch, seq)`, with 0 for a token that stays shown. Over the draws every target's weight
averages 1, so the loss is divided by the number of targets, which Trainer can count before any noise is drawn.
Random numbers are drawn for the targets alone and in one call, so that on a CPU the same seed hides the same tokens
however the texts are padded, packed or split into batches.
"""

import torch
from torch import Tensor

from .masks import Places


def masking_weights(is_target: Tensor, probability: float) -> Tensor:
    """Hides each target by itself."""
    draws = torch.rand(int(is_target.sum()), device=is_target.device)
    return _spread((draws < probability) / probability, is_target)


def diffusion_weights(is_target: Tensor, places: Places, block_size: int | None) -> Tensor:
    """Hides `k` of each block's `n` targets, with `k` uniform in `1..n`, and weighs them by `n / k`.

    The weighted loss is an unbiased estimate of the negative ELBO. Drawing a time `t` and weighing by `1 / t` has the
    same mean, but an infinite variance.
    """
    rows = torch.arange(len(is_target), device=is_target.device)[:, None].expand_as(is_target)
    names = torch.stack([rows, places.document, places.blocks(block_size)], dim=-1)[is_target]
    starts = (names.diff(dim=0, prepend=names[:1] - 1) != 0).any(1)
    block = starts.cumsum(0) - 1
    first, size = starts.nonzero()[:, 0][block], block.bincount()[block]

    order_draws, count_draws = torch.rand(len(block), 2, device=block.device).unbind(1)
    shuffled = order_draws.argsort()
    rank = shuffled[block[shuffled].argsort(stable=True)] - first  # within each block, a permutation of 0..n-1
    hidden_count = (count_draws[first] * size).long().clamp(max=size - 1) + 1
    return _spread((rank < hidden_count) * size / hidden_count, is_target)


def _spread(weights: Tensor, is_target: Tensor) -> Tensor:
    return weights.new_zeros(is_target.shape).masked_scatter(is_target, weights)
