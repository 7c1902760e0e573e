"""Runs the examples of the manual and of the docstrings, on tiny models and for only a few steps."""

import re

import evaluate
from huggingface_hub import constants

from tests.tiny import ENGLISH, write_corpus

TINY_MODELS = {
    "facebook/nllb-200-distilled-600M": "nllb",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "answerdotai/ModernBERT-base": "xlmr",
}
SHORTER_RUNS = {"steps=2000": "steps=2", 'steps": 500': 'steps": 2', "epochs=3": "max_steps=1, batch_size=2"}


def python_blocks(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def run_examples(examples, backbones, folder, monkeypatch):
    """Runs each example in turn in `folder`, which gets the files that examples leave to the reader."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(evaluate.config, "HF_MODULES_CACHE", folder / "modules")
    (folder / "corpus").mkdir()
    write_corpus(folder / "corpus")
    (folder / "text.txt").write_text("\n".join(ENGLISH * 10))
    for example in examples:
        for model_id, name in TINY_MODELS.items():
            if model_id in example:
                example = example.replace(model_id, backbones[name])
        for long, short in SHORTER_RUNS.items():
            example = example.replace(long, short)
        exec(example, {})
