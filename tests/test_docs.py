import re
from pathlib import Path

from tests.tiny import write_corpus

ROOT = Path(__file__).parents[1]


def test_the_manuals_python_examples_run(backbones, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus").mkdir()
    write_corpus(tmp_path / "corpus")
    smaller = {
        "facebook/nllb-200-distilled-600M": backbones["nllb"],
        "HuggingFaceTB/SmolLM2-135M-Instruct": backbones["llama"],
        "steps=2000": "steps=2",
        'steps": 500': 'steps": 2',
    }
    pages = "".join((ROOT / page).read_text() for page in ("docs/training.md", "docs/xbridge.md", "README.md"))
    examples = re.findall(r"```python\n(.*?)```", pages, re.DOTALL)
    assert len(examples) >= 4
    for example in examples:  # the first trains the bridge that the others use
        for large, small in smaller.items():
            example = example.replace(large, small)
        exec(example, {})
