"""Loads a model to score, and its tokenizer."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_compiled_module
from huggingface_hub import snapshot_download
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
)

from ..models.common import loading
from ..models.common.loading import default_device
from ..models.common.modules import unwrapped
from ..models.foreign.checkpoint import ForeignCheckpoint
from ..models.foreign.conventions import UNSTATED, Stated
from ..models.lmtools.configuration_lmtools import LMToolsConfig

MODEL_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]


def load_model(
    model: Any,
    device: torch.device | None = None,
    stated: Stated = UNSTATED,
    tokenizer: Any = None,
    dtype: str = "auto",
    **options: Any,
) -> Any:
    """Loads an id or a folder, also a PEFT adapter's. Any other model stays where and as it is.

    Args:
        device: by default the accelerator, if there is one.
        stated: what the user says of a foreign diffusion model.
        tokenizer: one that was passed in place of the model's own.
        dtype: `"auto"` is fp32 on a CPU, and elsewhere the checkpoint's own.
        options: `quantization_config` or `device_map`, for `from_pretrained`.
    """
    if not isinstance(model, str | Path):
        if not callable(model):
            raise TypeError(f"`model` is {model!r}. Pass a model, its id or folder, or a callable from ids to logits.")
        config = getattr(model, "active_peft_config", None)  # Adapters that sit in the layers need no wrapper.
        model = model.get_base_model() if config is not None and not config.is_prompt_learning else model
        if is_compiled_module(model):  # It would compile anew for every batch's shape.
            model = next(model.children())
        has_autocast = hasattr(getattr(model, "forward", None), "__wrapped__") and "forward" in vars(
            model
        )  # a trainer's
        return unwrapped(model) if has_autocast else model
    name, device = str(model), device or default_device()
    dtype = "float32" if dtype == "auto" and device.type == "cpu" else dtype
    loading.base_of(name, {})  # A missing folder or a broken adapter shows here, with its cause.
    if foreign := ForeignCheckpoint.find(name):
        if options:
            raise ValueError(f"{name} can be neither quantised nor spread as it is. Run `hf-lmtools convert` first.")
        loaded = foreign.model(foreign.conventions(stated, tokenizer), dtype)
    else:
        auto_class = _auto_class(loading.load_config(name, trust_remote_code=False))
        loaded = loading.load_with_adapter(auto_class, name, dtype=dtype, trust_remote_code=False, **options)
        loaded = loading.text_model_of(loading.merged(loaded))
    if tokenizer is None and loading.find_file(name, "tokenizer_config.json", {}):
        with suppress(OSError, ValueError):  # Ids can be scored without a tokenizer, whose code may be remote.
            tokenizer = load_tokenizer(name)
    start_as_the_tokenizer_does(loaded, tokenizer)
    return loaded if "device_map" in options else loaded.to(device)


def start_as_the_tokenizer_does(model: Any, tokenizer: Any) -> None:
    """Gives ids the start token that strings get. In Dream, the config and the tokenizer name different ones."""
    if getattr(tokenizer, "bos_token_id", None) is not None:
        model.config.bos_token_id = tokenizer.bos_token_id


def _auto_class(config: Any) -> Any:
    if isinstance(config, LMToolsConfig):
        return AutoModelForCausalLM if config.objective == "causal" else AutoModelForMaskedLM
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return AutoModelForMaskedLM
    is_only_multimodal = loading.wraps_a_causal_lm(config) and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForImageTextToText if is_only_multimodal else AutoModelForCausalLM


def load_tokenizer(tokenizer: Any, model: Any = None) -> Any:
    """Loads an id or a folder; by default the model's."""
    source = getattr(model, "name_or_path", "") if tokenizer is None else tokenizer
    if not isinstance(source, str | Path):
        return source
    foreign = ForeignCheckpoint.find(source) if source else None
    if source and foreign is None:
        return loading.load_tokenizer(str(source), trust_remote_code=False)
    if foreign is None or (found := foreign.tokenizer()) is None:
        raise ValueError("This model names no tokenizer. Pass `tokenizer=`, or the texts as lists of token ids.")
    return found


def at_revision(name: str, revision: str | None) -> str:
    """The folder that holds a Hub model's files at a branch, tag or commit. With no revision, the name itself."""
    loading.check_revision(name, revision)
    return name if revision is None else snapshot_download(name, revision=revision, allow_patterns=MODEL_FILES)
