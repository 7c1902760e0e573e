"""No command changes a file that it did not write."""

import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_lmtools_command import main
from tests.models.foreign.helpers import FIXTURES
from tests.tiny import ENGLISH, write_corpus

# Names that commands write or that a loader reads, and names that are close to those.
CLASHING = [
    *("config.json", "tokenizer.json", "validation.json", "model.safetensors", "generation_config.json", "nn_views.py"),
    *("modeling_lmtools.py", "translator_tokenizer/tokenizer.json", "training", "training/recipe.yaml", "unfinished"),
    *("unfinished/settings.json", "unfinished/lm/checkpoint-1/a", "unfinished/stage1.safetensors", "plot.png", "a.csv"),
]
HARMLESS = [
    *("README.md", "model_best.safetensors", "model.safetensors.bak", "tokenizer.json.old", "my.py", "train.en"),
    *("training/notes.txt", "training/stage1/notes.txt", "unfinished/novel.txt", "unfinished/lm/notes.txt", ".hidden"),
    *(
        ".unfinished/a",
        "checkpoint-1/model.safetensors",
        "runs/events.out.tfevents.1",
        "translator_tokenizer/notes.txt",
    ),
]
QUIET = ["--training.disable_tqdm=true", "--training.save_steps=1"]


@pytest.fixture(scope="module")
def commands(backbones, generate, bridge_folder, tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    corpus = write_corpus(data)
    bridge = [f"--llm={backbones['llama']}", f"--translator={backbones['nllb']}", f"--data={corpus}", "--languages=de"]
    bridge += ["--warm_start.encoder_steps=0", "--stage1.max_steps=1", "--stage1_decoder.max_steps=0", "--route_rows=0"]
    bridge += ["--training.scored_rows=0", "--articleless_share=0", "--output_dir={}", *QUIET]
    lm = [f"--data={corpus}.en", "--max_steps=1", "--model.hidden_size=8", "--sequence_length=8", "--output_dir={}"]
    scoring = [f"--data={corpus}", "--max_rows=1", "--max_new_tokens=2", "--systems=direct", "--languages=de:en"]
    return {
        "train lm": ["train", "lm", *lm, *QUIET],
        "train xbridge": ["train", "xbridge", *bridge],
        "quickstart": ["quickstart", *bridge, "--max_sentences=10"],
        "convert": ["convert", str(FIXTURES / "sdar"), "--output_dir={}"],
        "generate": [*generate, "Ja", "--output={}/a.csv"],
        "eval xbridge": ["eval", "xbridge", f"--model={bridge_folder}", *scoring, "--plot={}/plot.png"],
        "eval likelihood": ["eval", "likelihood", f"--model={backbones['llama']}", ENGLISH[0], "--plot={}/plot.png"],
    }


@pytest.mark.parametrize(
    "name", ["train lm", "train xbridge", "quickstart", "convert", "generate", "eval xbridge", "eval likelihood"]
)
@settings(max_examples=6)
@given(seed=st.integers(0, 2**32))
def test_no_command_changes_a_file_that_it_did_not_write(commands, name, seed):
    """Each runs twice, with more of the user's files added or put in place of its own in between."""
    chance, mine = random.Random(f"{name} {seed}"), {}
    overwrite = ["--overwrite=true"] * name.startswith(("train", "quickstart"))
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(2):
            clashing = chance.sample(CLASHING, chance.choice([0, 0, 1, 3]))
            for path in (Path(folder, each) for each in [*chance.sample(HARMLESS, 6), *clashing]):
                if not (path.is_dir() or any(parent.is_file() for parent in path.parents)):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(mine.setdefault(path, chance.choice([b"{}", chance.randbytes(9)])))
            status = main([*(word.replace("{}", folder) for word in commands[name]), *overwrite])
            assert {path: path.read_bytes() for path in mine} == mine
            if turn == 0 and not clashing:
                assert status == 0
