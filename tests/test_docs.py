import importlib
import re
import shlex
from pathlib import Path

from hf_lmtools_command import COMMANDS
from tests.examples import python_blocks, run_examples

ROOT = Path(__file__).parents[1]


def test_the_manuals_python_examples_run(backbones, tmp_path, monkeypatch):
    pages = [f"docs/{name}.md" for name in ("training", "xbridge", "text", "models", "likelihood")]
    pages = "".join(
        (ROOT / page).read_text() for page in (*pages, "README.md", "src/hf_lmtools/metrics/tube/README.md")
    )
    examples = python_blocks(pages)
    assert len(examples) >= 11
    run_examples(examples, backbones, tmp_path, monkeypatch)  # A page's first example trains what later ones load.


def test_the_manuals_commands_parse():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    lines = re.findall(r"^hf-lmtools (.+)", "\n".join(map(Path.read_text, pages)).replace("\\\n", ""), re.MULTILINE)
    assert len(lines) >= 20
    for line in lines:
        (name,) = (name for name in COMMANDS if line.startswith(name))
        command = importlib.import_module(f"hf_lmtools.cli.{name.replace(' ', '_')}")
        words = shlex.split(line.removeprefix(name), comments=True)
        command.parser().parse_args(words[: words.index(">")] if ">" in words else words)


def test_the_manuals_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.+)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], (page, anchor)
