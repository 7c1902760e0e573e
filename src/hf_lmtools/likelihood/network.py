"""Runs any language model for just the entries that are read: no logits are kept, and most are never made."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..models.common.modules import body_of
from ..runtime.heads import has_separable_head, head_of
from ..runtime.onednn import fast_linear
from .bounds import Floats
from .lattice import Ints

# Enough to keep a GPU's matrix units busy, and few enough to stay near a CPU's caches.
TOKENS_PER_CALL = {"cpu": 2048, "other": 32_768}
LOGITS_AT_ONCE = {"cpu": 2**23, "other": 2**27}
FIXED_TOKENS_PER_CALL = 8192
MAX_WHOLE_LOGITS, UNKNOWN_VOCABULARY = 2**27, 2**16
LOG_ZERO = -1e9  # finite, so that sums and differences stay numbers

Head = Callable[[Tensor], Tensor]


class Network:
    """A Transformers model, or any callable from ids to logits.

    A model's head runs apart from its body, and its batches are padded, if a few tokens show that this changes nothing.

    Args:
        batch_size: the most rows in a call. By default, what suits their length and the device.
        with_confidence: whether answers also hold the likeliest token's probability and its lead.

    Attributes:
        barred_id: a token whose logit is removed before the softmax.
        table_size: how many ids the model takes, if that is known.
    """

    def __init__(self, model: Any, batch_size: int | None = None, with_confidence: bool = False) -> None:
        self.model, self.batch_size, self.with_confidence = model, batch_size, with_confidence
        self.barred_id: int | None = None
        self.table_size: int | None = None
        weight = next(model.parameters(), None) if isinstance(model, nn.Module) else None
        self.device = torch.device("cpu") if weight is None else weight.device
        self._kind = "cpu" if self.device.type == "cpu" else "other"
        self.tokens_per_call, self.vocabulary = TOKENS_PER_CALL[self._kind], UNKNOWN_VOCABULARY
        self.has_own_head = self.sees_ahead = False
        if isinstance(model, PreTrainedModel):
            self._probe()

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def with_fixed_calls(self) -> "Network":
        """Ignores `batch_size`, and so makes calls small enough for any model that fits the device."""
        fixed = copy.copy(self)
        fixed.batch_size, fixed.tokens_per_call = None, min(self.tokens_per_call, FIXED_TOKENS_PER_CALL)
        return fixed

    def rows_per_call(self, length: int) -> int:
        tokens = self.tokens_per_call
        if not self.has_own_head:
            tokens = min(tokens, MAX_WHOLE_LOGITS // self.vocabulary)
        return self.batch_size or max(tokens // length, 1)

    def answers(self, ids: Tensor, read: list[Ints], targets: Ints, **inputs: Any) -> list[Floats]:
        """What the model says of `targets` at the places `read` of the flattened batch: `(places, answers)` a group."""
        places, wanted = self.tensor(np.concatenate(read)), self.tensor(targets)  # before a copy has to wait for a GPU
        with fast_linear(self.device):
            states, head = self._run(ids, inputs)
            states, size = states.flatten(0, 1), max(LOGITS_AT_ONCE[self._kind] // self.vocabulary, 1)
            chunks = zip(places.split(size), wanted.split(size), strict=True)
            answers = torch.cat([self._read(head(states[places]), wanted) for places, wanted in chunks]).cpu().double()
        if answers.isnan().any():
            raise ValueError("The model's logits are not numbers. Check its weights, or run it in fp32.")
        return np.split(answers.clamp(min=LOG_ZERO).numpy(), np.cumsum(list(map(len, read)))[:-1])

    def _run(self, ids: Tensor, inputs: dict[str, Any]) -> tuple[Tensor, Head]:
        if not self.has_own_head:
            output = self.model(ids, **inputs)
            logits = output if isinstance(output, Tensor) else output.logits if hasattr(output, "logits") else output[0]
            if logits.shape[:-1] != ids.shape:
                raise ValueError(
                    f"The model turned ids {tuple(ids.shape)} into {tuple(logits.shape)}, not into logits."
                )
            self.vocabulary = logits.shape[-1]
            return logits, lambda rows: rows
        return body_of(self.model)(ids, **inputs).last_hidden_state, head_of(self.model)

    def _read(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.barred_id is not None and self.barred_id < logits.shape[1]:
            logits[:, self.barred_id] = -torch.inf
        log_probabilities = logits.log_softmax(-1)
        log_w = log_probabilities.gather(1, targets[:, None].to(logits.device))
        if not self.with_confidence:
            return log_w
        best = log_probabilities.topk(2).values.exp()
        return torch.cat([log_w, best[:, :1], best[:, :1] - best[:, 1:]], dim=1)

    def _probe(self) -> None:
        model = self.model
        if model.config.is_encoder_decoder or model.get_output_embeddings() is None:
            raise ValueError(f"A {type(model).__name__} cannot be scored. Pass a causal or a masked LM with its head.")
        self.table_size = count = len(model.get_input_embeddings().weight)
        ids = (count // 2 + torch.tensor([[0, 1, 2, 3], [0, 1, 3, 2]], device=self.device)) % count
        ids = ids[:, : min(getattr(model.config, "max_position_embeddings", None) or 4, 4)]
        self._sample, expected = ids, model(ids).logits.float()
        self.vocabulary = expected.shape[-1]
        self._tolerance = max(1e-4, 8 * torch.finfo(model.dtype).eps) * expected.clamp(min=-100).norm()
        self.sees_ahead = bool((expected[1, :2] - expected[0, :2]).norm() > self._tolerance / 16)  # rows round alike
        self.has_own_head = has_separable_head(model, ids)

    @functools.cached_property
    def can_pad(self) -> bool:
        if not isinstance(self.model, PreTrainedModel):
            return False
        ids = self._sample
        mask = (torch.arange(ids.shape[1], device=self.device) < 2).long().expand_as(ids)
        return self._agree(self.model(ids, attention_mask=mask).logits[:, :2], self.model(ids[:, :2]).logits)

    def _agree(self, found: Tensor, wanted: Tensor) -> bool:
        return found.shape == wanted.shape and bool((found.float() - wanted.float()).norm() <= self._tolerance)
