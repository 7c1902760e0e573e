"""Where a bridge's parts go. Only the LLM is spread or quantised, and all else stays beside its input."""

from typing import Any

import torch
from transformers import PreTrainedModel

from ...nn.placement import execution_device, is_quantised, is_spread
from ...nn.precision import default_device

SPREADING_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
LLM_OPTIONS = ("quantization_config", "max_memory", "offload_folder")


def take_llm_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Takes what concerns the LLM out of the options of `from_pretrained`."""
    options = {key: kwargs.pop(key) for key in LLM_OPTIONS if key in kwargs}
    if (device_map := kwargs.get("device_map")) in SPREADING_MAPS:
        options["device_map"], kwargs["device_map"] = device_map, default_device()
    elif isinstance(device_map, dict) and device_map.keys() != {""}:
        raise ValueError('Only the LLM can be spread over devices. Pass its map as `llm_kwargs={"device_map": ...}`.')
    elif device_map is not None:  # a quantised LLM cannot be moved afterwards
        options["device_map"] = device_map
    return options


def moved(backbone: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    return backbone if is_quantised(backbone) or is_spread(backbone) else backbone.to(device)


def join_the_llm(bridge: PreTrainedModel) -> None:
    """Also gives the bridge the `hf_device_map` by which Trainer and pipelines know not to move it."""
    device = execution_device(bridge.llm.get_input_embeddings())
    for child in bridge.children():
        if child not in (bridge.llm, bridge.llm_lora):  # each LoRA layer is beside the one that it adapts
            child.to(device)
    for flag in ("is_loaded_in_4bit", "is_loaded_in_8bit"):  # PEFT and Trainer look for these on the outermost model
        setattr(bridge, flag, getattr(bridge.llm, flag, False))
    if is_spread(bridge.llm):
        home = device.index if device.type == "cuda" else str(device)  # as Accelerate writes them
        bridge.hf_device_map = {"": home} | {f"llm.{name}": place for name, place in bridge.llm.hf_device_map.items()}
