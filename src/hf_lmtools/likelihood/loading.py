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
from ..models.foreign.conventions import NO_OVERRIDES, Overrides
from ..models.lmtools.configuration_lmtools import LMToolsConfig

MODEL_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]


def load_model(
    model: Any,
    device: torch.device | None = None,
    overrides: Overrides = NO_OVERRIDES,
    tokenizer: Any = None,
    dtype: str = "auto",
    **options: Any,
) -> Any:
    """Loads a model from an id or a folder. A model object is only unwrapped, and is neither moved nor converted.

    Args:
        model: the id or folder of a model or a PEFT adapter, a model object, or a callable from ids to logits.
        device: where to load it. The default is the accelerator, if there is one.
        overrides: the conventions that the user gave for another project's diffusion model.
        tokenizer: a tokenizer that the user passed in place of the model's own.
        dtype: the dtype of the weights. `"auto"` means fp32 on a CPU, and the checkpoint's own dtype elsewhere.
        options: `quantization_config` or `device_map`, which are passed to `from_pretrained`.
    """
    if not isinstance(model, str | Path):
        if not callable(model):
            raise TypeError(f"`model` is {model!r}. Pass a model, its id or folder, or a callable from ids to logits.")
        config = getattr(model, "active_peft_config", None)  # Adapters such as LoRA work without PEFT's wrapper.
        model = model.get_base_model() if config is not None and not config.is_prompt_learning else model
        if is_compiled_module(model):  # It would recompile for every batch shape.
            model = next(model.children())
        # A trainer wraps the instance's `forward` in autocast, which would lower the precision of the scores.
        has_autocast = hasattr(getattr(model, "forward", None), "__wrapped__") and "forward" in vars(model)
        return unwrapped(model) if has_autocast else model
    name, device = str(model), device or default_device()
    dtype = "float32" if dtype == "auto" and device.type == "cpu" else dtype
    loading.base_of(name, {})  # This raises a clear error for a missing folder or a broken adapter.
    if foreign := ForeignCheckpoint.find(name):
        if options:
            raise ValueError(f"To quantise {name} or spread it over devices, run `hf-lmtools convert` on it first.")
        loaded = foreign.model(foreign.conventions(overrides, tokenizer), dtype)
    else:
        auto_class = _auto_class(loading.load_config(name, trust_remote_code=False))
        loaded = loading.load_with_adapter(auto_class, name, dtype=dtype, trust_remote_code=False, **options)
        loaded = loading.text_model_of(loading.merged(loaded))
    if tokenizer is None and loading.find_file(name, "tokenizer_config.json", {}):
        with suppress(OSError, ValueError):  # The tokenizer may need remote code, and ids can be scored without it.
            tokenizer = load_tokenizer(name)
    adopt_tokenizer_bos(loaded, tokenizer)
    return loaded if "device_map" in options else loaded.to(device)


def adopt_tokenizer_bos(model: Any, tokenizer: Any) -> None:
    """Copies the tokenizer's BOS id into the config, so that ids and strings get the same start token.

    Dream needs this, because its config and its tokenizer name different start tokens.
    """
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
    """Loads a tokenizer from an id or a folder, by default the model's. A tokenizer object is returned as it is."""
    source = getattr(model, "name_or_path", "") if tokenizer is None else tokenizer
    if not isinstance(source, str | Path):
        return source
    foreign = ForeignCheckpoint.find(source) if source else None
    if source and foreign is None:
        return loading.load_tokenizer(str(source), trust_remote_code=False)
    if foreign is None or (found := foreign.tokenizer()) is None:
        raise ValueError("This model has no tokenizer. Pass `tokenizer=`, or the texts as lists of token ids.")
    return found


def at_revision(name: str, revision: str | None) -> str:
    """Downloads a Hub model at a branch, tag or commit, and returns its folder. With no revision, returns `name`."""
    loading.check_revision(name, revision)
    return name if revision is None else snapshot_download(name, revision=revision, allow_patterns=MODEL_FILES)
