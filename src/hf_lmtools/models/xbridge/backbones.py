"""Loads and places the frozen models, and keeps the record by which a checkpoint finds and recognises them again."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_TEXT_ENCODING_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForTextEncoding,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils.hub import resolve_revision

from ..common.loading import (
    default_device,
    fast_dtype,
    hub_options,
    is_peft_model,
    load_config,
    load_with_adapter,
    merged,
    text_model_of,
    weight_checksum,
    wraps_a_causal_lm,
)
from ..common.modules import execution_device, is_quantised, is_spread
from .translators import family_of

type Backbone = str | Path | PreTrainedModel

SUB_CONFIGS = {"llm": "text_config", "translator": "translator_config", "encoder": "encoder_config"}
SPREADING_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
LLM_OPTIONS = ("quantization_config", "max_memory", "offload_folder")


@dataclass
class BackboneRecord:
    """What `config.backbones[role]` holds."""

    name: str | None
    revision: str | None
    checksum: str | None
    """Of the weights published under that name; `None` if the backbone exists only in memory, or only quantised."""
    dtype: str
    bundled: bool = False
    """Whether the checkpoint holds the backbone's weights."""
    embedding_checksum: str | None = None
    """Of the input embeddings and any adapter that the name brings, which quantising leaves as they are."""
    loaded_checksum: str | None = None
    """Of those weights as they were last loaded. It differs after rounding to float16, or merging an adapter."""

    @property
    def is_local(self) -> bool:
        return not self.name or Path(self.name).is_absolute()


def adopt(
    role: str, source: Backbone, dtype: torch.dtype, keeps_wrapper: bool = False, **options: Any
) -> tuple[PreTrainedModel, BackboneRecord]:
    """Loads a backbone for a new bridge, or takes one that is already loaded.

    Of a multimodal LLM only the text model is taken, unless `keeps_wrapper` is set.
    """
    if is_peft_model(source):
        raise ValueError(
            f"The {role} is a PeftModel. Pass its adapter's folder, or the result of `merge_and_unload()`."
        )
    name = str(getattr(source, "name_or_path", source))
    name = str(Path(name).resolve()) if name and Path(name).is_dir() else name
    revision = options.pop("revision", None)
    if name and not Path(name).is_absolute():
        asking = {key: options[key] for key in ("cache_dir", "token", "local_files_only") if key in options}
        resolved = resolve_revision(name, revision, **asking)
        revision = getattr(resolved, "resolved", resolved)
    unwrap = text_model_of if role == "llm" and not keeps_wrapper else lambda model: model
    if not isinstance(source, torch.nn.Module):
        return _load(role, name, revision, dtype, unwrap, options)
    model = prepare(role, unwrap(source))
    if is_quantised(model):
        raise ValueError(
            f"The {role} is quantised, so nothing can show that it still is {name!r}. Pass that name instead, with "
            '`llm_kwargs={"quantization_config": ...}`.'
        )
    if name:  # The model may have been changed since it was loaded, which only the original can show.
        with suppress(OSError, ValueError):
            return model, _load(role, name, revision, model.dtype, unwrap, options)[1]
    return model, BackboneRecord(name or None, revision, None, dtype_name(model.dtype))


def _load(
    role: str,
    name: str,
    revision: str | None,
    dtype: torch.dtype,
    unwrap: Callable[[Any], Any],
    options: dict[str, Any],
) -> tuple[PreTrainedModel, BackboneRecord]:
    options = options | {"revision": revision}
    reading = hub_options(options) | {"trust_remote_code": options.get("trust_remote_code")}
    config = load_config(name, **reading)
    auto_class = _auto_class(role, config)
    loaded = published = load_with_adapter(auto_class, name, dtype=dtype, **options)
    if loaded.dtype == torch.float16 and not getattr(config, "quantization_config", None):
        # float16 rounds away small weights. The files are mapped and not copied, so a second look costs little memory.
        published = load_with_adapter(auto_class, name, dtype="auto", **reading)
    is_as_published = published is loaded and not is_peft_model(loaded)
    published = _drop_unused(role, unwrap(published.get_base_model() if is_peft_model(published) else published))
    checksum, embedding_checksum = _checksum(published), embedding_checksum_of(published)
    model = prepare(role, unwrap(merged(loaded)))
    loaded_checksum = checksum if is_as_published else _checksum(model)
    model.came_with_adapter = is_peft_model(loaded) and is_quantised(model)
    return model, BackboneRecord(
        name, revision, checksum, dtype_name(model.dtype), False, embedding_checksum, loaded_checksum
    )


def _checksum(model: PreTrainedModel) -> str | None:
    return None if is_quantised(model) else weight_checksum(model)


def embedding_checksum_of(model: PreTrainedModel) -> str:
    adapters = (module for name, module in model.named_modules() if name.endswith(("lora_A", "lora_B")))
    return weight_checksum(torch.nn.ModuleList([model.get_input_embeddings(), *adapters]))


