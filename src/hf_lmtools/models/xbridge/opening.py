"""A saved bridge without its weights: enough to check texts and languages before the models load."""

from pathlib import Path

from ...nn.pretrained import check_revision, load_config
from .configuration_xbridge import XBridgeConfig
from .processing_xbridge import XBridgeProcessor


def open_bridge(name: str, revision: str | None = None) -> tuple[XBridgeConfig, XBridgeProcessor]:
    check_revision(name, revision)
    if Path(name).is_dir() and not Path(name, "config.json").exists():
        raise ValueError(f"{name} holds no finished model. If its training was interrupted, run that command again.")
    if not isinstance(config := load_config(name, revision=revision, trust_remote_code=False), XBridgeConfig):
        raise ValueError(f"{name} is not an XBridge checkpoint: its model_type is {config.model_type!r}.")
    return config, XBridgeProcessor.from_pretrained(name, revision=revision or "main")
