"""The transport loss, which pulls the mapped LLM states toward the encoder's states for the same English text."""

import torch
from torch import Tensor
from torch.nn import functional as F


def transport_cost(english: Tensor, english_mask: Tensor, mapped: Tensor, mapped_mask: Tensor) -> Tensor:
    """Returns `sum_i a_i * min_j (1 - cos(english_i, mapped_j))` for each example, with `a_i` ~ `|english_i|`.

    This is optimal transport without its second marginal, and so a lower bound on the exact cost.
    States are `(batch, seq, hidden)` and masks are boolean `(batch, seq)`.
    """
    with torch.autocast(mapped.device.type, enabled=False):  # bf16 cannot resolve cosines near 1
        english, mapped = english.float(), mapped.float()
        cosines = F.normalize(english, dim=-1) @ F.normalize(mapped, dim=-1).mT
        nearest = cosines.masked_fill(~mapped_mask[:, None], -1).amax(-1)
        mass = english.detach().norm(dim=-1) * english_mask
        return (mass * (1 - nearest)).sum(-1) / mass.sum(-1)
