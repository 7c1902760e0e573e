"""Defines the LM head, which is untied, tied, or tied with a low-rank correction."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .configuration_lmtools import LMToolsConfig

BARRED_LOGIT = -1e4
"""This gives a probability of exactly 0. It is finite even in fp16, so differences of logits never become NaN."""


class Head(nn.Linear):
    """Computes `logit_i = (weight + correction_up @ correction_down)_i . h`. If tied, `weight` is the embedding matrix.

    Args:
        config: the model's configuration.
        suppressed_id: a token that is never predicted. Barring it here keeps the loss, the sampler and the likelihood
            consistent.
    """

    def __init__(self, config: LMToolsConfig, suppressed_id: int | None) -> None:
        super().__init__(config.hidden_size, config.vocab_size, bias=False)
        self.suppressed_id = suppressed_id
        rank = config.head_correction_rank
        self.set_correction(torch.empty(config.vocab_size, rank), torch.empty(rank, config.hidden_size))

    def set_correction(self, up: Tensor, down: Tensor) -> None:
        """Sets the correction's factors, `(vocab, rank)` and `(rank, hidden)`. A rank of 0 removes the correction."""
        self.correction_up = nn.Parameter(up.contiguous()) if len(down) else None
        self.correction_down = nn.Parameter(down.contiguous()) if len(down) else None

    def set_weight(self, weight: nn.Parameter) -> None:
        """Replaces the weight, whose vocabulary size may differ. New tokens start with a correction of zero."""
        self.weight, self.out_features = weight, len(weight)
        if (up := self.correction_up) is not None:
            self.correction_up = nn.Parameter(F.pad(up.data, (0, 0, 0, len(weight) - len(up))), up.requires_grad)

    @torch.no_grad()
    def fold_correction(self) -> None:
        """Gives the head a weight of its own that includes the correction, and removes the correction."""
        rows = self.rows().clone()
        self.set_correction(rows[:, :0], rows[:0])
        self.weight = nn.Parameter(rows, self.weight.requires_grad)

    def forward(self, hidden: Tensor, loss: Callable[["Head", Tensor], Tensor] | None = None) -> Tensor:
        """Returns the logits, or `loss(self, hidden)`. The loss runs in here since FSDP gathers weights per call."""
        return self.logits(hidden) if loss is None else loss(self, hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.project(hidden, self.logit_bias(self.weight))
        if self.correction_up is None or self.correction_down is None:
            return logits
        return logits + F.linear(F.linear(hidden, self.correction_down), self.correction_up)

    def project(self, hidden: Tensor, bias: Tensor | None) -> Tensor:
        """Applies `weight` alone. The runtime replaces this method with a faster kernel."""
        return F.linear(hidden, self.weight, bias)

    def rows(self) -> Tensor:
        """Returns the effective weight `(vocab, hidden)`, which includes any correction."""
        if self.correction_up is None or self.correction_down is None:
            return self.weight
        return self.weight + self.correction_up @ self.correction_down

    def logit_bias(self, table: Tensor) -> Tensor | None:
        """Returns the bias that rules out the barred token and any padding rows of `table` beyond the vocabulary."""
        if self.suppressed_id is None and len(table) == self.out_features:
            return None
        ids = torch.arange(len(table), device=table.device)
        is_barred = (ids >= self.out_features) | (ids == (-1 if self.suppressed_id is None else self.suppressed_id))
        return is_barred.to(table.dtype) * BARRED_LOGIT
