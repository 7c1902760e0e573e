import pytest
from transformers import AutoTokenizer

from hf_lmtools import convert_checkpoint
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


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(FileExistsError, match="not an empty folder"):
            convert_checkpoint(FIXTURES / "sdar", path)


def test_a_given_tokenizer_is_saved(tmp_path):
    convert_checkpoint(FIXTURES / "mdlm", tmp_path, mask_token_id=34, tokenizer=str(FIXTURES / "llada"))
    assert AutoTokenizer.from_pretrained(tmp_path).bos_token == "<|startoftext|>"
