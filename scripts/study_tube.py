"""Measures the likelihood estimators, in one of three studies.

paper    Repeats TUBE's experiment at a small scale. It trains causal and block diffusion models on Penn Treebank, and
         writes a table and a figure.
tables   Measures the brackets' widths on precomputed blocks of 16 tokens. Each row of the .npy file is one block, and
         lists the log-probabilities at the masked positions, state by state.
model    Measures the brackets' widths under a masked LM, on the first 16 tokens of a text file's longer lines.
"""

import argparse
import contextlib
import copy
import json
import math
import statistics
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from study_ptb import QUIET, recipe_for, run_all, split
from tabulate import tabulate
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from hf_lmtools import LMTrainer, LMTrainingArguments, log_likelihood, read_documents, train_lm
from hf_lmtools.likelihood.lattice import shown_positions
from hf_lmtools.models.common.loading import default_device

BLOCK_SIZES, STATES_PER_TOKEN, LENGTH = (4, 8, 16), 64, 64
SMALL = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "dropout": 0.0}
SIZES: dict[str, dict[str, Any]] = {
    "gpu": {"recipe": {"epochs": 24}, "passages": 256, "samples": 16_384},
    "cpu": {"recipe": {"epochs": 4, "model": SMALL}, "passages": 48, "samples": 4096},
}
BRACKETS = ("default", "leave one out", "paper, other orders", "paper, causal", "paper, tuned causal")


def train(ptb: Path, size: str, folder: Path, block_size: int | None) -> dict[str, Any]:
    """Trains one model unless it is already saved. All models are trained on the same number of tokens."""
    path = folder / f"block{block_size}" if block_size else folder / "causal"
    diffusion = {"objective": "block_diffusion", "model": {"block_size": block_size}} if block_size else {}
    if not (path / "config.json").exists():
        with contextlib.redirect_stdout(sys.stderr):
            train_lm(recipe_for(ptb, str(path), SIZES[size]["recipe"], {"sequence_length": LENGTH}, diffusion))
    return {}


def passages(ptb: Path, size: str, tokenizer: Any) -> dict[str, Any]:
    """Picks evenly spaced passages of the test set. The only prompt is the line break before each passage."""
    ids, line_break = np.array(tokenizer(split(ptb, "test")[0], verbose=False)["input_ids"]), tokenizer.vocab["\n"]
    starts = np.flatnonzero(ids[:-LENGTH] == line_break)
    rows = ids[starts[np.linspace(0, len(starts) - 1, SIZES[size]["passages"]).astype(int), None] + np.arange(LENGTH)]
    return {"prompts": rows[:, :1], "texts": rows[:, 1:]}


