"""Manages a run's output folder: which phases are finished, where to resume, and what is kept at the end."""

import functools
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import yaml
from accelerate import PartialState
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.trainer import TRAINER_STATE_NAME

from ..models.xbridge.backbones import SUB_CONFIGS
from ..storage.atomic import PARTIAL_FILES, replaced, write_atomically
from ..storage.model_folder import CONFIG_FILE, SCORES_FILE, ModelFolder
from .divergence import check_weights
from .options import fixed_on_resuming

PHASES = ("lm", "warm_start", "stage1", "stage1_decoder", "stage2", "stage3")
"""The phases of both kinds of recipe, in the order in which they run."""
LOG_FOLDER, RECIPE_FILE = "training", "recipe.yaml"
LOGS, CHECKPOINTS = (TRAINER_STATE_NAME, "runs/**/events.out.tfevents.*"), ("checkpoint-[0-9]*/**/*",)


def _on_main_process(method: Callable[..., None]) -> Callable[..., None]:
    """Makes a method run on the main process only, with a barrier before and after it."""

    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> None:
        PartialState().wait_for_everyone()  # The others may still be reading.
        if PartialState().is_main_process:
            method(*args, **kwargs)
        PartialState().wait_for_everyone()

    return run


def last_complete_checkpoint(output_dir: str | Path) -> str | None:
    """Returns the newest checkpoint that was fully written, or `None`.

    `Trainer` writes the state file last, so that file is missing or unreadable if a run was killed while saving.
    """
    steps = {path: path.name.partition("-")[2] for path in Path(output_dir).glob("checkpoint-*")}
    for folder in sorted((path for path in steps if steps[path].isdigit()), key=lambda path: -int(steps[path])):
        try:
            json.loads((folder / TRAINER_STATE_NAME).read_text())
        except (FileNotFoundError, json.JSONDecodeError):
            continue
        return str(folder)
    return None


