"""Shows evaluation results as a table or as a bar chart."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from tabulate import tabulate

from .systems import Result

GROUPS = {True: "Trained languages", False: "Unseen languages"}
LEGEND = {"bridge": "bridge, chosen routes", "direct": "direct (the bare LLM)"}


def results_table(results: Sequence[Result]) -> str:
    """Returns one table for trained languages and one for unseen languages, followed by the metrics' signatures."""
    names = list(dict.fromkeys(name for result in results for name in result.scores))
    parts = []
    for trained, group in groupby(results, lambda result: result.trained):
        rows = []
        for result in group:
            scores = map(result.scores.get, names)
            cells = (f"{each.value:.1f} [{each.low:.1f}, {each.high:.1f}]" if each else "-" for each in scores)
            rows.append([_pair(result), result.system, result.route, *cells, result.items, result.truncated])
        parts.append(tabulate(rows, [GROUPS[trained], "system", "route", *names, "items", "truncated"]))
    signatures = dict.fromkeys(
        f"{name}: {each.signature}" for result in results for name, each in result.scores.items()
    )
    return "\n\n".join([*parts, "\n".join(["Brackets show 95% intervals over the test items.", *signatures])])


def plot_results(results: Sequence[Result], path: str | Path) -> None:
    """Draws the main score of each system per language pair, and saves the chart to `path`."""
    from matplotlib.figure import Figure  # matplotlib is an optional dependency.

    metric, systems = next(iter(results[0].scores)), list(dict.fromkeys(result.system for result in results))
    groups = {trained: list(group) for trained, group in groupby(results, lambda result: result.trained)}
    pairs = {trained: list(dict.fromkeys(map(_pair, group))) for trained, group in groups.items()}
    widths = list(map(len, pairs.values()))
    figure = Figure(figsize=(max(7, 2 + 1.1 * sum(widths)), 4), layout="constrained")
    panels = figure.subplots(1, len(groups), sharey=True, squeeze=False, width_ratios=widths)[0]
    width, bars = 0.8 / len(systems), {}
    for panel, (trained, group) in zip(panels, groups.items(), strict=True):
        for result in group:
            score, column = result.scores[metric], systems.index(result.system)
            place = pairs[trained].index(_pair(result)) + (column - (len(systems) - 1) / 2) * width
            bars[LEGEND.get(result.system, result.system)] = panel.bar(place, score.value, width, color=f"C{column}")
            panel.vlines(place, score.low, score.high, color="black", linewidth=1)
        labels = [pair.replace(" -> ", "\n\N{RIGHTWARDS ARROW} ") for pair in pairs[trained]]
        panel.set_xticks(range(len(labels)), labels)
        panel.set_title(GROUPS[trained])
    panels[0].set_ylabel(f"{metric}, with 95% intervals")
    figure.legend(list(bars.values()), list(bars), loc="outside lower center", ncols=len(bars), frameon=False)
    figure.savefig(path, dpi=120)


def _pair(result: Result) -> str:
    return f"{result.source} -> {result.target}"
