import gc
from pathlib import Path

import pytest
import transformers
from huggingface_hub import constants
from hypothesis import settings

from hf_lmtools import LMToolsModel, XBridgeForConditionalGeneration
from hf_lmtools.models.common import loading
from hf_lmtools.models.lmtools.executor import LMToolsExecutor
from hf_lmtools.models.xbridge.executor import XBridgeExecutor
from hf_lmtools.runtime import fallback
from tests.tiny import Backbones

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()


def pytest_collection_finish():
    gc.freeze()  # Each training phase ends with a collection, which would otherwise walk all the imported libraries.


def pytest_unconfigure():
    gc.unfreeze()  # Triton would report the frozen objects as leaks when Python exits.


@pytest.fixture(scope="session")
def backbones(tmp_path_factory):
    return Backbones(tmp_path_factory.mktemp("backbones"))


@pytest.fixture(autouse=True)
def own_synthesis_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.fixture(autouse=True)
def no_fast_path_is_turned_off():
    """A fallback gives the right result too, and would let a broken fast path pass its tests."""
    yield
    names = set(fallback.turned_off)
    fallback.turned_off.clear()
    assert not names


@pytest.fixture(params=["fast", "plain"])
def executor(request, monkeypatch):
    """Runs a test with the package's runtime, and as a checkpoint's own code runs without it."""
    if request.param == "plain":
        monkeypatch.setattr(LMToolsModel, "make_executor", LMToolsExecutor)
        monkeypatch.setattr(XBridgeForConditionalGeneration, "make_executor", XBridgeExecutor)
    return request.param


@pytest.fixture(params=[True, False], ids=["bf16 CPU", "plain CPU"])
def cpu_has_bf16(request, monkeypatch):
    """Makes the package choose its types as on each kind of CPU. Where bf16 is missing, torch emulates it."""
    if request.param and not loading.cpu_has_bf16():  # oneDNN does not emulate it.
        monkeypatch.setattr("hf_lmtools.runtime.onednn._HAS_X86_ONEDNN", False)
    monkeypatch.setattr(loading, "cpu_has_bf16", lambda: request.param)
    return request.param


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "models/nllb-mini").is_dir():
        pytest.skip("needs the corpora and the small translator in ../shared")
    return folder
