"""An MDLM's canvas: the block of a fixed length that it was trained to write each text in."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def on_the_canvas(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the backbone read a shorter text as the start of a canvas whose rest is still masked.

    A caller that says where its tokens stand, as the loss and the sampler do, gets exactly what it passes.
    """

    @functools.wraps(forward)
    def fill(
        self: Any, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        is_placed = any(each is not None for each in (*args, *map(kwargs.get, ("position_ids", "cache", "places"))))
        size = self.config.canvas_length if self.config.objective == "block_diffusion" else None
        if not size or input_ids is None or is_placed or (attention_mask is not None and attention_mask.ndim != 2):
            return forward(self, input_ids, attention_mask, *args, **kwargs)
        is_real, length = torch.ones_like(input_ids) if attention_mask is None else attention_mask, input_ids.shape[1]
        missing = size - is_real.sum(1, keepdim=True)
        if (most := int(missing.max())) <= 0:
            return forward(self, input_ids, attention_mask, *args, **kwargs)
        is_added = torch.arange(most, device=input_ids.device) < missing
        ids, mask = F.pad(input_ids, (0, most), value=self.config.mask_token_id), torch.cat([is_real, is_added], dim=1)
        wants_tuple = kwargs.pop("return_dict", None) is False
        output = forward(self, ids, mask, *args, **kwargs, return_dict=True)
        output.last_hidden_state = output.last_hidden_state[:, :length]
        if output.hidden_states:
            output.hidden_states = tuple(each if each is None else each[:, :length] for each in output.hidden_states)
        return output.to_tuple() if wants_tuple else output

    return fill
