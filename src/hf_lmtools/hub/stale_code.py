"""Clears out the first release's code files when a checkpoint is written over one of that release."""

from collections.abc import Iterable
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_imports

from ..models.common.mixins import flat_code
from ..storage.first_release import is_first_release_code

MODELS = Path(__file__).parents[1] / "models"
MODEL_MODULES = (MODELS / "xbridge/modeling_xbridge.py", MODELS / "lmtools/modeling_lmtools.py")
PROCESSOR_MODULE = MODELS / "xbridge/processing_xbridge.py"


def upgrade_code(folder: Path, remote: Iterable[Path] = ()) -> list[str]:
    """Deletes the first release's code from a folder that was just saved into, and returns the stale files' names.

    A file stays if the user edited it, or if a file that stays imports it. A model and its processor share modules, so
    saving one of them could break the other's old code. The other's current code is therefore written as well.

    Args:
        folder: holds the newly saved code.
        remote: copies of the other Python files in the Hub repository that `folder` will be uploaded to.
    """
    files = {path.stem: path for path in (*remote, *folder.glob("*.py"))}
    stale = {name for name, path in files.items() if is_first_release_code(path)}
    has_new_model = any(module.stem in files.keys() - stale for module in MODEL_MODULES)
    for module in [PROCESSOR_MODULE] if has_new_model else [PROCESSOR_MODULE, *MODEL_MODULES]:
        for name, code in flat_code(module).items() if module.stem in stale else ():
            if name in stale or name not in files:
                files[name] = folder / f"{name}.py"
                files[name].write_text(code, encoding="utf-8")
                stale.discard(name)

    staying = list(files.keys() - stale)
    while stale and staying:
        needed = stale.intersection(get_relative_imports(files[staying.pop()]))
        stale -= needed
        staying += needed
    for name in stale:
        (folder / f"{name}.py").unlink(missing_ok=True)
    return [f"{name}.py" for name in sorted(stale)]
