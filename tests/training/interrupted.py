"""The recipes of the runs in `fixtures/format_1/interrupted`, which the first release began and was stopped in."""

from pathlib import Path

from hf_lmtools import LMRecipe, Phase, Recipe, WarmStart
from tests.tiny import ENGLISH, write_corpus

BACKBONES = Path(__file__).parents[1] / "fixtures/foreign/xbridge"
QUIET = {"use_cpu": True, "disable_tqdm": True, "bf16": False}


def lm_recipe(folder):
    """That release stripped the spaces around each line."""
    (folder / "text.txt").write_text("".join(f" {line} \n" for line in ENGLISH * 4))
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    options = {"vocab_size": 270, "sequence_length": 16, "batch_size": 4, "max_steps": 4, "model": shape}
    return LMRecipe(
        str(folder / "out"), folder / "text.txt", **options, training=QUIET | {"save_steps": 2, "muon": False}
    )


def bridge_recipe(folder):
    phase = Phase(learning_rate=1e-3, batch_size=4, max_steps=4, save_steps=2)
    return Recipe(
        str(folder / "out"),
        str(BACKBONES / "llama"),
        ["de", "fr"],
        str(BACKBONES / "nllb"),
        data=write_corpus(folder, "{number} {text}"),
        dtype="float32",
        bridge={"use_decoder": False, "encoder_mapping_ratio": 1, "num_prompt_offsets": 2},
        warm_start=WarmStart(encoder_steps=2),
        stage1=phase,
        route_rows=0,
        training=QUIET | {"scored_rows": 0},
    )
