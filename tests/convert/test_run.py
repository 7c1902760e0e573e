import json
import multiprocessing
import os
import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

from hf_lmtools import convert_checkpoint, log_likelihood
from hf_lmtools_command import main
from tests.models.foreign.helpers import FIXTURES


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("xbridge/llama", [], "is a 'llama' model. Pass an unconverted checkpoint of XBridge, BD3-LM"),
        ("xbridge", [], "has no config.json"),
        ("sdar", ["--block_size=8"], "attends in blocks of 4"),
        ("sdar", ["--dtype=int8"], "`dtype` is 'int8'"),
        ("llada", ["--block_size=8"], "attends to the whole text"),
        ("llada", ["--llm=gpt2"], "is a diffusion LM"),
        ("dllm-qwen3", [], "does not say how it attends"),
        ("mdlm", ["--mask_token_id=35"], "has 35 tokens"),
    ],
)
def test_a_mistake_is_one_line(name, flags, message, tmp_path, capsys):
    assert main(["convert", str(FIXTURES / name), f"--output_dir={tmp_path}", *flags]) == 1
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_no_model_is_overwritten_and_other_files_stay(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(NotADirectoryError):
        convert_checkpoint(FIXTURES / "sdar", tmp_path / "notes.txt")
    convert_checkpoint(FIXTURES / "sdar", tmp_path)
    with pytest.raises(FileExistsError, match="already holds a model"):
        convert_checkpoint(FIXTURES / "llada", tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_killed_conversion_can_be_run_again(tmp_path):
    def convert_and_die():
        PreTrainedTokenizerBase.save_pretrained = lambda *arguments, **options: os._exit(9)
        convert_checkpoint(FIXTURES / "sdar", tmp_path)

    (process := multiprocessing.get_context("fork").Process(target=convert_and_die)).start()
    process.join()
    assert (
        process.exitcode == 9 and any(tmp_path.rglob("model.safetensors")) and not (tmp_path / "config.json").exists()
    )
    convert_checkpoint(FIXTURES / "sdar", tmp_path)
    assert log_likelihood(tmp_path, [[1, 2, 3]]).lower == pytest.approx(
        log_likelihood(FIXTURES / "sdar", [[1, 2, 3]]).lower
    )


def test_dream_starts_ids_and_strings_with_its_tokenizers_token(tmp_path):
    source = shutil.copytree(FIXTURES / "dream", tmp_path / "dream")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"bos_token_id": 35}))  # As in the released checkpoint.
    converted = convert_checkpoint(source, tmp_path / "converted")
    ids = AutoTokenizer.from_pretrained(converted)("the cat", add_special_tokens=False)["input_ids"]
    expected = log_likelihood(FIXTURES / "dream", ["the cat"]).lower
    for model in (source, converted, AutoModelForCausalLM.from_pretrained(converted)):
        assert [log_likelihood(model, [text]).lower for text in ("the cat", ids)] == pytest.approx([expected] * 2)


def test_a_given_tokenizer_is_saved(tmp_path):
    convert_checkpoint(FIXTURES / "mdlm", tmp_path, mask_token_id=34, tokenizer=str(FIXTURES / "llada"))
    assert AutoTokenizer.from_pretrained(tmp_path).bos_token == "<|startoftext|>"
