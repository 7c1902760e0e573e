"""Measures the small family on word-level Penn Treebank (Marcus et al., 1993, as prepared by Mikolov).

recipe      trains configs/lm/ptb.yaml and scores the test set
race        times that model against a GPT-2 of the same size, trained with AdamW
tune        tries learning rates and batch sizes for that GPT-2
optimisers  compares Muon and AdamW at several learning rates
variants    changes the head, the positions or the objective, over three seeds, and writes a table and a plot
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml
from tabulate import tabulate

from hf_lmtools import (
    LMRecipe,
    LMTrainingArguments,
    PackedText,
    ShuffledPasses,
    loss_per_token,
    read_documents,
    tokenizer_for,
    train_lm,
)

RECIPE = yaml.safe_load((Path(__file__).parents[1] / "configs/lm/ptb.yaml").read_text())
QUIET = {"disable_tqdm": True, "save_strategy": "no", "eval_strategy": "no"}

GPT2_EPOCHS, RACE = 2, {"epochs": 1, "model": {"dropout": 0.0}}
GPT2_BEST = {"batch_size": 32, "learning_rate": 2e-3}
GPT2_TRIALS = [
    GPT2_BEST | change for change in ({}, {"learning_rate": 1e-3}, {"learning_rate": 4e-3}, {"batch_size": 16})
]

RATES = (3e-3, 6e-3, 1.2e-2)
SEEDS, LENGTH_FACTORS = (0, 1, 2), (1, 2, 4)
SIZES = {"gpu": {}, "cpu": {"epochs": 1, "model": {"hidden_size": 96, "num_hidden_layers": 2, "dropout": 0.0}}}
BASE = "tied, rotary, causal"
VARIANTS: dict[str, dict[str, Any]] = {
    BASE: {},
    "untied": {"model": {"tie_word_embeddings": False}},
    "tied + rank 8": {"model": {"head_correction_rank": 8}},
    "sinusoidal": {"model": {"position_embedding_type": "sinusoidal"}},
    "learned": {"model": {"position_embedding_type": "learned"}},
    "masked": {"objective": "masked"},
}


def recipe_for(ptb: Path, folder: str, *changes: dict[str, Any]) -> LMRecipe:
    settings = RECIPE | {"training": QUIET}
    for change in changes:
        settings |= {name: settings[name] | new if isinstance(new, dict) else new for name, new in change.items()}
    return LMRecipe(folder, ptb / "ptb.train.txt", ptb / "ptb.valid.txt", **settings)


def split(ptb: Path, name: str) -> list[str]:
    return read_documents(ptb / f"ptb.{name}.txt", "file")


def run_ours(ptb: Path, *changes: dict[str, Any], test: bool = True) -> dict[str, Any]:
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        recipe = recipe_for(ptb, folder, *changes)
        result = train_lm(recipe)
    model, config, length = result.model, result.model.config, recipe.sequence_length
    tokens_per_step = recipe.batch_size * length
    row = {
        "parameters": model.num_parameters(),
        "seconds": time.perf_counter() - started,
        "training seconds": result.history[-1]["train_runtime"],
        "validation": result.scores["perplexity"],
        "targets per row": length - 1 if config.objective == "causal" else length * config.mask_probability,
        "curve": [(log["step"] * tokens_per_step, log["eval_loss"]) for log in result.history if "eval_loss" in log],
    }
    for factor in LENGTH_FACTORS[: 1 if config.position_embedding_type == "learned" else None] if test else ():
        text = PackedText(split(ptb, "test"), result.tokenizer, config, factor * length)
        row[f"test, {factor}x length"] = math.exp(loss_per_token(model, text))
    return row


def run_gpt2(ptb: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Trains the stock GPT-2 with the stock Trainer, on the same tokens, rows, precision and schedule."""
    tokenizer = tokenizer_for("causal", split(ptb, "train"), "word", RECIPE["vocab_size"])
    shape = recipe_for(ptb, "").model_config(tokenizer)
    text, validation = (PackedText(split(ptb, name), tokenizer, shape) for name in ("train", "valid"))
    shared = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")
    config = transformers.GPT2Config(
        **{name: getattr(shape, name) for name in (*shared, "bos_token_id", "eos_token_id")},
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
        activation_function="gelu_pytorch_tanh",  # This is the default function, fused into one kernel.
        attn_implementation="sdpa" if torch.cuda.is_available() else "eager",  # This is the faster on each device.
    )
    transformers.set_seed(0)
    model, rows = transformers.GPT2LMHeadModel(config), ShuffledPasses(text, int(GPT2_EPOCHS * len(text)))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        options = {"learning_rate": settings["learning_rate"], "per_device_train_batch_size": settings["batch_size"]}
        options |= {"num_train_epochs": 1, "warmup_steps": 0.1, "train_sampling_strategy": "sequential"}
        args = LMTrainingArguments(folder, **options, **QUIET)
        seconds = transformers.Trainer(model, args, None, rows).train().metrics["train_runtime"]
    scores = {"training seconds": seconds, "validation": math.exp(loss_per_token(model, validation))}
    return settings | {"parameters": model.num_parameters(), **scores}


