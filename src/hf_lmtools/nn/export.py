"""Copies a module, and all that it imports from this package, into a checkpoint as the flat files Transformers runs."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

IS_EXPORTED = Path(__file__).stem != "export"
"""Whether this is the copy in a checkpoint, whose files are flat already."""
RELATIVE_IMPORT = re.compile(r"^(?P<indent> *)from (?P<dots>\.+)(?P<module>[\w.]*) import (?P<name>\w*)", re.MULTILINE)


def export_code(entry: Path, folder: str | Path) -> None:
    for name, code in flat_code(entry).items():
        (Path(folder) / f"{name}.py").write_text(code, encoding="utf-8")


@cache  # also keeps a long run's checkpoints alike while the source is being edited
def flat_code(entry: Path) -> dict[str, str]:
    """The code of `entry` and of what it imports, by flat module name."""
    modules: dict[str, str] = {}
    for path, code in _with_imports(entry, set()):
        assert flat_name(path) not in modules, f"two modules would be exported as {flat_name(path)}"
        modules[flat_name(path)] = code if IS_EXPORTED else _flatten_imports(path, code)
    return modules


def flat_name(path: Path) -> str:
    """`nn/views.py` is `nn_views`, and `xbridge/modeling_xbridge.py` keeps its name."""
    return path.stem if IS_EXPORTED or path.stem.endswith(f"_{path.parent.name}") else f"{path.parent.name}_{path.stem}"


def _with_imports(path: Path, seen: set[Path]) -> Iterator[tuple[Path, str]]:
    if path not in seen:
        seen.add(path)
        code = path.read_text(encoding="utf-8")
        yield path, code
        for statement in RELATIVE_IMPORT.finditer(code):
            yield from _with_imports(_imported(path, statement), seen)


def _imported(importer: Path, statement: re.Match[str]) -> Path:
    package = importer.parents[len(statement["dots"]) - 1]
    return package.joinpath(*(statement["module"] or statement["name"]).split(".")).with_suffix(".py")


def _flatten_imports(path: Path, code: str) -> str:
    def flatten(statement: re.Match[str]) -> str:
        module, name = flat_name(_imported(path, statement)), statement["name"]
        if statement["module"]:
            return f"{statement['indent']}from .{module} import {name}"
        return f"{statement['indent']}from . import {module} as {name}"

    return RELATIVE_IMPORT.sub(flatten, code)
