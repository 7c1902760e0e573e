"""The segments of an answer as ranges of the LLM's tokens, and the states that the decoder reads for each."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable

import torch
from torch import Tensor

from ...nn.ragged import length_mask


def token_range(count: int, end_of: Callable[[int], int], start: int, end: int) -> tuple[int, int]:
    """Which of `count` tokens touch these characters, given where in the text each token ends."""
    # Each `end_of` decodes a text, and most segments are a whole answer.
    tokens, near_end = range(count), max(count - 3, 0)
    first = 0 if end_of(0) > start else bisect_right(tokens, start, key=end_of)
    last = bisect_left(tokens, end, near_end if end_of(near_end) < end else 0, key=end_of)
    return first, min(last + 1, count)


def gather_segments(
    states: Tensor, ids: Tensor, lengths: Tensor, rows: Tensor, spans: Tensor, end_ids: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Makes each segment look like a whole answer: its own tokens, and then the next state with the end token.

    Args:
        states: of all answers, end to end, as are their `ids`.
        lengths: of each answer; `end_ids` is the end token of each.
        rows: the answer of each segment.
        spans: `(segments, 2)`, each one's first token in its answer and the token after its last.

    Returns:
        The segments' states and ids, end to end, and their mask `(segments, longest)`.
    """
    start, end = spans[:, :1], spans[:, 1:]
    mask = length_mask((end - start + 1)[:, 0])
    places = start + torch.arange(mask.shape[1], device=spans.device)
    # An answer that was cut off has no next state.
    picks = (places.minimum(lengths[rows, None] - 1) + (lengths.cumsum(0) - lengths)[rows, None])[mask]
    is_own = (places < end)[mask]
    return states[picks], ids[picks].where(is_own, end_ids[rows, None].expand_as(mask)[mask]), mask