class RunFolder:
    """Holds a run's work in progress under `unfinished/`, and its logs under `training/` once the model is saved.

    Only the main process writes.
    """

    def __init__(self, path: str | Path, overwrite: bool) -> None:
        self.path, self.overwrite, self._folder = Path(path), overwrite, ModelFolder(path)
        self.work = self.path / "unfinished"
        self._settings_file = self.work / "settings.json"

    @contextmanager
    def claimed(self, backbones: Mapping[str, Any] | None = None) -> Iterator["RunFolder"]:
        """Locks the folder for a run. Raises if saving there would replace a user's file or a backbone."""
        with self._folder.locked() if PartialState().is_main_process else nullcontext():
            self.check_keeps(backbones or {})
            self._check_is_free()
            yield self

    @property
    def earlier_settings(self) -> dict[str, Any] | None:
        """Returns the settings of the interrupted run in this folder, or `None` if there is none."""
        try:
            settings = json.loads(self._settings_file.read_bytes())
        except (OSError, ValueError):
            return None
        return settings if isinstance(settings, dict) and {"seed", "data"} <= settings.keys() else None

    def check_keeps(self, backbones: Mapping[str, Any]) -> None:
        """Raises if the run would replace or delete one of these backbones, which the trained bridge still needs."""
        self._folder.check_keeps(backbones)
        for role, source in backbones.items():
            if isinstance(source, str | Path) and Path(source).resolve().is_relative_to(self.work.resolve()):
                raise ValueError(f"This run would delete its `{role}`, {source}. Copy that to another folder first.")

    @_on_main_process
    def _check_is_free(self) -> None:
        resumes = self.earlier_settings is not None
        if (self.path / CONFIG_FILE).exists() and not (self.overwrite or resumes):
            raise FileExistsError(f"{self.path} already holds a model. Pass another `output_dir`, or `overwrite`.")
        logs = (f"{LOG_FOLDER}/{phase}/{TRAINER_STATE_NAME}" for phase in PHASES)
        self._folder.check_is_free([SCORES_FILE, f"{LOG_FOLDER}/{RECIPE_FILE}", *logs])
        if not resumes:
            self._folder.check_is_free(
                [path.relative_to(self.path).as_posix() for path in self._work_files() if not path.match(PARTIAL_FILES)]
            )

    @_on_main_process
    def open(self, settings: dict[str, Any], *small_parts: Any) -> None:
        """Starts a run, or resumes one. Saved work is reused up to the first phase whose settings have changed.

        Args:
            settings: everything that the weights depend on. A phase's own settings are under its name.
            small_parts: the config and the tokenizer. They are saved to a temporary folder first, to find out now
                whether their files would collide with the user's at the end.
        """
        with tempfile.TemporaryDirectory() as scratch:
            for part in small_parts:
                part.save_pretrained(scratch)
            saved = [path.relative_to(scratch).as_posix() for path in Path(scratch).rglob("*") if path.is_file()]
        self._folder.check_is_free(saved)

        settings, earlier = fixed_on_resuming(_as_json(settings)), self.earlier_settings
        if earlier is not None:
            if (old := self.work / "checkpoints").is_dir():  # The first release used this name.
                old.rename(self.work / "lm")
            earlier = fixed_on_resuming(earlier)
            changed = [name for name in settings if settings[name] != earlier.get(name)]
            first = min((PHASES.index(name) if name in PHASES else 0 for name in changed), default=len(PHASES))
            self._discard(PHASES[first:], changed)
        self.work.mkdir(exist_ok=True)
        write_atomically(self._settings_file, json.dumps(settings))

    def _discard(self, phases: Sequence[str], changed: list[str]) -> None:
        has_work = any(self._weights_file(phase).exists() or self.last_checkpoint(phase) for phase in phases)
        would_replace_a_model = bool(changed) and (self.path / CONFIG_FILE).exists()
        if (has_work or would_replace_a_model) and not self.overwrite:
            raise ValueError(
                f"{self.path} holds an interrupted run whose {', '.join(changed)} differed. Repeat its settings to "
                "resume it, or pass another `output_dir`, or `overwrite` to do the affected phases again."
            )
        for phase in reversed(phases):
            # State files go first, so that a kill cannot leave a half-deleted checkpoint that looks complete.
            for path in sorted(self._phase_files(phase), key=lambda path: path.name != TRAINER_STATE_NAME):
                self._folder.delete(path)

    def load_if_finished(self, phase: str, model: nn.Module) -> bool:
        """Loads the phase's final weights into the model if the phase is finished, and returns whether it is."""
        if finished := (path := self._weights_file(phase)).exists():
            model.load_state_dict(load_file(path))
        return finished

    @_on_main_process
    def mark_finished(self, phase: str, model: nn.Module, scores: dict[str, float]) -> None:
        """Saves the bridge's trained weights and validation scores as the result of the phase."""
        trained = {key: value for key, value in model.state_dict().items() if key.partition(".")[0] not in SUB_CONFIGS}
        check_weights(trained.values(), f"in {phase}")
        with replaced(self._weights_file(phase)) as partial:
            save_file(trained, partial, metadata={"scores": json.dumps(scores)})

    def scores(self, phase: str) -> dict[str, float]:
        with safe_open(self._weights_file(phase), "pt") as file:
            return json.loads(file.metadata()["scores"])

    def last_checkpoint(self, phase: str) -> str | None:
        return last_complete_checkpoint(self.work / phase)

    @_on_main_process
    def finish(self, recipe: Any, scores: dict[str, Any], *parts: Any) -> None:
        """Replaces any earlier model with `parts`, and saves the scores, the recipe and each phase's logs beside them.

        Checkpoints are kept too if the recipe's `training` has any `save_` option.
        """

        def save(folder: Path) -> None:
            for part in parts:
                part.save_pretrained(folder)
            (folder / SCORES_FILE).write_text(json.dumps(scores, indent=2))
            (folder / LOG_FOLDER).mkdir()
            (folder / LOG_FOLDER / RECIPE_FILE).write_text(_as_yaml(recipe), encoding="utf-8")

        patterns = LOGS + CHECKPOINTS * any(name.startswith("save_") for name in recipe.training)
        kept = [path for phase in PHASES for path in _files(self.work / phase, patterns)]
        moved = {f"{LOG_FOLDER}/{path.relative_to(self.work).as_posix()}": path for path in kept}
        self._folder.replace_model(save, moved, self._work_files())

    def _weights_file(self, phase: str) -> Path:
        return self.work / f"{phase}.safetensors"

    def _phase_files(self, phase: str) -> list[Path]:
        return _files(self.work, [self._weights_file(phase).name]) + _files(self.work / phase, LOGS + CHECKPOINTS)

    def _work_files(self) -> list[Path]:
        """Lists the files that a run writes under `unfinished/`, leaving out any that the user has put there."""
        phases = (path for phase in PHASES for path in self._phase_files(phase))
        return [*phases, *_files(self.work, [PARTIAL_FILES]), self._settings_file]


def _files(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]


def _as_json(settings: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(settings, default=lambda value: getattr(value, "__dict__", None) or str(value)))


def _as_yaml(recipe: Any) -> str:
    """Returns every setting in the form that `--config` takes, except data in memory and the Hub token."""
    settings = {
        name: value
        for name, value in vars(recipe).items()
        if name != "overwrite" and not (name.endswith("data") and not isinstance(value, str | Path | None))
    }
    settings["training"] = {name: value for name, value in recipe.training.items() if name != "hub_token"}
    return yaml.safe_dump(_as_json(settings), sort_keys=False, allow_unicode=True)
