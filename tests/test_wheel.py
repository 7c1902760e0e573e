"""The package as it is installed from a wheel, away from the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.tiny import write_corpus

ROOT = Path(__file__).parents[1]
PROGRAM = """
import sys
import evaluate, hf_lmtools
from hf_lmtools_command import main

assert hf_lmtools.__file__.startswith(sys.argv[1])
assert main(["quickstart", "--config=quickstart", "--output_dir=out", *sys.argv[2:]]) == 0
assert main(["publish", "--model=out", "--repo_id=owner/bridge", "--bundle_local", "--dry-run"]) == 0
assert type(evaluate.load(hf_lmtools.metric_path("tube"))).__name__ == "Tube"
"""


@pytest.mark.rounding
def test_a_wheel_runs_the_quickstart_and_finds_its_recipes_cards_and_metric(backbones, tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    sources = [path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert [path for path in sources if not (site / path.relative_to(ROOT / "src")).exists()] == []

    flags = [f"--translator={backbones['nllb']}", f"--llm={backbones['llama']}", f"--data={write_corpus(tmp_path)}"]
    flags += ["--warm_start.encoder_steps=1", "--warm_start.decoder_steps=1", "--route_rows=0"]
    flags += ["--stage1.max_steps=1", "--stage1_decoder.max_steps=1", "--training.scored_rows=0"]
    environment = os.environ | {"PYTHONPATH": str(site), "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    environment["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    options = {"cwd": tmp_path, "env": environment, "stdout": subprocess.PIPE, "encoding": "utf-8", "check": True}
    printed = subprocess.run([sys.executable, "-c", PROGRAM, site, *flags], **options).stdout
    assert all(text in printed for text in ("plain translation", "# owner/bridge", "| stage1 |", "modeling_xbridge.py"))
