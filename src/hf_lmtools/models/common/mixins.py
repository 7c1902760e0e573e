"""Lets a checkpoint load with or without this package, and lets a model work under PEFT."""

import ast
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

FORMAT_VERSION = 1
IS_EXPORTED = Path(__file__).stem != "mixins"
"""This is true in a checkpoint's copy of the code, where the files already have their flat names."""
HUB_OPTIONS = ("cache_dir", "token", "local_files_only", "force_download", "proxies")
UPLOAD_OPTIONS = ("private", "revision", "create_pr", "commit_message", "commit_description")


def check_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(f"This checkpoint has format {version}. Upgrade hf-lmtools to open it.")


def export_classes(entry: Path, classes: dict[str, str], folder: str | Path) -> dict[str, str]:
    """Writes the code of the module `entry` to `folder`, and returns the `auto_map` that points to its `classes`."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, code in flat_code(entry).items():
        Path(folder, f"{name}.py").write_text(code, encoding="utf-8")
    if HubReady.upgrade_code is not None:
        HubReady.upgrade_code(Path(folder))
    return {auto_class: f"{flat_name(entry)}.{name}" for auto_class, name in classes.items()}


@cache  # A long run then writes the same code to every checkpoint, even if the source is edited meanwhile.
def flat_code(path: Path) -> dict[str, str]:
    """Returns the source of a module and of all that it imports from this package, by flat file name.

    The relative imports are rewritten, since Transformers runs a checkpoint's code only from a single folder.
    """
    code, modules = path.read_text(encoding="utf-8"), dict[str, str]()
    lines = code.split("\n")
    for node in ast.parse(code).body:
        if isinstance(node, ast.ImportFrom) and node.level and node.module:
            imported = path.parents[node.level - 1].joinpath(*node.module.split(".")).with_suffix(".py")
            modules |= flat_code(imported)
            lines[node.lineno - 1] = f"from .{flat_name(imported)} import {lines[node.lineno - 1].split(maxsplit=3)[3]}"
    return modules | {flat_name(path): "\n".join(lines)}


def flat_name(path: Path) -> str:
    """Returns a module's name in a checkpoint: `common/mixins.py` is `common_mixins`, and `modeling_xbridge` stays."""
    return path.stem if IS_EXPORTED or path.stem.endswith(f"_{path.parent.name}") else f"{path.parent.name}_{path.stem}"


class HubReady:
    """Sends uploads through `hf_lmtools.publish`. It must come before the Transformers class among the bases."""

    publish: ClassVar[Callable[..., Any] | None] = None
    """Importing the package sets this. It stays `None` in a checkpoint's code, which has no model card templates."""
    upgrade_code: ClassVar[Callable[[Path], Any] | None] = None
    """The package sets this too. It clears an earlier release's code out of a folder that was saved over."""

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Does nothing, since Transformers would otherwise overwrite the exported code with an incomplete copy."""

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Uploads this object to the Hub with a model card, and without any local path.

        Args:
            repo_id: the repository, as `"owner/name"`.
            options: the options of `hf_lmtools.publish`, such as `private`.

        Returns:
            The result of `hf_lmtools.publish`.

        Raises:
            ImportError: if the object runs on a checkpoint's own code, without this package.
        """
        if HubReady.publish is None:
            raise ImportError(
                "Publishing needs the hf-lmtools package. Install it, `import hf_lmtools`, and load again."
            )
        return HubReady.publish(self, repo_id, **options)

    def save_pretrained(self, save_directory: str | Path, *args: Any, push_to_hub: bool = False, **kwargs: Any) -> Any:
        """Saves as Transformers does, but uploads with `push_to_hub`, since the stock upload would leak local paths.

        Args:
            save_directory: the folder to write.
            args: as in Transformers.
            push_to_hub: whether to upload the object after saving it.
            kwargs: as in Transformers. `repo_id`, `token` and options such as `private` apply to the upload.

        Returns:
            What Transformers' own `save_pretrained` returns.
        """
        repo_id = kwargs.pop("repo_id", Path(save_directory).name)
        options = {name: kwargs.pop(name) for name in ("token", *UPLOAD_OPTIONS) if name in kwargs}
        files = super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        if push_to_hub:
            self.push_to_hub(repo_id, **options)
        return files


class HubReadyConfig(HubReady, PreTrainedConfig):
    """Saves the model's code together with its config."""

    def exported_classes(self) -> tuple[Path, dict[str, str]]:
        """Returns the module to export, and the name of its class for each Auto class."""
        raise NotImplementedError

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        """Saves the config and the model's code. Saving a model calls this too, on the main process only."""
        self.auto_map = export_classes(*self.exported_classes(), save_directory)
        super().save_pretrained(save_directory, *args, **kwargs)


class Adaptable(PreTrainedModel):
    """Unties a shared weight when PEFT adapts one of its layers, so that a merge leaves the other layer unchanged."""

    @property
    def has_adapter(self) -> bool:
        return "peft_config" in self.__dict__

    def __setattr__(self, name: str, value: Any) -> None:
        """Notices a new adapter. PEFT sets `peft_config` after it wraps the modules, and deletes it on unwrapping."""
        super().__setattr__(name, value)
        if name == "peft_config":
            self._adapter_added()

    def _adapter_added(self) -> None:
        """Gives each adapted layer that shares its weight a copy of its own, for the adapter to be merged into."""
        uses = Counter(weight for _, weight in self.named_parameters(remove_duplicate=False))
        for layer in [module.base_layer for module in self.modules() if hasattr(module, "base_layer")]:
            if isinstance(layer, nn.Linear | nn.Embedding) and uses[layer.weight] > 1:
                uses[layer.weight] -= 1
                layer.weight = nn.Parameter(layer.weight.detach().clone(), layer.weight.requires_grad)