def tuned_on_samples(causal: Any, diffusion: Any, count: int) -> Any:
    """Returns a copy of the causal model, fine-tuned on `count` samples from the diffusion model."""
    torch.manual_seed(0)
    start = torch.full((min(count, 512), 1), causal.config.bos_token_id, device=diffusion.device)
    sample = partial(diffusion.generate, start, max_new_tokens=LENGTH - 1, eos_token_id=[])
    rows = [{"input_ids": ids, "labels": ids} for _ in range(count // len(start)) for ids in sample().cpu()]
    tuned = copy.deepcopy(causal)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        options = {"num_train_epochs": 1, "learning_rate": 1e-3, "per_device_train_batch_size": 32}
        trainer = LMTrainer(tuned, LMTrainingArguments(folder, **options, **QUIET), None, rows)
        trainer.train()
    return trainer.accelerator.unwrap_model(tuned, keep_fp32_wrapper=False)


def score(ptb: Path, size: str, folder: Path, block_size: int) -> dict[str, Any]:
    """Returns perplexities by estimator and column. A bracket is `[TUBE, ELBO_K, larger error in nats per token]`."""
    path = folder / f"block{block_size}"
    model = AutoModelForMaskedLM.from_pretrained(path).to(default_device())
    causal = AutoModelForCausalLM.from_pretrained(folder / "causal").to(model.device)
    texts = passages(ptb, size, AutoTokenizer.from_pretrained(path))
    causal.config.bos_token_id = int(texts["prompts"][0, 0])
    surrogates = {
        "other orders": None,
        "causal": causal,
        "tuned causal": tuned_on_samples(causal, model, SIZES[size]["samples"]),
    }
    methods = {"default": {}, "leave one out": {"method": "orders"}}
    methods |= {f"paper, {name}": {"method": "paper", "surrogate": each} for name, each in surrogates.items()}
    methods |= {f"DUEL, {rule}": {"method": rule} for rule in ("left_to_right", "confidence", "margin")}

    table: dict[str, dict[str, Any]] = {"causal model": {"any order": log_likelihood(causal, **texts).perplexity_upper}}
    columns = {"any order": None, "T = n": block_size, "T = 2": 2, "T = 1": 1}
    for (name, options), (column, steps) in product(methods.items(), columns.items()):
        if (name.startswith("DUEL") and column == "T = n") or (steps == 1 and name != "default"):
            continue  # This would repeat another cell.
        result = log_likelihood(model, **texts, steps=steps, budget=STATES_PER_TOKEN * block_size, **options)
        error = max(result.lower_error, result.upper_error) / result.num_tokens
        cells = {
            name: result.perplexity_upper if result.exact else [result.perplexity_lower, result.perplexity_upper, error]
        }
        if name == "default":
            cells["ELBO"] = result.perplexity(result.elbo)
        elif name == "paper, other orders":
            cells |= {
                f"{other} (no guarantee)": result.perplexity(value) for other, value in result.no_guarantee.items()
            }
        for row, cell in cells.items():
            table.setdefault(row, {})[column] = cell
    return table


def plot(tables: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure  # It comes with the optional `plots` extra.

    figure = Figure(figsize=(12, 3.8), layout="constrained")
    for axes, block_size, table in zip(figure.subplots(1, len(tables), sharey=True), BLOCK_SIZES, tables, strict=True):
        cells = {
            name: np.atleast_1d(row["any order"])[:2] for name, row in table.items() if not name.startswith("DUEL")
        }
        for place, (name, bounds) in enumerate(cells.items()):
            axes.plot(
                bounds,
                [-place] * len(bounds),
                marker="|" if len(bounds) == 2 else "o",
                color="C0" if name in BRACKETS else "gray",
            )
        axes.axvspan(cells["default"][0], cells["default"][-1], color="C0", alpha=0.3, linewidth=1)
        bounds = [cells[name][0] for name in ("causal model", "ELBO")]
        axes.set(
            title=f"Blocks of {block_size}, any order",
            xlabel="perplexity",
            xlim=(0.9 * min(bounds), 1.05 * max(bounds)),
        )
        axes.set_yticks(-np.arange(len(cells)), list(cells))
    figure.savefig(path, dpi=100)


def paper_study(args: argparse.Namespace) -> list[dict[str, Any]]:
    def text(cell: Any) -> str:
        return f"{cell[0]:.1f} to {cell[1]:.1f}" if isinstance(cell, list) else f"{cell:.1f}"

    shared = (args.data, args.size, args.output_dir)
    run_all(partial(train, *shared), (None, *BLOCK_SIZES), args.workers)
    tables = run_all(partial(score, *shared), BLOCK_SIZES, args.workers)
    (args.output_dir / "paper.json").write_text(json.dumps(tables))
    plot(tables, args.output_dir / "paper.png")
    return [
        {"block": block_size, "estimator": name, **{column: text(cell) for column, cell in row.items()}}
        for block_size, table in zip(BLOCK_SIZES, tables, strict=True)
        for name, row in table.items()
    ]


class StoredTable:
    """Acts as a denoiser by looking up a stored table. The true token is always id 0, and the mask is id 2."""

    def __init__(self, hidden_entries: np.ndarray) -> None:
        log_w = torch.full((2**16, 16), -1.0, dtype=torch.float64)
        log_w[torch.from_numpy(~shown_positions(np.arange(2**16), 16))] = torch.from_numpy(hidden_entries).double()
        self.logits = torch.stack([log_w, (-log_w.expm1()).log(), log_w], dim=-1)

    def __call__(self, ids: torch.Tensor) -> torch.Tensor:
        return self.logits[((ids == 0) * 2 ** torch.arange(16)).sum(1)]


def width_study(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Measures `upper - lower` in millinats per token, as a mean over blocks and seeds with its standard error."""
    if args.study == "tables":
        jobs = [(StoredTable(row), [[0] * 16], {"mask_token_id": 2}) for row in np.load(args.data)]
    else:
        model, tokenizer = AutoModelForMaskedLM.from_pretrained(args.model), AutoTokenizer.from_pretrained(args.model)
        lines = [pieces[:16] for line in read_documents(args.data) if len(pieces := tokenizer.tokenize(line)) > 32]
        texts = [
            tokenizer.convert_tokens_to_string(line) for line in lines[:: len(lines) // args.blocks][: args.blocks]
        ]
        jobs = [(model.to(default_device()), texts, {"tokenizer": tokenizer})]
    rows, methods = [], ("paper", "orders", "auto") if args.study == "tables" else ("paper", "auto")
    for budget, method in product(args.budgets, methods):
        runs = (
            log_likelihood(model, texts, block_size=16, budget=budget, seed=seed, method=method, **options)
            for model, texts, options in jobs
            for seed in range(args.seeds)
        )
        scores = [text for run in runs for text in run.texts]
        widths = [1000 * (text.upper - text.lower) / text.num_tokens for text in scores]
        summary = {"width": statistics.mean(widths), "error": statistics.stdev(widths) / math.sqrt(len(widths))}
        rows.append({"budget": budget, "method": method, **summary, "most states": max(text.states for text in scores)})
        print(rows[-1], file=sys.stderr, flush=True)
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["paper", "tables", "model"])
    parser.add_argument("--data", type=Path, required=True, help="the Penn Treebank folder, .npy file or text file")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/tube"), help="where results and models go")
    parser.add_argument("--size", choices=SIZES, default="gpu" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--workers", type=int, default=1, help="how many models to train or score in parallel")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="the masked LM for `model`")
    parser.add_argument("--blocks", type=int, default=16, help="how many blocks `model` scores")
    parser.add_argument("--budgets", type=int, nargs="+", default=[256, 1024, 4096], help="states per block to try")
    parser.add_argument("--seeds", type=int, default=1, help="how many seeds each width is averaged over")
    args = parser.parse_args(argv)
    args.output_dir.mkdir(parents=True, exist_ok=True)
    table = tabulate((paper_study if args.study == "paper" else width_study)(args), "keys", "github", floatfmt=".2f")
    (args.output_dir / f"{args.study}.md").write_text(f"{table}\n")
    print(table)


if __name__ == "__main__":
    main()
