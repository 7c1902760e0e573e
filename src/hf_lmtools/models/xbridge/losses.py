"""What each loss is averaged over, and how those counts reach `forward` when a batch is split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from ...nn.cross_entropy import IGNORE_INDEX

LOSS_NAMES = ("llm_loss", "decoder_loss", "transport_loss")


@dataclass
class XBridgeOutput(ModelOutput):
    """The losses of a batch. Those that the stage does not use are `None`.

    Attributes:
        loss: their weighted sum.
        llm_loss: the LLM's cross-entropy, per English token.
        decoder_loss: the decoder's cross-entropy, per target token.
        transport_loss: the transport cost, per segment.
    """

    loss: Tensor | None = None
    llm_loss: Tensor | None = None
    decoder_loss: Tensor | None = None
    transport_loss: Tensor | None = None


def english_labels(batch: Mapping[str, Any]) -> Tensor:
    """The English answers' ids, in a batch from the processor or from `XBridgeCollator`."""
    return batch.get("shift_labels", batch["labels"])


def count_loss_items(batches: Sequence[Mapping[str, Any]]) -> Tensor:
    """Counts the English tokens, target tokens and segments of the batches of one optimiser step.

    Sum the result over processes and pass it to `forward` as `num_items_in_batch`.
    """

    def count(batch: Mapping[str, Any]) -> Tensor:
        labels, targets = english_labels(batch), batch.get("target_ids")
        target_tokens = labels.new_tensor(0) if targets is None else (targets != IGNORE_INDEX).sum()
        spans = batch.get("segment_spans")
        segments = labels.new_tensor(len(labels)) if spans is None else (spans[..., 1] > 0).sum()
        return torch.stack([(labels != IGNORE_INDEX).sum(), target_tokens, segments])

    return torch.stack([count(batch) for batch in batches]).sum(0)


def denominators(own_counts: Tensor, num_items_in_batch: Tensor | int | None) -> Tensor:
    """What to divide this batch's three summed losses by."""
    if num_items_in_batch is None:
        return own_counts
    counts = torch.as_tensor(num_items_in_batch, device=own_counts.device).flatten()
    if len(counts) == len(LOSS_NAMES):
        return counts
    # The stock Trainer counts only English tokens. This batch's share of those is its weight in all three means.
    return own_counts * (counts / own_counts[0])
