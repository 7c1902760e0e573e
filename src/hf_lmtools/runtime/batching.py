"""How many texts a model writes at once. A step reads the weights once, however many rows it has."""

from collections.abc import Callable, Sequence
from itertools import islice

import torch
from transformers import PreTrainedModel

from ..models.common.modules import is_on_one_device

LLM_ROWS, TRANSLATOR_ROWS = 32, 64
MAX_GPU_ROWS, GPU_MEMORY_SHARE = 512, 0.25
MAX_CPU_LLM_ROWS, MAX_CPU_TRANSLATOR_ROWS, CPU_ROOM = 64, 256, 2 * 2**30
WIDTHS_OF_ACTIVATIONS, BYTES_PER_LOGIT = 12, 12  # held for a token while the prompts are read; over all its copies


def rows_at_once(model: PreTrainedModel, tokens: int, copies: int = 1) -> int:
    """Returns a batch size for rows of at most `tokens`, each of which becomes `copies` rows by beams or languages."""
    rows = TRANSLATOR_ROWS if model.config.is_encoder_decoder else LLM_ROWS
    room, most = _limits(model)
    fitting = min(room / (copies * row_bytes(model, tokens)), most)
    while 2 * rows <= fitting:  # in doublings, so that a little more or less memory seldom changes the batches
        rows *= 2
    return rows


def _limits(model: PreTrainedModel) -> tuple[float, int]:
    """The bytes and the rows up to which a batch may grow."""
    if model.device.type not in ("cpu", "cuda") or not is_on_one_device(model):
        return 0, 0
    if model.device.type == "cpu":
        return CPU_ROOM, MAX_CPU_TRANSLATOR_ROWS if model.config.is_encoder_decoder else MAX_CPU_LLM_ROWS
    # The card's free memory would make the batches, and so in bf16 the words, depend on who else is using it.
    total = torch.cuda.get_device_properties(model.device).total_memory
    return GPU_MEMORY_SHARE * (total - model.get_memory_footprint()), MAX_GPU_ROWS


def row_bytes(model: PreTrainedModel, tokens: int) -> int:
    config = model.config if model.config.is_encoder_decoder else model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
    cache = 2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * head_width
    a_token = (cache + WIDTHS_OF_ACTIVATIONS * config.hidden_size) * model.dtype.itemsize
    return tokens * a_token + BYTES_PER_LOGIT * config.vocab_size


def batches_by_length(texts: Sequence[str], size: int | Callable[[str], int]) -> list[list[int]]:
    """Indices in batches of similar length; the longest come first, so that a lack of memory shows soon.

    A batch's `size` may depend on its longest text.
    """
    order = iter(sorted(range(len(texts)), key=lambda index: -len(texts[index])))
    return [[first, *islice(order, (size(texts[first]) if callable(size) else size) - 1)] for first in order]
