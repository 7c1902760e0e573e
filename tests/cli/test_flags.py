"""Every flag takes effect or is refused."""

import json
import shutil

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from hf_lmtools import XBridgeForConditionalGeneration, XBridgeProcessor
from hf_lmtools.cli import loading
from hf_lmtools_command import main
from tests.tiny import llm_tokenizer, write_corpus


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("eval likelihood --model a --model b text", "--model is given twice"),
        ("eval likelihood --model a --mod b text", "--mod"),
        ("eval likelihood --model a --document file text", "no text file is read"),
        ("publish --model a --repo_id a/b --dry-run --dry_run", "given twice"),
        ("generate --model a --json no", "a text or the value of --json"),
        ("generate --model a --overwrite Ja", "there is no --output"),
        ("generate --model a --output a.xlsx Ja", "Cannot write a .xlsx"),
        ("demo --lm a --num_beams 2", "it is for a bridge"),
        ("train lm --output_dir o --data d.txt --training.resume_from_checkpoint c", "same command resumes"),
        ("train lm --output_dir o --data d.txt --tokenizer t --vocab_size 9", "reused as it is"),
        ("train lm --output_dir o --data d.txt --model.block_size 4", "for diffusion"),
        ("train xbridge --output_dir o --config cpu --stage1.epochs 3", "`stage1.max_steps` decides"),
        ("train xbridge --output_dir o --config cpu --stage2.learning_rate 1e-4", "no `task_data`"),
        ("train xbridge --output_dir o --config cpu --bridge.layer 1", "no option 'layer'"),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(tmp_path, monkeypatch, capsys, command, message):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) > 0
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_a_moved_backbone_is_one_line_that_names_the_flag_which_finds_it(backbones, tmp_path, capsys):
    llm = shutil.copytree(backbones["llama"], tmp_path / "llm")
    for kind in (XBridgeForConditionalGeneration, XBridgeProcessor):
        kind.from_backbones(backbones["nllb"], llm).save_pretrained(tmp_path / "bridge")
    llm.rename(tmp_path / "moved")
    shared = [f"--model={tmp_path}/bridge", "--max_new_tokens=2", "--decoder.max_new_tokens=2"]
    scoring = ["eval", "xbridge", *shared, f"--data={write_corpus(tmp_path)}", "--max_rows=1", "--systems=direct"]
    for command in (["generate", *shared, "--src_lang=de", "Ja"], scoring):
        assert main(command) == 1
        assert "--llm" in (last := capsys.readouterr().err.splitlines()[-1]) and len(last) < 600
        assert main([*command, "--debug"]) == 1 and "Traceback" in capsys.readouterr().err
        assert main([*command, f"--llm={tmp_path}/moved"]) == 0
    assert main(["demo", *shared]) == 1 and "--llm" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--dtype=float16", "--quantization=4bit", "--device=auto"])
def test_the_loading_flags_reach_the_llm(generate, tmp_path, monkeypatch, capsys, flag):
    llms, make = [], loading.pipeline
    monkeypatch.setattr(
        loading, "pipeline", lambda task, model, **rest: llms.append(model.llm) or make(task, model, **rest)
    )
    assert main([*generate, flag, "Ja"]) == 0 and capsys.readouterr().out.strip()
    assert (llms[0].dtype == torch.float16) == ("float16" in flag)
    assert getattr(llms[0], "is_quantized", False) == ("4bit" in flag)
    config = LlamaConfig(
        vocab_size=320, hidden_size=64, intermediate_size=64, num_hidden_layers=1
    )  # The CPU's 4-bit kernel needs a width of 64.
    for part in (LlamaForCausalLM(config), llm_tokenizer()):
        part.save_pretrained(tmp_path)
    assert main(["eval", "likelihood", f"--model={tmp_path}", flag, "--json", "A dog."]) == 0
    assert ("dtype:float16" in json.loads(capsys.readouterr().out)["signature"]) == ("float16" in flag)


def test_a_missing_device_and_an_unforeseen_error_are_one_line(generate, monkeypatch, capsys):
    assert main([*generate, "--device=cuda:99", "Ja"]) == 1 and "not available here" in capsys.readouterr().err
    monkeypatch.setattr(loading, "pipeline", {}.pop)
    assert main([*generate, "Ja"]) == 1
    assert (error := capsys.readouterr().err).count("\n") == 1 and "TypeError" in error and "--debug" in error
