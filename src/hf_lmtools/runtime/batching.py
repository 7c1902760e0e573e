"""Chooses batch sizes for generation. Large ones pay, since a decoding step reads the weights once for all rows."""

from collections.abc import Callable, Sequence
from itertools import islice

import torch
from transformers import PreTrainedModel

from ..models.common.modules import is_on_one_device

LLM_ROWS, TRANSLATOR_ROWS = 32, 64
MAX_GPU_ROWS, GPU_MEMORY_SHARE = 512, 0.25
MAX_CPU_LLM_ROWS, MAX_CPU_TRANSLATOR_ROWS, CPU_BUDGET_BYTES = 64, 256, 2 * 2**30
WIDTHS_OF_ACTIVATIONS = 12  # The prefill holds about this many hidden states per token.
BYTES_PER_LOGIT = 12  # This counts the copies that a decoding step makes.


def rows_at_once(model: PreTrainedModel, tokens: int, copies: int = 1) -> int:
    """Returns a batch size that starts at a safe minimum and doubles while its estimated memory fits the budget.

    Args:
        model: what generates.
        tokens: the most tokens that a row may reach.
        copies: how many rows each input becomes, through beams or target languages.
    """
    rows = TRANSLATOR_ROWS if model.config.is_encoder_decoder else LLM_ROWS
    budget, most = _limits(model)
    fitting = min(budget / (copies * row_bytes(model, tokens)), most)
    while 2 * rows <= fitting:  # With doublings, a little more or less memory seldom changes the batches.
        rows *= 2
    return rows


def _limits(model: PreTrainedModel) -> tuple[float, int]:
    """Returns the bytes and the rows up to which a batch may grow."""
    if model.device.type not in ("cpu", "cuda") or not is_on_one_device(model):
        return 0, 0
    if model.device.type == "cpu":
        return CPU_BUDGET_BYTES, MAX_CPU_TRANSLATOR_ROWS if model.config.is_encoder_decoder else MAX_CPU_LLM_ROWS
    # The card's free memory would make the batches, and so in bf16 the words, depend on who else is using it.
    total = torch.cuda.get_device_properties(model.device).total_memory
    return GPU_MEMORY_SHARE * (total - model.get_memory_footprint()), MAX_GPU_ROWS


def row_bytes(model: PreTrainedModel, tokens: int) -> int:
    config = model.config if model.config.is_encoder_decoder else model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
    cache = 2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * head_width
    bytes_per_token = (cache + WIDTHS_OF_ACTIVATIONS * config.hidden_size) * model.dtype.itemsize
    return tokens * bytes_per_token + BYTES_PER_LOGIT * config.vocab_size


def batches_by_length(texts: Sequence[str], size: int | Callable[[str], int]) -> list[list[int]]:
    """Returns the texts' indices in batches of similar length, longest first, so that a lack of memory shows soon.

    `size` is the batch size, or a function that gives it from a batch's longest text.
    """
    order = iter(sorted(range(len(texts)), key=lambda index: -len(texts[index])))
    return [[first, *islice(order, (size(texts[first]) if callable(size) else size) - 1)] for first in order]
