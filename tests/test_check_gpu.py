import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[1] / "scripts/check_gpu"


def check(folder, *words):
    """Runs the script as on a machine that has neither `datasets` nor `evaluate`."""
    (folder / "sitecustomize.py").write_text("import sys; sys.modules.update(datasets=None, evaluate=None)")
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(folder)}
    return subprocess.run(
        [SCRIPT, "--output=out.jsonl", *words], cwd=folder, env=environment, capture_output=True, text=True
    )


def lines_in(folder):
    return list(map(json.loads, (folder / "out.jsonl").read_text().splitlines()))


@pytest.mark.slow
def test_the_cpu_twin_runs_the_gpu_tests_and_every_suite(tmp_path):
    result = check(tmp_path, "--cpu")
    assert result.returncode == 0, result.stderr[-4000:]
    steps = {line["step"]: line for line in lines_in(tmp_path) if "step" in line}
    assert list(steps) == ["tests", "xbridge", "lm", "likelihood", "interfaces"] and steps["tests"]["passed"] > 60
    rates = {line["case"]: line["rate"] for line in lines_in(tmp_path) if "case" in line}
    assert len(rates) > 25 and min(rates.values()) > 0 and "translate: pipeline" in rates


def test_a_step_that_runs_out_of_time_fails_the_check_and_is_named(tmp_path):
    result = check(tmp_path, "--cpu", "--seconds=0", "lm")
    assert result.returncode == 1 and "scripts/check_gpu lm" in result.stdout
    assert lines_in(tmp_path)[-1]["status"] == "out of time"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_machine_without_a_gpu_does_not_pass(tmp_path):
    result = check(tmp_path)
    assert result.returncode == 2 and "no CUDA GPU" in result.stderr
