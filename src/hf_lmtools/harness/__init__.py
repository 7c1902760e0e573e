"""Importing this package adds the backends `tube` and `xbridge` to lm-evaluation-harness."""

try:
    import lm_eval.models  # noqa: F401 - The harness loads its own backends only if none is registered yet.
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("The backends need lm-eval. Install it, or the extra hf-lmtools[harness].") from error

from .backends import TubeLM, XBridgeLM

__all__ = ["TubeLM", "XBridgeLM"]
