from pathlib import Path

import evaluate

from tests.hub.helpers import hosted_bridge
from tests.hub.outputs import snippets
from tests.tiny import ENGLISH, FRENCH, GERMAN, write_corpus

DOCS = Path(__file__).parents[2] / "docs"


def test_the_examples_on_publishing_and_devices_run(hub, backbones, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in hosted_bridge(backbones):
        part.save_pretrained("out")
    (corpus := tmp_path / "corpus").mkdir()
    write_corpus(corpus)
    for language, texts in {"en": ENGLISH, "de": GERMAN, "fr": FRENCH}.items():
        (corpus / f"dev.{language}").write_text(texts[0], encoding="utf-8")
    # `evaluate` has an HTTP client of its own, so only the fresh process of `test_round_trip.py` loads a Space.
    monkeypatch.setattr(evaluate, "load", lambda repo_id: hub.repos["space", repo_id])

    examples = snippets((DOCS / "publishing.md").read_text() + (DOCS / "devices.md").read_text())
    assert len(examples) == 5
    for example in examples:
        exec(example.replace("max_steps=500", "max_steps=1, save_steps=1, eval_steps=1").replace("=64", "=2"), {})
    assert (tmp_path / "merged/model.safetensors").exists() and (tmp_path / "checkpoints/checkpoint-1").exists()
