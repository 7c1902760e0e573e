"""What a run may replace, what it keeps, and what it resumes from."""

import contextlib
import dataclasses
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM

from hf_lmtools import LMRecipe, LMTrainer, Phase, XBridgeTrainer, train_bridge, train_lm
from hf_lmtools.training.run_folder import RunFolder
from hf_lmtools_command import main
from tests.hub.helpers import first_release_code
from tests.models.lmtools.helpers import make_model
from tests.tiny import ENGLISH, ROWS, weights
from tests.training.helpers import AfterStep, interrupt_at
from tests.training.interrupted import QUIET, bridge_recipe, lm_recipe

FIXTURES = Path(__file__).parents[1] / "fixtures/format_1/interrupted"


class Killed(BaseException):
    pass


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_kill_at_any_change_leaves_one_whole_model_or_a_swap_that_the_next_run_completes(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_lmtools.models.common.mixins.flat_code", lambda path: {})  # Fewer files to be killed at.
    old, new = make_model(positions="learned"), make_model()

    def run(path, model, stop_after=None):
        changes = itertools.count()

        def counted(change):
            def call(*args, **kwargs):
                if stop_after is not None and next(changes) >= stop_after:  # A dead process cleans nothing up.
                    raise Killed
                return change(*args, **kwargs)

            return call

        with RunFolder(path, overwrite=True).claimed() as folder, monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(os, name, counted(getattr(os, name)))
            folder.open({"seed": 0, "data": 0})
            folder.mark_finished("lm", model.model.norm, {})
            folder.finish(LMRecipe(str(path), ENGLISH), {}, model)

    def loaded(path):
        return weights(AutoModelForCausalLM.from_pretrained(path))

    run(tmp_path / "old", old)
    for stop_after in itertools.count():
        path = shutil.copytree(tmp_path / "old", tmp_path / str(stop_after))
        with contextlib.suppress(Killed):
            run(path, new, stop_after)
            break
        if (path / "config.json").exists():
            assert_close(found := loaded(path), weights(old if len(found) == len(weights(old)) else new))
        with RunFolder(path, overwrite=True).claimed():
            assert len(loaded(path))
        run(path, new)
        assert_close(loaded(path), weights(new))
        assert not (path / "unfinished").exists()
    assert stop_after > 10


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "validation.json", "common_mixins.py", "training/recipe.yaml", "training"]
)
def test_a_users_file_that_is_in_the_way_stops_a_run_before_it_trains(tmp_path, monkeypatch, name):
    (path := tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    monkeypatch.delattr(LMTrainer, "training_step")
    monkeypatch.setattr(LMTrainer, "train", None)
    with pytest.raises(FileExistsError, match=f"{name} is in the way"):
        train_lm(dataclasses.replace(lm_recipe(tmp_path), overwrite=True))
    assert contents(tmp_path / "out") == {name: b"mine"}


def test_overwriting_leaves_nothing_of_the_old_model_and_all_of_the_users(tmp_path):
    train_bridge(bridge_recipe(tmp_path))
    mine = {"model_best.safetensors": b"1", "training/stage1/notes.txt": b"2"}
    for name, content in mine.items():
        (tmp_path / "out" / name).write_bytes(content)
    train_lm(dataclasses.replace(recipe := lm_recipe(tmp_path), overwrite=True))
    train_lm(dataclasses.replace(recipe, output_dir=str(tmp_path / "fresh")))
    found = contents(tmp_path / "out")
    assert found.keys() - mine.keys() == contents(tmp_path / "fresh").keys() and mine.items() <= found.items()

    (tmp_path / "out/tokenizer.json").write_text("edited")
    with pytest.raises(FileExistsError, match=r"tokenizer\.json is in the way"):
        train_lm(dataclasses.replace(recipe, overwrite=True))


def test_a_finished_run_of_the_first_release_can_be_overwritten(tmp_path):
    train_bridge(bridge_recipe(tmp_path))
    for newer in (".hf-lmtools", "training"):
        shutil.rmtree(tmp_path / "out" / newer)
    for path in (tmp_path / "out").glob("*.py"):
        path.unlink()
    for name, code in first_release_code("xbridge").items():
        (tmp_path / "out" / name).write_bytes(code)
    (tmp_path / "out/my_script.py").write_text("mine")
    train_lm(dataclasses.replace(lm_recipe(tmp_path), overwrite=True))
    names = contents(tmp_path / "out")
    assert "my_script.py" in names and not any("xbridge" in name or "translator" in name for name in names)


def test_a_run_never_replaces_its_own_llm(tmp_path):
    train_lm(lm_recipe(tmp_path))
    llama = shutil.copytree(bridge_recipe(tmp_path).llm, tmp_path / "llama")
    for llm in (llama, tmp_path / "out"):
        before = contents(llm)
        with pytest.raises(ValueError, match="would replace the `llm`"):
            train_bridge(
                dataclasses.replace(bridge_recipe(tmp_path), llm=str(llm), output_dir=str(llm), overwrite=True)
            )
        assert contents(llm) == before
    model = train_bridge(dataclasses.replace(bridge_recipe(tmp_path), llm=str(llama), overwrite=True)).model
    with pytest.raises(ValueError, match="holds this bridge's llm"):
        model.save_pretrained(llama)


def test_a_bridge_can_be_trained_further_in_its_own_folder(tmp_path):
    train_bridge(recipe := bridge_recipe(tmp_path))
    further = {"start_from": recipe.output_dir, "data": None, "task_data": ROWS, "stage2": recipe.stage1}
    result = train_bridge(dataclasses.replace(recipe, **further, overwrite=True))
    assert_close(weights(AutoModel.from_pretrained(recipe.output_dir)), weights(result.model))
    assert sorted(path.name for path in (tmp_path / "out/training").iterdir()) == ["recipe.yaml", "stage2"]


def test_a_second_run_cannot_enter_a_folder_that_is_in_use(tmp_path, monkeypatch):
    recipe, refusals = lm_recipe(tmp_path), []

    def start_another():
        with pytest.raises(FileExistsError, match="Another run is writing") as refusal:
            train_lm(dataclasses.replace(recipe, seed=1, overwrite=True))
        refusals.append(refusal)

    monkeypatch.setattr("hf_lmtools.training.trainer.StopOnDivergence", AfterStep(1, start_another))
    train_lm(recipe)
    assert refusals


@pytest.mark.parametrize("kind", ["lm", "bridge"])
def test_a_run_that_diverges_fails_and_leaves_the_good_model(tmp_path, kind):
    train, recipe = (train_lm, lm_recipe(tmp_path)) if kind == "lm" else (train_bridge, bridge_recipe(tmp_path))
    train(recipe)
    before = contents(tmp_path / "out")
    with pytest.raises(ValueError, match="Training diverged"):
        train(dataclasses.replace(recipe, overwrite=True, training=recipe.training | {"learning_rate": 1e30}))
    with pytest.raises(ValueError, match="`overwrite`"):  # The failed run's permission is not passed on to another.
        train(recipe)
    assert before.items() <= contents(tmp_path / "out").items()


@pytest.mark.parametrize("keeps", [False, True])
def test_a_finished_run_keeps_its_logs_its_recipe_and_the_checkpoints_asked_for(tmp_path, keeps):
    recipe = bridge_recipe(tmp_path)
    recipe.training |= {"report_to": "tensorboard", "logging_steps": 1} | ({"save_total_limit": 5} if keeps else {})
    first = train_bridge(recipe)
    kept = tmp_path / "out/training"
    history = json.loads((kept / "stage1/trainer_state.json").read_text())["log_history"]
    assert [entry["step"] for entry in history if "loss" in entry] == [1, 2, 3, 4]
    assert any(kept.glob("stage1/runs/*/events.out.tfevents.*")) and not (tmp_path / "out/unfinished").exists()
    assert sorted(path.name for path in kept.glob("stage1/checkpoint-*")) == ["checkpoint-2", "checkpoint-4"] * keeps

    assert main(["train", "xbridge", f"--config={kept}/recipe.yaml", f"--output_dir={tmp_path}/again"]) == 0
    assert_close(weights(AutoModel.from_pretrained(tmp_path / "again")), weights(first.model), atol=0, rtol=0)


def test_a_small_model_resumes_with_a_smaller_device_batch(tmp_path, monkeypatch):
    recipe = lm_recipe(tmp_path)
    expected = train_lm(dataclasses.replace(recipe, output_dir=str(tmp_path / "whole")))
    calls = interrupt_at(monkeypatch, LMTrainer, 3)
    with pytest.raises(KeyboardInterrupt):
        train_lm(recipe)
    found = train_lm(dataclasses.replace(recipe, device_batch_size=2))
    assert len(calls) == 3 + 2 * 2
    assert_close(weights(found.model), weights(expected.model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("call", [3, 7], ids=["stage1", "stage1_decoder"])
def test_a_bridge_resumes_with_a_smaller_device_batch(tmp_path, monkeypatch, call):
    def recipe(name, **options):
        phase = Phase(1e-3, batch_size=4, max_steps=4, save_steps=2, state_passes=2, **options)
        changes = {"output_dir": str(tmp_path / name), "stage1": phase, "stage1_decoder": phase, "bridge": {}}
        (made := dataclasses.replace(bridge_recipe(tmp_path), **changes)).warm_start.decoder_steps = 0
        made.training |= {"optim": "sgd"}
        return made

    expected = train_bridge(recipe("whole"))
    calls = interrupt_at(monkeypatch, XBridgeTrainer, call)
    with pytest.raises(KeyboardInterrupt):
        train_bridge(recipe("cut"))
    found = train_bridge(recipe("cut", device_batch_size=2))
    assert len(calls) == call + 2 * (8 - (call - 1))
    assert_close(weights(found.model), weights(expected.model), atol=1e-6, rtol=0)


def test_changing_a_later_phase_keeps_the_finished_ones(tmp_path, monkeypatch):
    recipe = dataclasses.replace(bridge_recipe(tmp_path), task_data=ROWS, stage2=Phase(batch_size=4, max_steps=1))
    calls = interrupt_at(monkeypatch, XBridgeTrainer, 5)
    with pytest.raises(KeyboardInterrupt):
        train_bridge(recipe)
    train_bridge(dataclasses.replace(recipe, stage2=Phase(learning_rate=1e-5, batch_size=2, max_steps=1)))
    assert len(calls) == 5 + 1


@pytest.mark.parametrize("kind", ["lm", "bridge"])
def test_an_interrupted_run_of_the_first_release_resumes_to_its_weights(tmp_path, monkeypatch, kind):
    shutil.copytree(FIXTURES / kind / "unfinished", tmp_path / "out/unfinished")
    calls = interrupt_at(monkeypatch, LMTrainer if kind == "lm" else XBridgeTrainer, None)
    train_lm(lm_recipe(tmp_path)) if kind == "lm" else train_bridge(bridge_recipe(tmp_path))
    assert len(calls) == 2 and not (tmp_path / "out/unfinished").exists()
    found, expected = load_file(tmp_path / "out/model.safetensors"), load_file(FIXTURES / kind / "expected.safetensors")
    assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "training",
    [
        {"resume_from_checkpoint": "x"},
        {"output_dir": "x"},
        {"do_train": False},
        {"optim": "sgd"},
        {"hub_model_id": "a"},
    ],
    ids=str,
)
def test_a_training_argument_that_would_be_ignored_is_refused(training):
    with pytest.raises(ValueError, match=f"training.{next(iter(training))}"):
        LMRecipe("out", ENGLISH, training=QUIET | training)


def test_a_recipe_trains_a_bridge_in_each_kind_of_cpus_type(tmp_path, cpu_has_bf16):
    result = train_bridge(dataclasses.replace(bridge_recipe(tmp_path), dtype="auto"))
    assert result.model.llm.dtype == (torch.bfloat16 if cpu_has_bf16 else torch.float32)
    assert main(["publish", f"--model={tmp_path}/out", "--repo_id=a/b", "--bundle_local", "--dry-run"]) == 0
