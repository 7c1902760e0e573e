"""Saving and loading a processor that has up to three tokenizers."""

import os
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, ProcessorMixin

from ...nn.hub_ready import FORMAT_VERSION, HUB_OPTIONS, HubReady, check_format, export_classes

EXTRA_TOKENIZERS = ("translator_tokenizer", "encoder_tokenizer")


class StoredProcessor(HubReady, ProcessorMixin):
    """Leaves only the LLM's tokenizer to `ProcessorMixin`, which would load it in place of another that is missing."""

    saved_settings: tuple[str, ...]

    @classmethod
    def get_attributes(cls) -> list[str]:
        return ["tokenizer"]

    def to_dict(self) -> dict[str, Any]:
        return {
            "processor_class": type(self).__name__,
            "format_version": FORMAT_VERSION,
            "auto_map": getattr(self, "auto_map", {}),
            **{name: getattr(self, name) for name in self.saved_settings},
            **{name: getattr(self, name) is not None for name in EXTRA_TOKENIZERS},
        }

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> list[str]:
        folder = Path(save_directory)
        for name in EXTRA_TOKENIZERS:
            if (tokenizer := getattr(self, name)) is not None:
                tokenizer.save_pretrained(folder / name)
        # Without this entry, AutoProcessor silently returns a bare tokenizer until the package is imported.
        module = Path(__file__).with_name("processing_xbridge.py")
        self.auto_map = export_classes(module, {"AutoProcessor": "XBridgeProcessor"}, folder)
        return super().save_pretrained(str(folder), *args, **kwargs)

    @classmethod
    def _load_tokenizer_from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """Trust in the bridge's code is none in its LLM's. With a blank config, the tokenizer needs neither."""
        kwargs |= {"config": PreTrainedConfig(), "trust_remote_code": None}
        return super()._load_tokenizer_from_pretrained(*args, **kwargs)

    @classmethod
    def _resolve_subprocessors(
        cls, pretrained_model_name_or_path: str | Path, processor_dict: dict[str, Any], **kwargs: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        check_format(processor_dict.pop("format_version", FORMAT_VERSION))
        options = {key: kwargs[key] for key in (*HUB_OPTIONS, "revision") if key in kwargs}
        for name in EXTRA_TOKENIZERS:
            folder = os.path.join(kwargs.get("subfolder", ""), name)  # noqa: PTH118 - a path on the Hub, too
            if not processor_dict.get(name):
                processor_dict[name] = None
                continue
            try:
                processor_dict[name] = AutoTokenizer.from_pretrained(
                    pretrained_model_name_or_path, subfolder=folder, **options
                )
            except (OSError, ValueError) as error:
                raise OSError(
                    f"The folder {folder!r} of {pretrained_model_name_or_path} is missing or damaged. Restore it, or "
                    "rebuild the processor with `XBridgeProcessor.from_backbones`."
                ) from error
        return super()._resolve_subprocessors(pretrained_model_name_or_path, processor_dict, **kwargs)
