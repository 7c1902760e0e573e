"""The two trained mappings: from the encoder into the LLM, and from the LLM into the decoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...nn.ragged import length_mask

NORM_EPS = 1e-6
# Adam moves every weight by about the learning rate a step. An offset is one weight, where an output of the mapping
# sums a thousand, so offsets are scaled up to learn at the mapping's pace.
OFFSET_GAIN = 150.0


class MappingBlock(nn.Module):
    def __init__(self, in_width: int, inner_width: int, out_width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(in_width, eps=NORM_EPS)
        self.up = nn.Linear(in_width, inner_width)
        self.down = nn.Linear(inner_width, out_width)

    def forward(self, states: Tensor, inner_offset: Tensor | None = None) -> Tensor:
        inner = self.up(self.norm(states.to(self.norm.weight.dtype)))
        return self.down(F.silu(inner if inner_offset is None else inner + inner_offset))


class EncoderMapping(nn.Module):
    def __init__(self, encoder_width: int, llm_width: int, ratio: int, num_offsets: int, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.block = MappingBlock(encoder_width, ratio * encoder_width, llm_width)
        self.boundary = nn.Parameter(torch.empty(llm_width))
        self.prompt_offsets = nn.Parameter(torch.empty(num_offsets, llm_width)) if num_offsets else None

    def forward(self, states: Tensor, mask: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns each row's mapped states and then the boundary, row after row, and the prompt's offsets."""
        lengths = mask.sum(1)
        slots = length_mask(lengths + 1)
        is_state = (slots.cumsum(1) <= lengths[:, None])[slots]
        mapped = self.block(states[mask]).to(self.boundary.dtype)
        filled = self.boundary.expand(len(is_state), -1).index_put((is_state,), mapped)
        offsets = None if self.prompt_offsets is None else self.prompt_offsets * (self.scale * OFFSET_GAIN)
        return filled * self.scale, offsets


class DecoderMapping(nn.Module):
    def __init__(self, llm_width: int, decoder_width: int, token_width: int | None) -> None:
        super().__init__()
        inner = 2 * llm_width
        self.first = MappingBlock(llm_width, inner, inner)
        self.second = MappingBlock(inner, inner, decoder_width)
        self.token = nn.Linear(token_width, inner, bias=False) if token_width else None

    def forward(self, states: Tensor, token_embeds: Tensor) -> Tensor:
        """A state holds only the odds of the next token. The embedding says which one was chosen."""
        chosen = None
        if self.token is not None:
            chosen = self.token(
                F.rms_norm(token_embeds.to(self.token.weight.dtype), token_embeds.shape[-1:], eps=NORM_EPS)
            )
        return self.second(self.first(states, chosen))
