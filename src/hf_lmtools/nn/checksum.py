"""A checksum that tells whether a model still has the weights it was loaded with."""

import torch
from torch import nn

from .placement import loaded_parameters

CHUNK = 1 << 22
ODD_MULTIPLIER = 12347


@torch.no_grad()
def weight_checksum(module: nn.Module) -> str:
    """Sums the weights' bf16 bit patterns, plain and scrambled, on the device where they lie.

    It ignores the dtype that weights were loaded in, and their names and order, which Transformers changes between
    releases. It guards against accidents, not against tampering.
    """
    total = torch.zeros(2, dtype=torch.int64, device="cpu")
    for parameter in loaded_parameters(module):
        sums = torch.zeros_like(total, device=parameter.device)
        for chunk in parameter.flatten().split(CHUNK):
            bits = chunk.to(torch.bfloat16).view(torch.int16)
            scrambled = (bits * ODD_MULTIPLIER).add_(1).mul_(bits)
            sums += torch.stack([each.sum(dtype=torch.int32) for each in (bits, scrambled)])  # only 32 bits are kept
        total += sums.cpu()
    return "".join(f"{part % 2**32:08x}" for part in total.tolist())
