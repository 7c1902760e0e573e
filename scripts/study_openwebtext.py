"""Computes the OpenWebText table of the TUBE paper (arXiv 2605.24292) on the public BD3-LM checkpoints.

It prints each perplexity as one figure if it is exact, and otherwise as a range. Under torchrun the GPUs share the
work.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np
from accelerate import PartialState
from tabulate import tabulate

from hf_lmtools import LikelihoodResult, log_likelihood, read_documents
from hf_lmtools.likelihood.loading import load_model, load_tokenizer
from hf_lmtools.models.foreign.conventions import Conventions
from hf_lmtools.training.options import uses_cpu

MODELS = [f"kuleshov-group/bd3lm-owt-block_size{size}" for size in (4, 8, 16)]
VALIDATION_SET = "hub:Skylion007/openwebtext@train[-100000:]"
DOCUMENTS_PER_GROUP = 1000


def cut_into_windows(documents: list[str], tokenizer: Any, length: int) -> np.ndarray:
    """Cuts windows as BD3-LM's evaluation does: each document gets an EOS, and each group's remainder is dropped."""
    groups = []
    for start in range(0, len(documents), DOCUMENTS_PER_GROUP):
        rows = tokenizer(documents[start : start + DOCUMENTS_PER_GROUP], add_special_tokens=False, verbose=False)
        ids = np.concatenate([[*row, tokenizer.eos_token_id] for row in rows["input_ids"]])
        groups.append(ids[: len(ids) - len(ids) % length].reshape(-1, length))
    if not len(windows := np.concatenate(groups)):
        raise ValueError(f"The data does not fill one window of {length} tokens. Pass more.")
    return windows


def evenly_spaced(windows: np.ndarray, count: int) -> np.ndarray:
    return windows[np.linspace(0, len(windows) - 1, min(count or len(windows), len(windows))).astype(int)]


def perplexity(result: LikelihoodResult) -> str:
    if result.exact:
        return f"{result.perplexity_upper:.2f}"
    error = max(result.lower_error, result.upper_error) / result.num_tokens
    return f"{result.perplexity_lower:.2f} to {result.perplexity_upper:.2f} (error {error:.1%})"


def table_row(model: Any, block_size: int, windows: np.ndarray, **options: Any) -> dict[str, Any]:
    """Scores one model. A window's first token is shown and not scored, so its first block has one target fewer."""
    columns = {"any order": None, "T = n": block_size, "T = 2": 2, "T = 1": 1}
    results = {
        column: log_likelihood(model, windows[:, 1:], prompts=windows[:, :1], steps=steps, progress=True, **options)
        for column, steps in columns.items()
    }
    row = {"block": block_size, "tokens": results["any order"].num_tokens}
    row |= {column: perplexity(result) for column, result in results.items()}
    return row | {"ELBO": f"{results['any order'].perplexity(results['any order'].elbo):.2f}"}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, help="BD3-LM checkpoints that share one tokenizer")
    parser.add_argument("--tokenizer", help="the tokenizer's id or folder; by default the first model's")
    parser.add_argument("--data", default=VALIDATION_SET, help="a dataset, a table or a file of one document per line")
    parser.add_argument("--windows", type=int, default=64, help="how many evenly spaced windows to score; 0 for all")
    parser.add_argument("--method", default="auto", help="the estimator; `paper` selects the paper's own")
    parser.add_argument("--budget", type=int, default=1024, help="the most network evaluations per block")
    args, state, rows, windows = parser.parse_args(argv), PartialState(uses_cpu({})), [], None
    tokenizer = load_tokenizer(args.tokenizer or args.models[0])
    for name in args.models:
        model = load_model(name, state.device, tokenizer=tokenizer)
        if (conventions := Conventions.recorded_in(model.config)) is None or conventions.block_size is None:
            parser.error(f"{name} does not attend in blocks. Pass a checkpoint of BD3-LM.")
        if windows is None:
            length = model.config.max_position_embeddings
            windows = evenly_spaced(cut_into_windows(read_documents(args.data), tokenizer, length), args.windows)
        options = {"method": args.method, "budget": args.budget, "accelerator": state}
        rows.append(table_row(model, conventions.block_size, windows, **options))
    state.print(tabulate(rows, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
