"""Loads and places a bridge's frozen models, and records how a checkpoint can find and verify them again."""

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
from ..common.modules import execution_device, is_dispatched, is_quantised
from .translators import family_of

type Backbone = str | Path | PreTrainedModel

SUB_CONFIGS = {"llm": "text_config", "translator": "translator_config", "encoder": "encoder_config"}
SPREADING_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
LLM_OPTIONS = ("quantization_config", "max_memory", "offload_folder")


@dataclass
class BackboneRecord:
    """Identifies one backbone. `config.backbones[role]` stores these fields.

    Attributes:
        name: its model id or absolute folder, or `None` if it exists only in memory.
        revision: its commit on the Hub.
        checksum: the checksum of the weights that are published under that name. It is `None` if the backbone exists
            only in memory, or has only been loaded quantised.
        dtype: the dtype that it runs in.
        bundled: whether the checkpoint holds its weights.
        embedding_checksum: the checksum of its input embeddings and of any adapter, which quantising does not change.
        loaded_checksum: the checksum of the published weights as they were last loaded. It differs from `checksum`
            after rounding to float16 or merging an adapter.
    """

    name: str | None
    revision: str | None
    checksum: str | None
    dtype: str
    bundled: bool = False
    embedding_checksum: str | None = None
    loaded_checksum: str | None = None

    @property
    def is_local(self) -> bool:
        return not self.name or Path(self.name).is_absolute()


def load_backbone(
    role: str, source: Backbone, dtype: torch.dtype, keeps_wrapper: bool = False, **options: Any
) -> tuple[PreTrainedModel, BackboneRecord]:
    """Loads a backbone, or takes one that is already loaded, and returns it frozen, together with its record.

    Only the text model of a multimodal LLM is kept, unless `keeps_wrapper` is set.
    """
    if is_peft_model(source):
        raise ValueError(f"The {role} is a PeftModel. Pass its adapter's folder, or `merge_and_unload()` it first.")
    name = str(getattr(source, "name_or_path", source))
    name = str(Path(name).resolve()) if name and Path(name).is_dir() else name
    options.setdefault("revision", None)
    if name and not Path(name).is_absolute():
        lookup = {key: options[key] for key in ("cache_dir", "token", "local_files_only") if key in options}
        resolved = resolve_revision(name, options["revision"], **lookup)
        options["revision"] = getattr(resolved, "resolved", resolved)
    unwrap = text_model_of if role == "llm" and not keeps_wrapper else lambda model: model
    if not isinstance(source, torch.nn.Module):
        return _load(role, name, dtype, unwrap, options)
    model = prepare_backbone(role, unwrap(source))
    if is_quantised(model):
        raise ValueError(
            f"The {role} is quantised, so its weights cannot be checked against {name!r}. Pass that name, with "
            '`llm_kwargs={"quantization_config": ...}`.'
        )
    if name:  # The model may have changed since it was loaded, so the record comes from a fresh copy.
        with suppress(OSError, ValueError):
            return model, _load(role, name, model.dtype, unwrap, options)[1]
    return model, BackboneRecord(name or None, options["revision"], None, dtype_name(model.dtype))


def _load(
    role: str, name: str, dtype: torch.dtype, unwrap: Callable[[Any], Any], options: dict[str, Any]
) -> tuple[PreTrainedModel, BackboneRecord]:
    """Loads a backbone by name, and checksums it both as it is published and as it is loaded."""
    fetch_options = hub_options(options) | {"trust_remote_code": options.get("trust_remote_code")}
    config = load_config(name, **fetch_options)
    auto_class = _auto_class(role, config)
    loaded = published = load_with_adapter(auto_class, name, dtype=dtype, **options)
    if loaded.dtype == torch.float16 and not getattr(config, "quantization_config", None):
        # float16 rounds away small weights, so the checksum needs a second load. Memory mapping keeps that cheap.
        published = load_with_adapter(auto_class, name, dtype="auto", **fetch_options)
    is_as_published = published is loaded and not is_peft_model(loaded)
    published = _drop_unused(role, unwrap(published.get_base_model() if is_peft_model(published) else published))
    checksum, embedding_checksum = _checksum(published), embedding_checksum_of(published)
    model = prepare_backbone(role, unwrap(merged(loaded)))
    model.came_with_adapter = is_peft_model(loaded) and is_quantised(model)
    record = BackboneRecord(name, options["revision"], checksum, dtype_name(model.dtype), False, embedding_checksum)
    record.loaded_checksum = checksum if is_as_published else _checksum(model)
    return model, record


