"""Stops a run that has diverged, before its weights can replace a good checkpoint or model."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

MAX_LOSS = 700.0  # The perplexity of a larger loss overflows a float.


def check_weights(weights: Iterable[Tensor], when: str) -> None:
    """Raises a `ValueError` if a weight is NaN or infinite. Under FSDP, every process must call this."""
    sums = [weight.detach().float().sum() for weight in weights]
    if not all(math.isfinite(each.full_tensor() if isinstance(each, DTensor) else each) for each in sums):
        raise _diverged(when, "its weights are no longer finite")


def check_losses(scores: Mapping[str, Any], when: str) -> None:
    """Raises a `ValueError` if a score whose name ends in `loss` is NaN or absurdly large."""
    for name, value in scores.items():
        if name.endswith("loss") and not value <= MAX_LOSS:
            raise _diverged(when, f"its {name} is {value:.3g}")


def _diverged(when: str, symptom: str) -> ValueError:
    return ValueError(f"Training diverged {when}: {symptom}. No model was replaced. Use a lower `learning_rate`.")


class StopOnDivergence(TrainerCallback):
    """Checks the trained weights at steps that log, save or end the run. Each check synchronises with the GPU."""

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        if control.should_log or control.should_save or control.should_training_stop:
            trained = (weight for weight in model.parameters() if weight.requires_grad)
            check_weights(trained, f"by step {state.global_step}")

    on_epoch_end = on_step_end
