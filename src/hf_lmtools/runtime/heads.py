"""Runs any language model's head apart from its body, so that logits are made only where they are needed."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from ..models.common.modules import body_of, name_of, with_module
from .fallback import relative_error, tolerance


class _BodyOutput(BaseModelOutput):
    """Has `None` for whatever else an architecture's own output holds."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


class _Bypass(nn.Module):
    """Stands in for a model's body, and only hands on given states."""

    def __init__(self, body: nn.Module, states: Tensor) -> None:
        super().__init__()
        vars(self).update(body=body, states=states)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.body, name)

    def forward(self, *args: Any, **kwargs: Any) -> _BodyOutput:
        return _BodyOutput(last_hidden_state=self.states)


def head_of(model: PreTrainedModel) -> Callable[[Tensor], Tensor]:
    """Returns a function from the body's last states `(rows, hidden)` to logits `(rows, vocab)`.

    It runs the model itself with the body bypassed, so the head may scale, cap or transform as it likes.
    """
    path = name_of(body := body_of(model), model)

    def head(states: Tensor) -> Tensor:
        view, ids = (
            with_module(model, path, _Bypass(body, states[None])),
            states.new_zeros(1, len(states), dtype=torch.long),
        )
        if model.config.is_encoder_decoder:
            return view(encoder_outputs=(states[None],), decoder_input_ids=ids).logits[0]
        return view(ids).logits[0]

    return head


def head_parameters(model: PreTrainedModel) -> Iterator[nn.Parameter]:
    parts = [model.get_output_embeddings()] if model.config.is_encoder_decoder else model.children()
    return nn.ModuleList(part for part in parts if part is not model.base_model).parameters()


@torch.no_grad()
def has_separable_head(model: PreTrainedModel, ids: Tensor) -> bool:
    """Returns whether the body and `head_of` together give the model's own logits for these few tokens."""
    expected = model(ids).logits.flatten(0, 1)
    try:
        found = head_of(model)(body_of(model)(ids).last_hidden_state.flatten(0, 1))
    except Exception:  # An architecture may be built in any other way.
        return False
    return relative_error(found, expected) <= tolerance(model) / 2
