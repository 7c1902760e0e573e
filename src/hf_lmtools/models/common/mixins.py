"""Makes a checkpoint load with this package and without it, and makes a model work under PEFT."""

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
"""Whether this is the copy in a checkpoint, whose files are flat already."""
HUB_OPTIONS = ("cache_dir", "token", "local_files_only", "force_download", "proxies")
UPLOAD_OPTIONS = ("private", "revision", "create_pr", "commit_message", "commit_description")


def check_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(f"This checkpoint has format {version}. Upgrade hf-lmtools to open it.")


def export_classes(entry: Path, classes: dict[str, str], folder: str | Path) -> dict[str, str]:
    """Writes the code of the module `entry`, and returns the `auto_map` for these Auto classes and class names."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, code in flat_code(entry).items():
        Path(folder, f"{name}.py").write_text(code, encoding="utf-8")
    return {auto_class: f"{flat_name(entry)}.{name}" for auto_class, name in classes.items()}


@cache  # This also keeps a long run's checkpoints alike while the source is being edited.
def flat_code(path: Path) -> dict[str, str]:
    """Returns the code of a module and of its imports from this package, as the flat files that Transformers runs."""
    code, modules = path.read_text(encoding="utf-8"), dict[str, str]()
    lines = code.split("\n")
    for node in ast.parse(code).body:
        if isinstance(node, ast.ImportFrom) and node.level and node.module:
            imported = path.parents[node.level - 1].joinpath(*node.module.split(".")).with_suffix(".py")
            modules |= flat_code(imported)
            lines[node.lineno - 1] = f"from .{flat_name(imported)} import {lines[node.lineno - 1].split(maxsplit=3)[3]}"
    return modules | {flat_name(path): "\n".join(lines)}


def flat_name(path: Path) -> str:
    """`common/mixins.py` becomes `common_mixins`, and `xbridge/modeling_xbridge.py` keeps its name."""
    return path.stem if IS_EXPORTED or path.stem.endswith(f"_{path.parent.name}") else f"{path.parent.name}_{path.stem}"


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


class Adaptable(PreTrainedModel):
    """Notices when PEFT adds an adapter, so that a merge into one side of a tied table leaves the other side alone."""

    @property
    def has_adapter(self) -> bool:
        return "peft_config" in self.__dict__

    @property
    def peft_config(self) -> dict[str, Any]:
        """PEFT sets this once it has wrapped the modules, and deletes it when it unwraps them."""
        if not self.has_adapter:
            raise AttributeError("peft_config")
        return self.__dict__["peft_config"]

    @peft_config.setter
    def peft_config(self, configs: dict[str, Any]) -> None:
        self.__dict__["peft_config"] = configs
        self._adapter_added()

    @peft_config.deleter
    def peft_config(self) -> None:
        del self.__dict__["peft_config"]

    def _adapter_added(self) -> None:
        """Gives each adapted layer that shares its weight a copy of its own, for the adapter to be merged into."""
        uses = Counter(weight for _, weight in self.named_parameters(remove_duplicate=False))
        for layer in [module.base_layer for module in self.modules() if hasattr(module, "base_layer")]:
            if isinstance(layer, nn.Linear | nn.Embedding) and uses[layer.weight] > 1:
                uses[layer.weight] -= 1
                layer.weight = nn.Parameter(layer.weight.detach().clone(), layer.weight.requires_grad)
