"""Runs any language model and reduces its logits to token statistics, computing only the logits that are needed."""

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

# These sizes are large enough to keep a GPU busy, and small enough to suit a CPU's caches.
TOKENS_PER_CALL = {"cpu": 2048, "other": 32_768}
LOGITS_AT_ONCE = {"cpu": 2**23, "other": 2**27}
FIXED_TOKENS_PER_CALL = 8192
MAX_WHOLE_LOGITS, ASSUMED_VOCAB_SIZE = 2**27, 2**16
LOG_ZERO = -1e9  # It is finite so that sums and differences never become NaN.

Head = Callable[[Tensor], Tensor]


class Network:
    """Wraps a Transformers model, or any callable from ids to logits.

    The head runs separately from the body, and batches are padded, only if a probe on a few tokens shows that this
    leaves the logits unchanged.

    Args:
        model: the model or callable.
        batch_size: the maximum number of rows per forward pass. The default depends on their length and the device.
        with_confidence: whether the statistics also include the top-1 probability and its margin over the top-2.

    Attributes:
        excluded_id: a token whose logit is removed before the softmax.
        num_embeddings: the number of ids that the model accepts, if that is known.
        splits_head: whether the head runs separately, on the needed positions only.
        sees_ahead: whether the logits at a position depend on later tokens.
    """

    def __init__(self, model: Any, batch_size: int | None = None, with_confidence: bool = False) -> None:
        self.model, self.batch_size, self.with_confidence = model, batch_size, with_confidence
        self.excluded_id: int | None = None
        self.num_embeddings: int | None = None
        weight = next(model.parameters(), None) if isinstance(model, nn.Module) else None
        self.device = torch.device("cpu") if weight is None else weight.device
        self._device_kind = "cpu" if self.device.type == "cpu" else "other"
        self.tokens_per_call, self.vocab_size = TOKENS_PER_CALL[self._device_kind], ASSUMED_VOCAB_SIZE
        self.splits_head = self.sees_ahead = False
        if isinstance(model, PreTrainedModel):
            self._probe()

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def with_fixed_calls(self) -> "Network":
        """Returns a copy that ignores `batch_size`, with calls small enough for any model that fits the device."""
        fixed = copy.copy(self)
        fixed.batch_size, fixed.tokens_per_call = None, min(self.tokens_per_call, FIXED_TOKENS_PER_CALL)
        return fixed

    def rows_per_call(self, length: int) -> int:
        tokens = self.tokens_per_call
        if not self.splits_head:
            tokens = min(tokens, MAX_WHOLE_LOGITS // self.vocab_size)
        return self.batch_size or max(tokens // length, 1)

    def token_stats(self, ids: Tensor, positions: list[Ints], targets: Ints, **inputs: Any) -> list[Floats]:
        """Runs the model on `ids`, and returns the statistics of the `targets`.

        `positions` holds groups of indices into the flattened batch. The result has one array `(indices, stats)` per
        group.
        """
        # These copies come first, since after the forward pass they would have to wait for the GPU.
        places, wanted = self.tensor(np.concatenate(positions)), self.tensor(targets)
        with fast_linear(self.device):
            hidden, head = self._run(ids, inputs)
            hidden, size = hidden.flatten(0, 1), max(LOGITS_AT_ONCE[self._device_kind] // self.vocab_size, 1)
            chunks = zip(places.split(size), wanted.split(size), strict=True)
            stats = torch.cat([self._stats(head(hidden[rows]), tokens) for rows, tokens in chunks]).cpu().double()
        if stats.isnan().any():
            raise ValueError("The model's logits contain NaN. Check its weights, or run it in fp32.")
        return np.split(stats.clamp(min=LOG_ZERO).numpy(), np.cumsum(list(map(len, positions)))[:-1])

    def _run(self, ids: Tensor, inputs: dict[str, Any]) -> tuple[Tensor, Head]:
        """Returns the hidden states, and the function that turns some of them into logits."""
        if not self.splits_head:
            output = self.model(ids, **inputs)
            logits = output if isinstance(output, Tensor) else output.logits if hasattr(output, "logits") else output[0]
            if logits.shape[:-1] != ids.shape:
                raise ValueError(f"The output has shape {tuple(logits.shape)}. Return (batch, seq, vocab) logits.")
            self.vocab_size = logits.shape[-1]
            return logits, lambda rows: rows
        return body_of(self.model)(ids, **inputs).last_hidden_state, head_of(self.model)

    def _stats(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.excluded_id is not None and self.excluded_id < logits.shape[1]:
            logits[:, self.excluded_id] = -torch.inf
        log_probabilities = logits.log_softmax(-1)
        log_w = log_probabilities.gather(1, targets[:, None].to(logits.device))
        if not self.with_confidence:
            return log_w
        best = log_probabilities.topk(2).values.exp()
        return torch.cat([log_w, best[:, :1], best[:, :1] - best[:, 1:]], dim=1)

    def _probe(self) -> None:
        """Runs a few tokens to learn the vocabulary size, whether the model is causal, and whether its head splits."""
        model = self.model
        if model.config.is_encoder_decoder or model.get_output_embeddings() is None:
            raise ValueError(f"A {type(model).__name__} cannot be scored. Pass a causal or a masked LM with its head.")
        self.num_embeddings = count = len(model.get_input_embeddings().weight)
        ids = (count // 2 + torch.tensor([[0, 1, 2, 3], [0, 1, 3, 2]], device=self.device)) % count
        ids = ids[:, : min(getattr(model.config, "max_position_embeddings", None) or 4, 4)]
        self._probe_ids, expected = ids, model(ids).logits.float()
        self.vocab_size = expected.shape[-1]
        self._tolerance = max(1e-4, 8 * torch.finfo(model.dtype).eps) * expected.clamp(min=-100).norm()
        # Rows of one batch are rounded alike, so a much tighter tolerance applies.
        self.sees_ahead = bool((expected[1, :2] - expected[0, :2]).norm() > self._tolerance / 16)
        self.splits_head = has_separable_head(model, ids)

    @functools.cached_property
    def can_pad(self) -> bool:
        """Returns whether masked right padding leaves the logits unchanged. It does not in ConvBERT, for example."""
        if not isinstance(self.model, PreTrainedModel):
            return False
        ids = self._probe_ids
        mask = (torch.arange(ids.shape[1], device=self.device) < 2).long().expand_as(ids)
        padded, alone = self.model(ids, attention_mask=mask).logits[:, :2], self.model(ids[:, :2]).logits
        return padded.shape == alone.shape and bool((padded.float() - alone.float()).norm() <= self._tolerance)
