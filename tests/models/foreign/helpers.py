import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

FIXTURES = Path(__file__).parents[2] / "fixtures/foreign"
FULL, BLOCK = {"attention": "full"}, {"attention": "block", "block_size": 4}
# The folder, how its model attends, and what it leaves the user to say.
CASES = [
    ("mdlm", "full", {}),
    ("bd3lm", "block", {}),
    ("llada", "full", {}),
    ("dream", "full", {}),
    ("sdar", "block", {}),
    ("dllm-modernbert", "full", {}),
    *((f"dllm-{name}", each["attention"], each) for name in ("qwen2", "qwen3", "llama") for each in (FULL, BLOCK)),
]


def needed(name):
    """MDLM and BD3-LM imply their mask token only at the size of GPT-2's vocabulary."""
    return {"mask_token_id": 34} if name in ("mdlm", "bd3lm") else {}


def dit_tokenizer():
    """Like GPT-2's, it has no mask token, and one id less than the models."""
    backend = Tokenizer(models.BPE(json.loads((FIXTURES / "dream/vocab.json").read_text(encoding="utf-8")), []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="Ċ")


def expected(name):
    return load_file(FIXTURES / name / "expected.safetensors")


def changed(name, folder, tensors=None, **fields):
    """A copy with other config fields, and with `tensors` applied to each shard. A field of `...` is removed."""
    copy = Path(shutil.copytree(FIXTURES / name, folder / "changed"))
    config = json.loads((copy / "config.json").read_text()) | fields
    (copy / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))
    for shard in copy.glob("model*.safetensors") if tensors else ():
        weights = tensors({key: value.clone() for key, value in load_file(shard).items()})
        save_file(weights, shard, metadata={"format": "pt"})
    return str(copy)


def without(part):
    return lambda weights: {name: tensor for name, tensor in weights.items() if part not in name}
