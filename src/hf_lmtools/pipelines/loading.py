"""Loads a saved bridge's config and processor, so that texts and languages can be checked before the weights load."""

from pathlib import Path

from ..models.common.loading import check_revision, load_config
from ..models.xbridge.configuration_xbridge import XBridgeConfig
from ..models.xbridge.processing_xbridge import XBridgeProcessor


def open_bridge(name: str, revision: str | None = None) -> tuple[XBridgeConfig, XBridgeProcessor]:
    check_revision(name, revision)
    if Path(name).is_dir() and not Path(name, "config.json").exists():
        raise ValueError(f"{name} holds no finished model. If its training was interrupted, run that command again.")
    if not isinstance(config := load_config(name, revision=revision, trust_remote_code=False), XBridgeConfig):
        raise ValueError(f"{name} is not an XBridge checkpoint: its model_type is {config.model_type!r}.")
    return config, XBridgeProcessor.from_pretrained(name, revision=revision or "main")
