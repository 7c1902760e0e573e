"""Where commands put their results. A place that will not do is refused before the work starts."""

import importlib.util
from pathlib import Path

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot(name: str) -> None:
    if Path(name).suffix.lower() not in PLOT_SUFFIXES or not Path(name).parent.is_dir():
        raise ValueError(
            f"Cannot draw in {name}. Name a file in an existing folder that ends in one of {PLOT_SUFFIXES}."
        )
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib. Install it, or the extra hf-lmtools[plots].")


def check_output_file(name: str, overwrite: bool) -> None:
    if Path(name).is_dir() or not Path(name).parent.is_dir():
        raise ValueError(f"Cannot write {name}. Name a file in an existing folder.")
    if Path(name).exists() and not overwrite:
        raise FileExistsError(f"{name} exists. Pass another --output, or --overwrite.")
