"""Checks each fast path against the plain one on its first use, and turns it off if it fails."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers.utils import logging

from ..models.common.modules import is_on_one_device

logger = logging.get_logger("transformers.hf_lmtools")

MIN_TOLERANCE, ROUNDING_ERRORS = 5e-3, 16

turned_off: set[str] = set()
"""The names of the fast paths that have failed in this process."""
_passed: set[object] = set()


def works(
    name: str, variant: object, fast: Callable[[], Any], plain: Callable[[], Any], model: nn.Module | None = None
) -> bool:
    """Returns whether a fast path may be used. The first call for each variant runs both functions and compares them.

    Args:
        name: what the warning calls the path.
        variant: what may make it behave differently, such as the device and the dtype.
        fast: runs it on a sample, with no side effects.
        plain: gives the right result for that sample.
        model: what both run. If it has hooks of the user's, the check waits, so that they see only real inputs.
    """
    if name in turned_off:
        return False
    if torch.compiler.is_compiling() or (name, variant) in _passed or (model is not None and has_user_hooks(model)):
        return True
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    # The check must draw no random numbers from the real run, and save nothing for its activation checkpointing.
    with torch.random.fork_rng(devices), saved_tensors_hooks(Tensor.detach, Tensor.detach), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            with torch.no_grad():
                expected = plain()
        except Exception:  # The input is at fault, and the real call will say how.
            return True
        try:
            error = relative_error(fast(), expected)
            # With dropout, the plain path differs from itself too.
            if not error <= tolerance(model, expected) and not error <= 4 * relative_error(plain(), expected):
                raise ArithmeticError(f"its result is off by {error:.1%}")
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:
            turn_off(name, failure)
            return False
    _passed.add((name, variant))
    return True


def turn_off(name: str, cause: Exception) -> None:
    turned_off.add(name)
    logger.warning(f"{name} does not work here, so a slower path takes its place. The cause: {cause!r:.500}")


def relative_error(found: Any, expected: Any) -> float:
    """Compares tensors, or the first tensors of two tuples. Anything else counts as equal."""
    if isinstance(expected, tuple):
        return relative_error(found[0], expected[0])
    if not isinstance(expected, Tensor):
        return 0.0
    if found.shape != expected.shape:
        return torch.inf
    # The logits of suppressed tokens would outweigh all others.
    found, expected = (each.detach().float().nan_to_num().clamp(min=-100) for each in (found, expected))
    return float((found - expected).norm() / expected.norm().clamp(min=1e-12))


def tolerance(*sources: Any) -> float:
    """Returns the relative error that rounding explains, in the coarsest dtype among these and autocast's."""
    dtypes = [getattr(each[0] if isinstance(each, tuple) else each, "dtype", torch.float32) for each in sources]
    dtypes += [torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    return max(MIN_TOLERANCE, *(ROUNDING_ERRORS * torch.finfo(dtype).eps for dtype in dtypes))


def has_user_hooks(model: nn.Module) -> bool:
    """Returns whether a forward hook from outside Transformers and this package may record or steer the states."""
    hooks = (
        hook for part in model.modules() for hook in (*part._forward_pre_hooks.values(), *part._forward_hooks.values())
    )
    return not all(str(getattr(hook, "__module__", "")).startswith(("transformers.", "hf_lmtools")) for hook in hooks)


def runs_plainly(model: nn.Module) -> bool:
    """Returns whether a model is on one device and has no user's hook, which a CUDA graph would skip."""
    return is_on_one_device(model) and not has_user_hooks(model)
