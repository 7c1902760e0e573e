"""Saves a model into an output folder that may also hold the user's own files.

The folder keeps a record of the files that commands wrote, with their digests. Only those are replaced or deleted.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from .atomic import flush_to_disk, write_atomically
from .first_release import is_first_release_code

CONFIG_FILE, SCORES_FILE = "config.json", "validation.json"
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json"),
    *("vocab.json", "added_tokens.json", "sentencepiece.bpe.model"),  # These are M2M100's.
)
SAVED_FILES = (
    *(CONFIG_FILE, "generation_config.json", "model.safetensors", "model.safetensors.index.json"),
    *("model-?????-of-?????.safetensors", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    "processor_config.json",
    *(f"{role}_tokenizer/{name}" for role in ("translator", "encoder") for name in TOKENIZER_FILES),
)
# Transformers would load these as a part of the model, whether or not they were saved with it.
LOADED_FILES = ("adapter_config.json", "added_tokens.json", "special_tokens_map.json", "chat_template.json")


class ModelFolder:
    """Checks that a model can be saved at `path`, locks the folder, and swaps one model for another."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._private = self.path / ".hf-lmtools"
        self._record_file, self._swap_file = self._private / "files.json", self._private / "swap.json"
        self._staged, self._lock = self._private / "staged", self._private / "lock"
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file. Pass a folder as `output_dir`.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the folder against other commands, and completes any swap that a killed process left unfinished."""
        new_folders = [each for each in (self._private, self.path, *self.path.parents) if not each.exists()]
        self._private.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._lock).acquire(blocking=False)
        except Timeout:
            raise FileExistsError(f"Another run is writing to {self.path}. Pass another `output_dir`.") from None
        with lock:
            try:
                self._complete_swap()
                yield
            finally:
                if new_folders and not self._record_file.exists():  # Nothing was saved, so the new folders go.
                    with suppress(OSError):
                        self._lock.unlink()
                        for folder in new_folders:
                            folder.rmdir()

    def _own_digests(self) -> dict[str, str]:
        """Returns the digests of the files that a command wrote here and that nobody has changed since."""
        return {
            name: digest for name, digest in self._record().items() if digest and _digest(self.path / name) == digest
        }

    def check_is_free(self, names: Iterable[str] = ()) -> None:
        """Raises if a model or `names` would overwrite a user's file, or if such a file would load with the model."""
        own = self._own_digests().keys()
        wanted = {*names, *self._record(), *self._matching((*SAVED_FILES, *LOADED_FILES))}
        if in_the_way := sorted({path for name in wanted - own if (path := self._obstacle(name))}):
            raise FileExistsError(
                f"{in_the_way[0]} is in the way of the model, and hf-lmtools did not write it as it is now. Move it, "
                "or pass another `output_dir`."
            )

    def check_keeps(self, inputs: Mapping[str, Any]) -> None:
        """Raises if saving here would overwrite an input model. `inputs` maps option names to model ids or folders."""
        folders = {(self.path / name).parent.resolve() for name in (*self._record(), CONFIG_FILE)}
        for option, source in inputs.items():
            if isinstance(source, str | Path) and Path(source).resolve() in folders:
                raise ValueError(f"Saving in {self.path} would replace the `{option}`. Pass another `output_dir`.")

    def replace_model(
        self, save: Callable[[Path], object], moved: Mapping[str, Path] | None = None, spent: Iterable[Path] = ()
    ) -> None:
        """Saves a model to a staging folder and then swaps it in.

        If the process is killed, either the old model is still whole or the next `locked()` completes the swap.

        Args:
            save: writes the model into the folder that it is given.
            moved: other files inside this folder to move in with the model, keyed by their new names.
            spent: files inside this folder to delete once the model is in place.
        """
        shutil.rmtree(self._staged, ignore_errors=True)
        self._staged.mkdir()
        try:
            save(self._staged)
            sources = {_name(path, self._staged): path for path in self._staged.rglob("*") if path.is_file()}
            sources |= moved or {}
            self.check_is_free(sources)
            for path in sources.values():
                flush_to_disk(path)
        except BaseException:
            shutil.rmtree(self._staged, ignore_errors=True)
            raise
        swap = {
            "old": self._own_digests(),
            "new": {name: _digest(path) for name, path in sources.items()},
            "sources": {name: _name(path, self.path) for name, path in sources.items()},
            "spent": [_name(path, self.path) for path in spent],
        }
        write_atomically(self._swap_file, json.dumps(swap))
        self._complete_swap()

    def delete(self, path: Path) -> None:
        """Deletes a file, and the folders that this leaves empty."""
        path.unlink(missing_ok=True)
        for parent in path.relative_to(self.path).parents[:-1]:
            with suppress(OSError):
                (self.path / parent).rmdir()

    def _complete_swap(self) -> None:
        """Carries out the recorded swap. It is safe to run again after an interruption at any point.

        `config.json` is deleted first and moved in last, so that a mix of two models can never be loaded.
        """
        if not self._swap_file.exists():
            return
        swap = json.loads(self._swap_file.read_bytes())
        waiting = {name: path for name, source in swap["sources"].items() if (path := self.path / source).exists()}
        for name in sorted(swap["old"], key=CONFIG_FILE.__ne__):
            if (name in waiting or name not in swap["new"]) and _digest(self.path / name) == swap["old"][name]:
                self.delete(self.path / name)
        for name in sorted(waiting, key=CONFIG_FILE.__eq__):
            if obstacle := self._obstacle(name):
                raise FileExistsError(f"{obstacle} is in the way of a finished model. Move it, and run this again.")
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            waiting[name].replace(self.path / name)
        for name in (*swap["sources"].values(), *swap["spent"]):
            self.delete(self.path / name)
        write_atomically(self._record_file, json.dumps(swap["new"], indent=2))
        self._swap_file.unlink()

    def _record(self) -> dict[str, str | None]:
        if self._record_file.exists():
            return json.loads(self._record_file.read_bytes())
        return {name: _digest(self.path / name) for name in self._files_of_an_unrecorded_run()}

    def _files_of_an_unrecorded_run(self) -> list[str]:
        """Lists the files of a finished run of the first release, which kept no record."""
        try:
            config, scores = (json.loads((self.path / name).read_bytes()) for name in (CONFIG_FILE, SCORES_FILE))
            are_scores = all(isinstance(each, float | dict) for each in scores.values())
            if not (are_scores and config["model_type"] in ("xbridge", "lmtools")):
                return []
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return []
        code = filter(is_first_release_code, self.path.glob("*.py"))
        return [*self._matching((*SAVED_FILES, SCORES_FILE)), *(path.name for path in code)]

    def _matching(self, patterns: Iterable[str]) -> list[str]:
        return [_name(path, self.path) for pattern in patterns for path in self.path.glob(pattern)]

    def _obstacle(self, name: str) -> Path | None:
        """Returns what blocks writing `name`: the existing path, or a parent that is a file or a symlink."""
        parents = (self.path / parent for parent in PurePosixPath(name).parents[:-1])
        blocked = (path for path in parents if path.is_symlink() or path.is_file())
        return next(blocked, self.path / name if os.path.lexists(self.path / name) else None)


def _name(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix()


def _digest(path: Path) -> str | None:
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
