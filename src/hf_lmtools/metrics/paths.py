"""Locates the package's metrics for `evaluate.load`."""

from pathlib import Path

METRICS = ("tube",)


def metric_path(name: str) -> str:
    """Returns the local path from which `evaluate.load` loads one of this package's metrics.

    Args:
        name: the metric's name. The only one is `"tube"`, which wraps `log_likelihood`.

    Returns:
        The path of the metric's folder.

    Raises:
        ValueError: if there is no metric of that name.
    """
    if name not in METRICS:
        raise ValueError(f"There is no metric {name!r}. Use one of {METRICS}.")
    return str(Path(__file__).parent / name)
