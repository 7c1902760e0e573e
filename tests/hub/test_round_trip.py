"""Push, then load in a fresh process with an empty cache."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import pipeline
from transformers.dynamic_module_utils import get_relative_import_files

from hf_lmtools import log_likelihood, publish_metric
from tests.hub.helpers import every_model
from tests.hub.outputs import BRIDGE, load, outputs

EXACT = {"atol": 0, "rtol": 0}


@pytest.fixture(scope="module")
def pushed(hub, backbones):
    # A backbone with code of its own, which trusting the bridge must not run.
    llm = hub.repos["model", "makers/llm"].files
    auto_map = dict.fromkeys(["AutoConfig", "AutoModelForCausalLM"], "own.Own")
    llm["config.json"] = json.dumps(json.loads(llm["config.json"]) | {"auto_map": auto_map}).encode()
    auto_map = {"AutoTokenizer": [None, "makers/llm--own.Own"]}
    llm["tokenizer_config.json"] = json.dumps(
        json.loads(llm["tokenizer_config.json"]) | {"auto_map": auto_map}
    ).encode()
    llm["own.py"] = b"raise SystemExit('the code of a backbone was run')"

    models = every_model(backbones)
    for name, parts in models.items():
        for part in parts:
            part.push_to_hub(name)
    publish_metric("tube", "owner/my-tube")
    return models


def as_a_stranger(hub, pushed, folder, package):
    command = [sys.executable, Path(__file__).with_name("stranger.py"), folder, package]
    environment = hub.environment | {"HF_HOME": str(folder / "home"), "OMP_NUM_THREADS": str(torch.get_num_threads())}
    subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, check=True, timeout=600)
    found = torch.load(folder / "found.pt")
    for name, parts in pushed.items():
        assert_close(found[name][1], found[name][0], **EXACT)
        # Without the package there is no runtime, whose kernels round differently.
        assert_close(found[name][0], outputs(*parts), **EXACT if package == "with" else {"atol": 1e-4, "rtol": 1e-4})
        assert_close(outputs(*load(name, folder / name)), outputs(*parts), **EXACT)
        # What is saved again holds the code and the map that the package wrote, so it loads both ways too.
        published = hub.repos["model", f"owner/{name}"].files
        code = {path.name: path.read_bytes() for path in (folder / name).glob("*.py")}
        assert code == {file: content for file, content in published.items() if file.endswith(".py")}
        config = json.loads((folder / name / "config.json").read_text())
        assert config["auto_map"] == json.loads(published["config.json"])["auto_map"]
        assert config["format_version"] == 1 and "custom_pipelines" not in config
    return found


def test_without_the_package(hub, pushed, tmp_path):
    untrusted, pushing = as_a_stranger(hub, pushed, tmp_path, "without")["refusals"]
    assert "trust_remote_code=True" in untrusted  # and no bare tokenizer in the processor's place
    assert "needs the hf-lmtools package" in pushing


def test_with_the_package_and_no_trust_flag(hub, pushed, tmp_path):
    found, (model, processor) = as_a_stranger(hub, pushed, tmp_path, "with"), pushed[BRIDGE]
    options = {"src_lang": "de", "tgt_lang": "fr", "route": "mappings", "max_new_tokens": 4}
    assert found["pipeline"] == pipeline("xbridge", model=model, processor=processor)("Es regnet.", **options)
    assert found["metric"]["log_likelihood_lower"] == log_likelihood(*pushed["LMToolsForCausalLM"], [[3, 1, 4]]).lower


def test_transformers_finds_every_exported_file(pushed, tmp_path):
    """It follows `from .module import`, and would miss a module that is only imported whole."""
    for name, parts in pushed.items():
        for part in parts:
            part.save_pretrained(folder := tmp_path / name / type(part).__name__)
            (entry,) = [*folder.glob("modeling_*.py"), *folder.glob("processing_*.py")]
            assert {entry, *map(Path, get_relative_import_files(entry))} == set(folder.glob("*.py"))
