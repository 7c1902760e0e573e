"""A saved bridge without its weights: enough to check texts and languages before the models load."""

from transformers import AutoConfig

from .configuration_xbridge import XBridgeConfig
from .processing_xbridge import XBridgeProcessor


def open_bridge(name: str) -> tuple[XBridgeConfig, XBridgeProcessor]:
    if not isinstance(config := AutoConfig.from_pretrained(name), XBridgeConfig):
        raise ValueError(f"{name} is no bridge. Pass the `output_dir` of a bridge's training.")
    return config, XBridgeProcessor.from_pretrained(name)
