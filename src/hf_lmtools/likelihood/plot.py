"""Plots the likelihood brackets of one or more models."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .result import LikelihoodResult

MAX_DRAWN_TEXTS = 200


def plot_brackets(names: Sequence[str], results: Sequence[LikelihoodResult], path: str | Path) -> None:
    """Plots each model's bracket in bits per byte, for the whole corpus and for texts from easiest to hardest."""
    from matplotlib.figure import Figure  # It comes with the optional `plots` extra.

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, first = figure.subplots(), results[0].texts
    order = [number for number, text in enumerate(first) if text.num_bytes]
    order.sort(key=lambda number: first[number].bits_per_byte_upper or 0)
    order = order[:: -(-len(order) // MAX_DRAWN_TEXTS)]
    for index, (name, result) in enumerate(zip(names, results, strict=True)):
        scores = [result, *(result.texts[number] for number in order)]
        # A bracket that reaches below 0 bits runs off the bottom of the picture.
        low, high = np.array([(each.bits_per_byte_lower, each.bits_per_byte_upper) for each in scores]).clip(min=-1).T
        color, places = f"C{index}", np.arange(len(order))
        axes.axhspan(low[0], high[0], color=color, alpha=0.3)
        axes.vlines(places, low[1:], high[1:], color=color)
        axes.plot(places, high[1:], ".", color=color, label=name.replace("$", r"\$"))
    axes.set(xlabel="texts, sorted by the first model (bands: whole corpus)", ylabel="bits per byte", xticks=[])
    axes.set_ylim(bottom=max(axes.get_ylim()[0], 0))
    axes.legend()
    figure.savefig(path)
