"""Checkpoints of format 1 keep loading, with the outputs that they had. Never write these fixtures again."""

from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.hub.outputs import AUTO_CLASSES, BRIDGE, load, outputs

FIXTURES = Path(__file__).parents[1] / "fixtures/format_1"


@pytest.mark.rounding
@pytest.mark.parametrize("name", AUTO_CLASSES)
def test_a_checkpoint_of_format_1_gives_its_outputs(name, monkeypatch):
    monkeypatch.chdir(FIXTURES)  # the bridge names the folder `llm` and checks its weights, and holds its translator
    parts = load(name, name)
    assert parts[0].config.format_version == 1 and (name != BRIDGE or parts[0].llm_lora is not None)
    assert_close(outputs(*parts), load_file(f"{name}/expected.safetensors"), atol=1e-4, rtol=1e-4)
