"""What configs, models and processors share, so that a checkpoint loads with this package and without it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from .export import export_code, flat_name

FORMAT_VERSION = 1
HUB_OPTIONS = ("cache_dir", "token", "local_files_only", "force_download", "proxies")
UPLOAD_OPTIONS = ("private", "revision", "create_pr", "commit_message", "commit_description")


def check_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(f"This checkpoint has format {version}. Upgrade hf-lmtools to open it.")


def export_classes(entry: Path, classes: dict[str, str], folder: str | Path) -> dict[str, str]:
    """Writes the code of the module `entry`, and returns the `auto_map` for these Auto classes and class names."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    export_code(entry, folder)
    return {auto_class: f"{flat_name(entry)}.{name}" for auto_class, name in classes.items()}


class HubReady:
    """Goes before the Transformers class among the bases."""

    publish: ClassVar[Callable[..., Any] | None] = None
    """Importing the package sets this. A checkpoint's code has no card templates, and goes without."""

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Does nothing, or Transformers would write its own partial copy of the code over the exported one."""

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Uploads this with a card, and with no local path. The options are those of `hf_lmtools.publish`."""
        if HubReady.publish is None:
            raise ImportError(
                "Publishing needs the hf-lmtools package. Install it, `import hf_lmtools`, and load again."
            )
        return HubReady.publish(self, repo_id, **options)

    def save_pretrained(self, save_directory: str | Path, *args: Any, push_to_hub: bool = False, **kwargs: Any) -> Any:
        """As in Transformers, whose own upload would take the folder as it is, with any local paths in it."""
        repo_id = kwargs.pop("repo_id", Path(save_directory).name)
        options = {name: kwargs.pop(name) for name in ("token", *UPLOAD_OPTIONS) if name in kwargs}
        files = super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        if push_to_hub:
            self.push_to_hub(repo_id, **options)
        return files


class HubReadyConfig(HubReady, PreTrainedConfig):
    def exported_classes(self) -> tuple[Path, dict[str, str]]:
        """The module that holds this config's class and its models, and their names by Auto class."""
        raise NotImplementedError

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        """Saving a model comes here too, on the main process only."""
        self.auto_map = export_classes(*self.exported_classes(), save_directory)
        super().save_pretrained(save_directory, *args, **kwargs)
