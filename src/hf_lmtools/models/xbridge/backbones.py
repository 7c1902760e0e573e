"""Loads the frozen models, and keeps the record by which a checkpoint finds and recognises them again."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_TEXT_ENCODING_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForTextEncoding,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils.hub import resolve_revision

from ...nn.checksum import weight_checksum
from ...nn.hub_ready import HUB_OPTIONS
from ...nn.placement import is_quantised
from ...nn.precision import fast_dtype
from .translators import family_of

Backbone: TypeAlias = str | Path | PreTrainedModel

SUB_CONFIGS = {"llm": "text_config", "translator": "translator_config", "encoder": "encoder_config"}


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
    """Of the input embeddings, which quantising leaves as they are."""

    @property
    def is_local(self) -> bool:
        return not self.name or Path(self.name).is_absolute()


def adopt(role: str, source: Backbone, dtype: torch.dtype, **options: Any) -> tuple[PreTrainedModel, BackboneRecord]:
    """Loads a backbone for a new bridge, or takes one that is already loaded."""
    live = isinstance(source, torch.nn.Module)
    name = str(getattr(source, "name_or_path", source))
    name = str(Path(name).resolve()) if name and Path(name).is_dir() else name
    revision = options.pop("revision", None)
    if name and not Path(name).is_dir():
        hub_options = {key: options[key] for key in ("cache_dir", "token", "local_files_only") if key in options}
        resolved = resolve_revision(name, revision, **hub_options)
        revision = getattr(resolved, "resolved", resolved)
    if not live:
        model = load(role, name, dtype=dtype, revision=revision, **options)
        return model, _record_of(model, name, revision, model)
    model = prepare(role, source)
    if is_quantised(model):
        raise ValueError(
            f"The {role} is quantised, so nothing can show that it still is {name!r}. Pass that name instead, with "
            '`llm_kwargs={"quantization_config": ...}`.'
        )
    try:  # it may have been changed since it was loaded, which only the original can show
        original = load(role, name, dtype=model.dtype, revision=revision, **options) if name else None
    except (OSError, ValueError):
        original = None
    return model, _record_of(model, name or None, revision, original)


def _record_of(
    model: PreTrainedModel, name: str | None, revision: str | None, original: PreTrainedModel | None
) -> BackboneRecord:
    record = BackboneRecord(name, revision, None, dtype_name(model.dtype))
    if original is not None:
        record.checksum = None if is_quantised(original) else weight_checksum(original)
        record.embedding_checksum = weight_checksum(original.get_input_embeddings())
    return record


def restore(
    role: str,
    record: BackboneRecord,
    expected: PreTrainedConfig,
    source: Backbone | None,
    check_weights: bool,
    **options: Any,
) -> tuple[PreTrainedModel, BackboneRecord]:
    """Loads the backbone that a checkpoint names, or `source` in its place."""
    options.setdefault("dtype", usable_dtype(record.dtype))
    if source is not None:
        model, found = adopt(role, source, **options)
        checksum = weight_checksum(model) if isinstance(source, torch.nn.Module) else found.checksum
    else:
        try:
            model, found = adopt(role, str(record.name), **{"revision": record.revision, **options})
        except OSError as error:
            raise OSError(
                f"This bridge needs {record.name!r} as its {role}, which could not be loaded. If it has moved, pass "
                f"`{role}=` with its new place. The cause: {error}"
            ) from error
        checksum = found.checksum
    _check_shape(role, model.config, expected)
    if checksum and record.checksum:
        is_the_same = checksum == record.checksum
    else:  # one of the two is quantised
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


def load(role: str, name: str, dtype: torch.dtype, **options: Any) -> PreTrainedModel:
    config_options = {key: options[key] for key in (*HUB_OPTIONS, "revision", "trust_remote_code") if key in options}
    auto_class = _auto_class(role, AutoConfig.from_pretrained(name, **config_options))
    return prepare(role, auto_class.from_pretrained(name, dtype=dtype, **options))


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
    if config.is_encoder_decoder or not (custom or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING):
        raise ValueError(f"A {config.model_type!r} model cannot be the LLM. Pass a causal LM such as Llama as `llm=`.")
    return AutoModelForCausalLM


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def usable_dtype(saved: str) -> torch.dtype:
    """The saved type, so that outputs stay the same, unless it is bf16 and this machine would have to emulate it."""
    return fast_dtype() if saved == "bfloat16" else getattr(torch, saved)
