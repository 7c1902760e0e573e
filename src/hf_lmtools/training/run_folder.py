"""The output folder of a run: what is finished, where to resume, and what must not be overwritten."""

import functools
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate import PartialState
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.trainer import TRAINER_STATE_NAME

from ..models.xbridge.backbones import SUB_CONFIGS


def _on_main_process(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def run(*args: Any) -> None:
        PartialState().wait_for_everyone()  # the others may still be reading
        if PartialState().is_main_process:
            method(*args)
        PartialState().wait_for_everyone()

    return run


def last_whole_checkpoint(output_dir: str | Path) -> str | None:
    """Trainer writes a checkpoint's state last, so a kill while saving leaves that unreadable."""
    steps = {path: path.name.partition("-")[2] for path in Path(output_dir).glob("checkpoint-*")}
    for folder in sorted((path for path in steps if steps[path].isdigit()), key=lambda path: -int(steps[path])):
        try:
            json.loads((folder / TRAINER_STATE_NAME).read_text())
        except (FileNotFoundError, json.JSONDecodeError):
            continue
        return str(folder)
    return None


class RunFolder:
    """Holds unfinished work under `unfinished/`, which goes when the model is saved. Only the main process writes."""

    def __init__(self, path: str | Path, overwrite: bool) -> None:
        self.path, self.overwrite = Path(path), overwrite
        self.work = self.path / "unfinished"
        self._aside = self.path / ".unfinished"  # it comes and goes by way of this, so a kill leaves all of it or none
        self._settings_file = self.work / "settings.json"
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file. Pass a folder as `output_dir`.")
        if (self.path / "config.json").exists() and not (overwrite or self._settings_file.exists()):
            raise FileExistsError(f"{self.path} already holds a model. Pass another `output_dir`, or `overwrite`.")
        if self.work.is_dir() and any(self.work.iterdir()) and not self._settings_file.exists():
            raise FileExistsError(f"{self.work} is not a run's, and a run would delete it. Pass another `output_dir`.")

    @_on_main_process
    def open(self, settings: dict[str, Any]) -> None:
        """Starts a run, or checks that the one to resume was started with these settings."""
        settings = json.loads(json.dumps(settings, default=vars))
        if self._settings_file.exists():
            earlier = json.loads(self._settings_file.read_text())
            if not (changed := [name for name in settings if settings[name] != earlier.get(name)]):
                return
            if not self.overwrite:
                raise ValueError(
                    f"{self.path} holds an interrupted run whose {', '.join(changed)} differed. Repeat its settings "
                    "to resume it, or pass another `output_dir`, or `overwrite`."
                )
        self._discard_work()
        self._aside.mkdir(parents=True, exist_ok=True)
        (self._aside / self._settings_file.name).write_text(json.dumps(settings))
        self._aside.replace(self.work)

    def load_if_finished(self, step: str, model: nn.Module) -> bool:
        if finished := (path := self.work / f"{step}.safetensors").exists():
            model.load_state_dict(load_file(path))
        return finished

    @_on_main_process
    def mark_finished(self, step: str, model: nn.Module, scores: dict[str, float]) -> None:
        trained = {key: value for key, value in model.state_dict().items() if key.partition(".")[0] not in SUB_CONFIGS}
        partial = self.work / f"{step}.partial"
        save_file(trained, partial, metadata={"scores": json.dumps(scores)})
        partial.replace(self.work / f"{step}.safetensors")

    def scores(self, step: str) -> dict[str, float]:
        with safe_open(self.work / f"{step}.safetensors", "pt") as file:
            return json.loads(file.metadata()["scores"])

    def last_checkpoint(self, step: str) -> str | None:
        return last_whole_checkpoint(self.work / step)

    @_on_main_process
    def finish(self, scores: dict[str, Any], *parts: Any) -> None:
        """Saves each part aside and then moves it in, so that a kill while saving costs no earlier model."""
        saved = self.work / "saved"
        shutil.rmtree(saved, ignore_errors=True)
        for part in parts:
            part.save_pretrained(saved)
        (saved / "validation.json").write_text(json.dumps(scores, indent=2))
        stale = [path for path in self.path.glob("model*.safetensors*") if not (saved / path.name).exists()]
        for path in sorted(filter(Path.is_file, saved.rglob("*")), key=lambda path: path.name == "config.json"):
            (self.path / path.relative_to(saved)).parent.mkdir(exist_ok=True)
            path.replace(self.path / path.relative_to(saved))
        for path in stale:
            path.unlink()
        self._discard_work()

    def _discard_work(self) -> None:
        shutil.rmtree(self._aside, ignore_errors=True)
        if self.work.exists():
            shutil.rmtree(self.work.replace(self._aside))
