"""Turns validation and test scores into a model card's tables and its `model-index` entries."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult

ROUTE_SIDES = ("input ", "output ")
PATH_FIELDS = ("model:", "tokenizer:", "surrogate:")  # These parts of a likelihood's signature may be local paths.


@dataclass
class Table:
    title: str
    headers: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    index: list[EvalResult] = field(default_factory=list)


def validation_tables(scores: Mapping[str, Any]) -> list[Table]:
    """Returns the tables for a run's `validation.json`, whose scores are flat or grouped by phase and by language."""
    groups = scores if all(isinstance(each, Mapping) for each in scores.values()) else {"held-out data": scores}
    routes = {name: each for name, each in groups.items() if name.startswith(ROUTE_SIDES)}
    phases = {name: each for name, each in groups.items() if each and name not in routes}
    note = "The routes were chosen on these rows, by the recipe's `metric`."
    tables = [Table("Validation", *_grid(phases, 3)), Table("Validation by route", *_grid(routes, 1), [note])]
    return [table for table in tables if table.rows]


def table_from_file(path: str | Path) -> Table:
    """Reads the `--json` output of `eval xbridge` or `eval likelihood`. The file's name is used as the test set's."""
    try:
        record = json.loads(Path(path).read_bytes())
        return (_bridge_table if "results" in record else _likelihood_table)(Path(path).stem, record)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} holds no results. Pass what `hf-lmtools eval xbridge` or `eval likelihood` prints with --json."
        ) from error


def _grid(groups: Mapping[str, Mapping[str, float]], digits: int) -> tuple[list[str], list[list[str]]]:
    names = _names(list(groups.values()))
    cells = {row: {name: f"{score:.{digits}f}" for name, score in each.items()} for row, each in groups.items()}
    return ["", *names], [[row, *(each.get(name, "-") for name in names)] for row, each in cells.items()]


def _names(scores: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for each in scores for name in each))


def _bridge_table(test_set: str, record: dict[str, Any]) -> Table:
    names = _names([result["scores"] for result in record["results"]])
    table = Table(f"Test set: {test_set}", ["languages", "system", "route", *names, "items"], [])
    task = "text-generation" if record["task"] != "translation" else "translation"
    signatures = []
    for result in record["results"]:
        pair, scores = f"{result['source']} to {result['target']}", result["scores"]
        cells = (
            "{value:.1f} ({low:.1f} to {high:.1f})".format(**scores[name]) if name in scores else "-" for name in names
        )
        table.rows.append([pair, result["system"], result["route"], *cells, result["items"]])
        signatures += [f"{name}: {figure['signature']}" for name, figure in scores.items()]
        if result["system"] == "bridge":
            table.index += [
                EvalResult(task, test_set, test_set, name, round(figure["value"], 2), dataset_config=pair)
                for name, figure in scores.items()
            ]
    table.notes = ["Parentheses show 95% intervals over the test items.", *dict.fromkeys(signatures)]
    return table


def _likelihood_table(test_set: str, record: dict[str, Any]) -> Table:
    signature = "|".join(part for part in record["signature"].split("|") if not part.startswith(PATH_FIELDS))
    notes = [f"Over {record['num_tokens']:,} tokens: {signature}", *record["warnings"], *record["caveats"]]
    table = Table(f"Test set: {test_set}", ["", "lower end", "upper end"], [], notes)
    for scale in ("perplexity", "bits_per_byte"):
        ends = [record[f"{scale}_{end}"] for end in ("lower", "upper")]
        table.rows.append([scale.replace("_", " "), *("-" if end is None else f"{end:.3f}" for end in ends)])
        if ends[1] is not None:  # The index gets the upper bound, which is the pessimistic one.
            name = scale if record["exact"] else f"{scale}_upper"
            table.index.append(EvalResult("text-generation", test_set, test_set, name, round(ends[1], 3)))
    return table
