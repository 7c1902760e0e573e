"""Everything that makes the models fast: packed rows, the decoding loop, CUDA graphs and compiling.

A model hands its expensive steps to an executor, whose plain version lives beside it. `install` puts the fast ones in
its place. They change only the rounding, and each of their paths is checked on its first use (see `fallback`).
"""

from ..models.lmtools.backbone import LMToolsModel
from ..models.xbridge.executor import XBridgeExecutor
from ..models.xbridge.loading_xbridge import XBridgePreTrainedModel
from .lmtools import FastLMToolsExecutor


def install() -> None:
    """Gives the fast executors to all models that are built from now on."""
    LMToolsModel.make_executor = FastLMToolsExecutor
    XBridgePreTrainedModel.make_executor = _fast_xbridge_executor


def _fast_xbridge_executor() -> XBridgeExecutor:
    # This import registers an attention function with Transformers and two operators with torch, so it waits until now.
    from .xbridge import FastXBridgeExecutor

    return FastXBridgeExecutor()
