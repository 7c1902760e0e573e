"""Scores held-out text with the same masking noise each time."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.utils.data import DataLoader
from transformers import PreTrainedModel

from ...data.packed_text import PackedText


@contextmanager
def same_noise(device: torch.device) -> Iterator[None]:
    """Fixes the seed so that evaluations are comparable, and restores the training's random state afterwards."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(0)
        yield


@torch.no_grad()
def loss_per_token(model: PreTrainedModel, text: PackedText, batch_size: int = 32) -> float:
    """Computes a model's loss over a whole text, weighting every token equally.

    `Trainer`'s `eval_loss` is a mean over batches instead. The masking noise is the same on every call.

    Args:
        model: a model with a language modelling head.
        text: the packed text to score.
        batch_size: the number of rows per forward pass.

    Returns:
        The summed loss divided by `text.num_tokens`, in nats. Its exponential is a causal model's perplexity.
    """
    total, was_training = torch.zeros((), device=model.device), model.training
    model.eval()
    with same_noise(model.device):
        for batch in DataLoader(text, batch_size):
            inputs = {name: column.to(model.device) for name, column in batch.items()}
            total += model(**inputs, skip_logits=True, use_cache=False, num_items_in_batch=text.num_tokens).loss
    model.train(was_training)
    return float(total)
