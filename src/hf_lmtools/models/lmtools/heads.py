"""The head: untied, tied, or tied with a low-rank correction."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .configuration_lmtools import LMToolsConfig

BARRED_LOGIT = -1e4
"""Gives a probability of exactly 0, and unlike minus infinity survives subtraction and fp16."""


class Head(nn.Linear):
    """`logit_i = (weight + correction_up @ correction_down)_i . h`. Tying makes `weight` the embedding table.

    Args:
        barred_id: a token that is never predicted. The loss, the sampler and the likelihood all get it from here.
    """

    def __init__(self, config: LMToolsConfig, barred_id: int | None) -> None:
        super().__init__(config.hidden_size, config.vocab_size, bias=False)
        self.barred_id = barred_id
        rank = config.head_correction_rank
        self.set_correction(torch.empty(config.vocab_size, rank), torch.empty(rank, config.hidden_size))

    def set_correction(self, up: Tensor, down: Tensor) -> None:
        """Takes `(vocab, rank)` and `(rank, hidden)`. Rank 0 is no correction."""
        self.correction_up = nn.Parameter(up.contiguous()) if len(down) else None
        self.correction_down = nn.Parameter(down.contiguous()) if len(down) else None

    def set_weight(self, weight: nn.Parameter) -> None:
        """Takes a table of another vocabulary size too. New tokens start with no correction."""
        self.weight, self.out_features = weight, len(weight)
        if (up := self.correction_up) is not None:
            self.correction_up = nn.Parameter(F.pad(up.data, (0, 0, 0, len(weight) - len(up))), up.requires_grad)

    @torch.no_grad()
    def fold_correction(self) -> None:
        """Makes `rows` a table of the head's own."""
        rows = self.rows().clone()
        self.set_correction(rows[:, :0], rows[:0])
        self.weight = nn.Parameter(rows, self.weight.requires_grad)

    def forward(self, hidden: Tensor, loss: Callable[["Head", Tensor], Tensor] | None = None) -> Tensor:
        """The logits, or what `loss` makes of this head and the states: FSDP gathers the weights for one call."""
        return self.logits(hidden) if loss is None else loss(self, hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.project(hidden, self.logit_bias(self.weight))
        if self.correction_up is None or self.correction_down is None:
            return logits
        return logits + F.linear(F.linear(hidden, self.correction_down), self.correction_up)

    def project(self, hidden: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(hidden, self.weight, bias)

    def rows(self) -> Tensor:
        """The vector that each token's logit is a dot product with, `(vocab, hidden)`."""
        if self.correction_up is None or self.correction_down is None:
            return self.weight
        return self.weight + self.correction_up @ self.correction_down

    def logit_bias(self, table: Tensor) -> Tensor | None:
        """Returns the bias that rules out the barred token, and any rows of `table` past the vocabulary."""
        if self.barred_id is None and len(table) == self.out_features:
            return None
        ids = torch.arange(len(table), device=table.device)
        is_barred = (ids >= self.out_features) | (ids == (-1 if self.barred_id is None else self.barred_id))
        return is_barred.to(table.dtype) * BARRED_LOGIT
