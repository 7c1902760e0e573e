from pathlib import Path

import pytest
import transformers
from huggingface_hub import constants
from hypothesis import settings

from tests.tiny import Backbones

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def backbones(tmp_path_factory):
    return Backbones(tmp_path_factory.mktemp("backbones"))


@pytest.fixture(autouse=True)
def own_synthesis_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "models/nllb-mini").is_dir():
        pytest.skip("needs the corpora and the small translator in ../shared")
    return folder
