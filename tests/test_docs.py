import importlib
import re
import shlex
from pathlib import Path

import evaluate

from hf_lmtools_command import COMMANDS
from tests.tiny import ENGLISH, write_corpus

ROOT = Path(__file__).parents[1]


def test_the_manuals_python_examples_run(backbones, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(evaluate.config, "HF_MODULES_CACHE", tmp_path / "modules")
    (tmp_path / "corpus").mkdir()
    write_corpus(tmp_path / "corpus")
    (tmp_path / "text.txt").write_text("\n".join(ENGLISH * 10))
    smaller = {
        "facebook/nllb-200-distilled-600M": backbones["nllb"],
        "HuggingFaceTB/SmolLM2-135M-Instruct": backbones["llama"],
        "answerdotai/ModernBERT-base": backbones["xlmr"],
        "steps=2000": "steps=2",
        'steps": 500': 'steps": 2',
        "epochs=3": "max_steps=1, batch_size=2",
    }
    pages = [f"docs/{name}.md" for name in ("training", "xbridge", "models", "likelihood")]
    pages = "".join(
        (ROOT / page).read_text() for page in (*pages, "README.md", "src/hf_lmtools/metrics/tube/README.md")
    )
    examples = re.findall(r"```python\n(.*?)```", pages, re.DOTALL)
    assert len(examples) >= 11
    for example in examples:  # the first of a page trains the model that later ones use
        for large, small in smaller.items():
            example = example.replace(large, small)
        exec(example, {})


def test_the_manuals_commands_parse():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    lines = re.findall(r"^hf-lmtools (.+)", "\n".join(map(Path.read_text, pages)).replace("\\\n", ""), re.MULTILINE)
    assert len(lines) >= 20
    for line in lines:
        (name,) = (name for name in COMMANDS if line.startswith(name))
        command = importlib.import_module(f"hf_lmtools.cli.{name.replace(' ', '_')}")
        command.parser().parse_args(shlex.split(line.removeprefix(name), comments=True))


def test_the_manuals_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.+)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], (page, anchor)