def _checksum(model: PreTrainedModel) -> str | None:
    return None if is_quantised(model) else weight_checksum(model)


def embedding_checksum_of(model: PreTrainedModel) -> str:
    adapters = (module for name, module in model.named_modules() if name.endswith(("lora_A", "lora_B")))
    return weight_checksum(torch.nn.ModuleList([model.get_input_embeddings(), *adapters]))


def restore_backbone(
    role: str,
    record: BackboneRecord,
    expected: PreTrainedConfig,
    source: Backbone | None,
    check_weights: bool,
    **options: Any,
) -> tuple[PreTrainedModel, BackboneRecord]:
    """Loads the backbone that a checkpoint names, or `source` in its place, and checks it against the record."""
    options = {"dtype": usable_dtype(record.dtype), "keeps_wrapper": wraps_a_causal_lm(expected), **options}
    if source is not None:
        model, found = load_backbone(role, source, **options)
    else:
        try:
            model, found = load_backbone(role, str(record.name), **{"revision": record.revision, **options})
        except OSError as error:
            raise OSError(
                f"This bridge needs {record.name!r} as its {role}, which could not be loaded. If it has moved, pass "
                f"`{role}=` or --{role} with its new location. The cause: {error}"
            ) from error
    _check_shape(role, model.config, expected)
    checksums = {found.checksum, found.loaded_checksum} - {None}
    if isinstance(source, torch.nn.Module) and (own := weight_checksum(model)) not in checksums:
        checksums = {own}  # It differs from the model that its name refers to.
    if checksums and record.checksum:
        is_the_same = not checksums.isdisjoint({record.checksum, record.loaded_checksum})
    else:  # One of the two is quantised.
        is_the_same = found.embedding_checksum == record.embedding_checksum
        found.checksum = found.checksum or (record.checksum if is_the_same else None)
    if check_weights and not is_the_same:
        raise ValueError(
            f"The {role} {found.name or 'passed in'!r} has other weights than {record.name!r} had when this bridge was "
            f"trained. Pass the original as `{role}=`, or `check_weights=False` to use this one anyway."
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


def build_backbone(role: str, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """Creates a backbone from its config, without its pretrained weights."""
    return _drop_unused(role, _auto_class(role, config).from_config(config, dtype=dtype))


def prepare_backbone(role: str, model: PreTrainedModel) -> PreTrainedModel:
    """Checks that a model suits its role, freezes it, and works around the quirks of T5 and bitsandbytes."""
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
        model.pooler = None  # Checkpoints often lack it, and it would then be random at each load.
    return model


def _auto_class(role: str, config: PreTrainedConfig) -> Any:
    """Returns the Auto class that loads a model for this role. Refuses a model that cannot play the role."""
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
    """Returns the saved dtype, so that outputs stay the same, or fp32 if this machine would have to emulate bf16."""
    return fast_dtype() if saved == "bfloat16" else getattr(torch, saved)


def take_llm_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Removes the options that apply to the LLM from the `kwargs` of `from_pretrained`, and returns them."""
    options = {key: kwargs.pop(key) for key in LLM_OPTIONS if key in kwargs}
    if (device_map := kwargs.get("device_map")) in SPREADING_MAPS:
        options["device_map"], kwargs["device_map"] = device_map, default_device()
    elif isinstance(device_map, dict) and device_map.keys() != {""}:
        raise ValueError('Only the LLM can be spread over devices. Pass its map as `llm_kwargs={"device_map": ...}`.')
    elif device_map is not None:  # A quantised LLM cannot be moved after loading.
        options["device_map"] = device_map
    return options


def move_to_llm_device(bridge: PreTrainedModel) -> None:
    """Moves the other parts to the device of the LLM's input. `hf_device_map` stops Trainer from moving them again."""
    device = execution_device(bridge.llm.get_input_embeddings())
    for child in bridge.children():
        if child not in (bridge.llm, bridge.llm_lora):  # Each LoRA layer stays beside the layer that it adapts.
            child.to(device)
    for flag in ("is_loaded_in_4bit", "is_loaded_in_8bit"):  # PEFT and Trainer read these on the outermost model.
        setattr(bridge, flag, getattr(bridge.llm, flag, False))
    if is_dispatched(bridge.llm):
        home = device.index if device.type == "cuda" else str(device)  # Accelerate names a GPU by its index.
        bridge.hf_device_map = {"": home} | {f"llm.{name}": place for name, place in bridge.llm.hf_device_map.items()}
