"""Where commands put their results. A place that will not do is refused before the work starts."""

import importlib.util
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash
from huggingface_hub import cached_assets_path, constants

from ..storage.atomic import replaced

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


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
    """A plot replaces only an earlier plot of ours that nobody has changed since."""
    if Path(name).suffix.lower() not in PLOT_SUFFIXES:
        raise ValueError(f"Cannot draw in {name}. Name a file that ends in one of {PLOT_SUFFIXES}.")
    check_output_file(name, overwrite=True)
    if Path(name).exists() and not _receipt(Path(name)).exists():
        raise FileExistsError(f"{name} exists, and is not a plot that this command drew. Pass another --plot.")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib. Install it, or the extra hf-lmtools[plots].")


@contextmanager
def drawing(name: str) -> Iterator[Path]:
    """Yields a path to draw in, whose picture then becomes the file `name` in one step."""
    with tempfile.TemporaryDirectory() as folder, replaced(Path(name)) as partial:
        yield (drawn := Path(folder, Path(name).name))
        shutil.copyfile(drawn, partial)
        check_plot(name)
        _receipt(drawn).touch()


def _receipt(plot: Path) -> Path:
    """An empty file in the cache that is named after a plot's content, and exists if a command drew that plot."""
    folder = cached_assets_path("hf_lmtools", "plots", assets_dir=constants.HF_ASSETS_CACHE)
    return folder / xxhash.xxh3_128_hexdigest(plot.read_bytes())