def run_variant(ptb: Path, size: str, name_and_seed: tuple[str, int]) -> dict[str, Any]:
    name, seed = name_and_seed
    logged = {"seed": seed, "training": {"eval_strategy": "steps"}}
    return {"variant": name, "seed": seed, **run_ours(ptb, SIZES[size], VARIANTS[name], logged)}


def run_optimiser(ptb: Path, size: str, muon_and_rate: tuple[bool, float]) -> dict[str, Any]:
    muon, rate = muon_and_rate
    run = run_ours(ptb, SIZES[size], {"learning_rate": rate, "training": {"muon": muon}}, test=False)
    return {"optimiser": "Muon" if muon else "AdamW", "learning rate": rate, "validation": run["validation"]}


def run_all(function: Callable[[Any], dict[str, Any]], jobs: Iterable[Any], workers: int) -> list[dict[str, Any]]:
    if workers == 1:
        return list(map(function, jobs))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(function, jobs))


def summarise(runs: list[dict[str, Any]]) -> list[dict[str, str]]:
    """Returns one row per variant, with each perplexity's mean and standard deviation over seeds."""
    rows = []
    for name in VARIANTS:
        seeds = [run for run in runs if run["variant"] == name]
        row = {"variant": name, "parameters": f"{seeds[0]['parameters']:,}"}
        row["targets per row"] = seeds[0]["targets per row"]
        for column in (column for column in seeds[0] if column.startswith(("validation", "test"))):
            values = [run[column] for run in seeds]
            row[column] = f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}"
        rows.append(row)
    return rows


def plot(runs: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure  # It needs the `plots` extra.

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    heads, positions, objectives = figure.subplots(1, 3)

    def draw(axes: Any, labels: dict[str, str], points: Callable[[dict[str, Any]], list[Any]]) -> None:
        for name, label in labels.items():
            seeds = torch.tensor([points(run) for run in runs if run["variant"] == name])
            axes.errorbar(*seeds.mean(0).T, seeds.std(0)[:, 1], label=label, marker=".")
        axes.legend()

    def curve(run: dict[str, Any]) -> list[Any]:
        return [(tokens / 1e6, loss) for tokens, loss in run["curve"]]

    def loss_by_length(run: dict[str, Any]) -> list[Any]:
        return [(float(n), math.log(run[key])) for n in LENGTH_FACTORS if (key := f"test, {n}x length") in run]

    draw(heads, {"untied": "untied", BASE: "tied", "tied + rank 8": "tied + rank 8"}, curve)
    draw(positions, {"sinusoidal": "sinusoidal", BASE: "rotary", "learned": "learned"}, loss_by_length)
    draw(objectives, {"masked": "masked (sees both sides)", BASE: "causal"}, curve)
    for axes, title in ((heads, "Heads"), (objectives, "Objectives")):
        axes.set(title=title, xlabel="million tokens read", ylabel="validation loss per target")
    positions.set(title="Positions", xlabel="length / training length", ylabel="test loss", xticks=LENGTH_FACTORS)
    figure.savefig(path, dpi=100)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["recipe", "race", "tune", "optimisers", "variants"])
    parser.add_argument("--ptb", type=Path, required=True, help="The folder with ptb.{train,valid,test}.txt.")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/ptb"))
    parser.add_argument("--size", choices=SIZES, default="gpu" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--workers", type=int, default=1, help="How many untimed runs go at once. A GPU fits a dozen.")
    args = parser.parse_args(argv)
    args.output_dir.mkdir(parents=True, exist_ok=True)

    if args.study == "recipe":
        runs = [run_ours(args.ptb)]
    elif args.study == "race":
        runs = [
            {"model": "GPT-2"} | run_gpt2(args.ptb, GPT2_BEST),
            {"model": "ours"} | run_ours(args.ptb, RACE, test=False),
        ]
    elif args.study == "tune":
        runs = run_all(partial(run_gpt2, args.ptb), GPT2_TRIALS, args.workers)
    elif args.study == "optimisers":
        runs = run_all(partial(run_optimiser, args.ptb, args.size), product((True, False), RATES), args.workers)
    else:
        runs = run_all(partial(run_variant, args.ptb, args.size), product(VARIANTS, SEEDS), args.workers)
    (args.output_dir / f"{args.study}.json").write_text(json.dumps(runs))
    rows = [{name: value for name, value in run.items() if name != "curve"} for run in runs]
    table = tabulate(summarise(runs) if args.study == "variants" else rows, "keys", "github", missingval="-")
    (args.output_dir / f"{args.study}.md").write_text(f"{table}\n", encoding="utf-8")
    print(table)
    if args.study == "variants":
        plot(runs, args.output_dir / "variants.png")


if __name__ == "__main__":
    main()