def restore(
    role: str,
    record: BackboneRecord,
    expected: PreTrainedConfig,
    source: Backbone | None,
    check_weights: bool,
    **options: Any,
) -> tuple[PreTrainedModel, BackboneRecord]:
    """Loads the backbone that a checkpoint names, or `source` in its place."""
    options = {"dtype": usable_dtype(record.dtype), "keeps_wrapper": wraps_a_causal_lm(expected), **options}
    if source is not None:
        model, found = adopt(role, source, **options)
    else:
        try:
            model, found = adopt(role, str(record.name), **{"revision": record.revision, **options})
        except OSError as error:
            raise OSError(
                f"This bridge needs {record.name!r} as its {role}, which could not be loaded. If it has moved, pass "
                f"`{role}=` or --{role} with its new place. The cause: {error}"
            ) from error
    _check_shape(role, model.config, expected)
    checksums = {found.checksum, found.loaded_checksum} - {None}
    if isinstance(source, torch.nn.Module) and (own := weight_checksum(model)) not in checksums:
        checksums = {own}  # It is not what its name loads.
    if checksums and record.checksum:
        is_the_same = not checksums.isdisjoint({record.checksum, record.loaded_checksum})
    else:  # One of the two is quantised.
        is_the_same = found.embedding_checksum == record.embedding_checksum
        found.checksum = found.checksum or (record.checksum if is_the_same else None)
    if check_weights and not is_the_same:
        raise ValueError(
            f"The {role} {found.name or 'passed in'!r} has other weights than {record.name!r} had when this bridge was "
            f"trained. Pass the original as `{role}=`, or `check_weights=False` to use this one all the same."
        )
    return model, found


def _check_shape(role: str, found: PreTrainedConfig, expected: PreTrainedConfig) -> None:
    def shape(config: PreTrainedConfig) -> str:
        text = config if config.is_encoder_decoder else config.get_text_config()
        sizes = f"width {text.hidden_size}, {text.num_hidden_layers} layers and {text.vocab_size} tokens"
        return f"a {config.model_type} model of {sizes}"

    if shape(found) != shape(expected):
        raise ValueError(
            f"The {role} is {shape(found)}, but this bridge was trained with {shape(expected)}. Pass that one as "
            f"`{role}=`, or train a new bridge with `from_backbones`."
        )


def build(role: str, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """A backbone without its weights."""
    return _drop_unused(role, _auto_class(role, config).from_config(config, dtype=dtype))


def prepare(role: str, model: PreTrainedModel) -> PreTrainedModel:
    _auto_class(role, model.config)
    head = model.get_output_embeddings()
    if role == "translator" and head.weight is not model.get_input_embeddings().weight:
        # T5's config always claims a tied head, so the next `tie_weights()` would overwrite this one.
        model._tied_weights_keys = {k: v for k, v in model._tied_weights_keys.items() if k != "lm_head.weight"}
        model.all_tied_weights_keys.pop("lm_head.weight", None)
    for layer in model.modules() if is_quantised(model) else ():
        # In eval mode on a CPU, bitsandbytes would repack the weights for a kernel that passes no gradient.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return _drop_unused(role, model).requires_grad_(False).eval()


def _drop_unused(role: str, model: PreTrainedModel) -> PreTrainedModel:
    if role == "encoder" and hasattr(model, "pooler"):
        model.pooler = None  # often absent from the checkpoint, and then random at each load
    return model


def _auto_class(role: str, config: PreTrainedConfig) -> Any:
    if role == "translator":
        family_of(config)
        return AutoModelForSeq2SeqLM
    if role == "encoder":
        return AutoModelForTextEncoding if type(config) in MODEL_FOR_TEXT_ENCODING_MAPPING else AutoModel
    custom = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    is_causal = custom or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal and wraps_a_causal_lm(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    if config.is_encoder_decoder or not is_causal:
        raise ValueError(f"A {config.model_type!r} model cannot be the LLM. Pass a causal LM such as Llama as `llm=`.")
    return AutoModelForCausalLM


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def usable_dtype(saved: str) -> torch.dtype:
    """The saved type, so that outputs stay the same, unless it is bf16 and this machine would have to emulate it."""
    return fast_dtype() if saved == "bfloat16" else getattr(torch, saved)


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
    """Moves all other parts to the device of the LLM's input. `hf_device_map` tells Trainer not to move them again."""
    device = execution_device(bridge.llm.get_input_embeddings())
    for child in bridge.children():
        if child not in (bridge.llm, bridge.llm_lora):  # each LoRA layer is beside the one that it adapts
            child.to(device)
    for flag in ("is_loaded_in_4bit", "is_loaded_in_8bit"):  # PEFT and Trainer look for these on the outermost model
        setattr(bridge, flag, getattr(bridge.llm, flag, False))
    if is_spread(bridge.llm):
        home = device.index if device.type == "cuda" else str(device)  # as Accelerate writes them
        bridge.hf_device_map = {"": home} | {f"llm.{name}": place for name, place in bridge.llm.hf_device_map.items()}
