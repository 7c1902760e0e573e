"""Writes the results of commands. An output path is checked before the work starts, and again before it is written."""

import importlib.util
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import cached_assets_path, constants

from ..storage.atomic import replaced

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def as_json(value: Any) -> str:
    """Returns strict JSON. NaN (an empty cell) and infinity (an open bound) become null, and dates become strings."""
    return json.dumps(json.loads(json.dumps(value, default=str), parse_constant=lambda _: None), ensure_ascii=False)


def check_output_file(name: str, overwrite: bool) -> None:
    path = Path(name).resolve()
    if (path.exists() and not path.is_file()) or not path.parent.is_dir():
        raise ValueError(f"Cannot write {name}. Name an ordinary file in an existing folder.")
    if not all(os.access(each, os.W_OK) for each in (path, path.parent) if each.exists()):
        raise PermissionError(f"Cannot write {name}: it or its folder is read-only.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{name} exists. Pass another --output, or --overwrite.")


def write_output_file(name: str, text: str, overwrite: bool) -> None:
    with replaced(Path(name)) as partial:
        partial.write_bytes(text.encode())
        check_output_file(name, overwrite)  # The file may have appeared during the work.


def check_plot(name: str) -> None:
    """Raises unless a plot can be saved as `name`. It may replace only an unedited plot that a command drew."""
    if Path(name).suffix.lower() not in PLOT_SUFFIXES:
        raise ValueError(f"Cannot draw in {name}. Name a file that ends in one of {PLOT_SUFFIXES}.")
    check_output_file(name, overwrite=True)
    if Path(name).exists() and not _receipt(Path(name)).exists():
        raise FileExistsError(f"{name} exists, and is not a plot that this command drew. Pass another --plot.")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib. Install it, or the extra hf-lmtools[plots].")


@contextmanager
def drawing(name: str) -> Iterator[Path]:
    """Yields a temporary path to save a plot to, and then moves that plot to `name` atomically."""
    with tempfile.TemporaryDirectory() as folder, replaced(Path(name)) as partial:
        yield (drawn := Path(folder, Path(name).name))
        shutil.copyfile(drawn, partial)
        check_plot(name)
        _receipt(drawn).touch()


def _receipt(plot: Path) -> Path:
    """Returns the path of a marker file in the cache, which exists if a command drew a plot with this content."""
    folder = cached_assets_path("hf_lmtools", "plots", assets_dir=constants.HF_ASSETS_CACHE)
    return folder / xxhash.xxh3_128_hexdigest(plot.read_bytes())
