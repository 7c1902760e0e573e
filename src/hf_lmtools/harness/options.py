"""Interprets the options that the harness passes to every backend."""

import torch

from ..models.common.loading import default_device

HARNESS_DEFAULT_DEVICE = "cuda:0"


def chosen_device(device: str | None) -> torch.device:
    """Returns the device to use. The harness passes "cuda:0" by default, even on a machine with no GPU."""
    return default_device() if device in (None, HARNESS_DEFAULT_DEVICE) else torch.device(str(device))


def chosen_batch_size(batch_size: int | str | None) -> int | None:
    """Returns the batch size as a number, or `None` if the backend should choose it."""
    if batch_size is None or str(batch_size).startswith("auto"):
        return None
    if not str(batch_size).isdecimal() or int(batch_size) < 1:
        raise ValueError(f"`batch_size` is {batch_size!r}. Pass a whole number of at least 1, or 'auto'.")
    return int(batch_size)
