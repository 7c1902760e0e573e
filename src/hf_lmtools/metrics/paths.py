"""Where `evaluate.load` finds the package's metrics."""

from pathlib import Path

METRICS = ("tube",)


def metric_path(name: str) -> str:
    if name not in METRICS:
        raise ValueError(f"There is no metric {name!r}. Use one of {METRICS}.")
    return str(Path(__file__).parent / name)
