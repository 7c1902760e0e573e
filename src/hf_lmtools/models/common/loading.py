"""Loads plain, PEFT and multimodal language models, in a dtype that suits the machine, and checksums them."""

import importlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file

from .mixins import HUB_OPTIONS
from .modules import is_dispatched, is_quantised, loaded_parameters

DTYPES = ("auto", "float32", "bfloat16", "float16")
CHECKSUM_CHUNK, ODD_MULTIPLIER = 1 << 22, 12347
PLACEMENT_FLAGS = ("is_quantized", "hf_quantizer", "quantization_method", "is_loaded_in_4bit", "is_loaded_in_8bit")


def import_peft() -> Any:
    """Imports PEFT on demand. It takes seconds, and with an import statement every checkpoint would require it."""
    return importlib.import_module("peft")


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options of `from_pretrained` that say how to fetch a file from the Hub."""
    return {key: options[key] for key in (*HUB_OPTIONS, "revision") if key in options}


def find_file(name: str, file: str, options: dict[str, Any] | None = None) -> str | None:
    """Returns the path of a file in a model's folder or repository, or `None` if the model has no such file."""
    if not Path(name).is_dir() and (Path(name).is_absolute() or name.startswith(".")):
        raise FileNotFoundError(f"There is no folder {name}.")  # Transformers would call it a malformed model id.
    with suppress(OSError):  # If the whole model is missing, loading it gives the better error.
        return cached_file(name, file, **hub_options(options or {}))
    return None


def base_of(name: str, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns a PEFT adapter's base model and the options to load it with. Any other model is its own base."""
    if find_file(name, "config.json", options) or not (path := find_file(name, "adapter_config.json", options)):
        return name, options
    adapter = json.loads(Path(path).read_bytes())
    if not (base := adapter.get("base_model_name_or_path")):
        raise ValueError(f"The adapter {name} names no base model. Set `base_model_name_or_path` in its config.")
    if adapter.get("num_virtual_tokens"):
        raise ValueError(f"The adapter {name} adds virtual tokens, which is not supported. Use one such as LoRA.")
    return base, options | {"revision": adapter.get("revision")}


def load_config(name: str, **options: Any) -> Any:
    """Loads a model's config or, for a PEFT adapter, its base model's config."""
    base, options = base_of(name, options)
    trust = options.get("trust_remote_code")
    try:
        return AutoConfig.from_pretrained(base, **hub_options(options), trust_remote_code=trust)
    except OSError as error:
        if Path(base).is_dir():
            raise
        raise OSError(f"There is no folder {base}, and no such model could be fetched from the Hub. {error}") from error


def load_tokenizer(name: str, **options: Any) -> Any:
    """Loads a model's tokenizer. An adapter's own is preferred, since it may add tokens or change the chat template."""
    base, base_options = base_of(name, options)
    if base != name and find_file(name, "tokenizer_config.json", options):
        return AutoTokenizer.from_pretrained(name, config=load_config(name, **options), **options)
    return AutoTokenizer.from_pretrained(base, **base_options)


def load_with_adapter(auto_class: Any, name: str, **options: Any) -> Any:
    """Loads a model, as a `PeftModel` if `name` is an adapter. Refuses a checkpoint that lacks some weights."""
    base, base_options = base_of(name, options)
    model, report = auto_class.from_pretrained(base, **base_options, output_loading_info=True)
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise ValueError(f"{base} lacks {missing[0]!r}, which would be random. Pass a checkpoint with its LM head.")
    if base == name:
        return model
    if find_file(name, "tokenizer_config.json", options):
        tokens = len(load_tokenizer(name, **hub_options(options)))
        if tokens > len(model.get_input_embeddings().weight):  # The adapter then holds the resized embeddings.
            model.resize_token_embeddings(tokens, mean_resizing=False)
    model.name_or_path = model.config.name_or_path = name
    return import_peft().PeftModel.from_pretrained(model, name, **hub_options(options))


def is_peft_model(model: Any) -> bool:
    return hasattr(model, "active_peft_config")


def merged(model: Any) -> Any:
    """Merges any adapter and removes PEFT's wrapper. Quantised weights stay unmerged, since merging would round."""
    if not is_peft_model(model):
        return model
    if is_quantised(model):
        return model.get_base_model()
    base = model.get_base_model()
    table, head = base.get_input_embeddings(), base.get_output_embeddings()
    if head is not None and any(hasattr(layer, "base_layer") for layer in (table, head)):
        # With tied weights, merging into the embeddings would change the head too, and the reverse.
        layer = getattr(head, "base_layer", head)
        layer.weight = torch.nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
    base = model.merge_and_unload()
    if head is not None and not base.config.is_encoder_decoder:
        _record_tying(base)
    return base


def _record_tying(model: Any) -> None:
    """Records in the config whether the head is tied to the embeddings, so that the model saves and loads as it is."""
    head, table = (layer.weight for layer in (model.get_output_embeddings(), model.get_input_embeddings()))
    if not (head.is_meta or table.is_meta):  # Offloading splits a tied parameter in two.
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = head is table
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


def wraps_a_causal_lm(config: Any) -> bool:
    """Returns whether this is a multimodal model whose text model is a causal LM, such as Gemma 3 from 4B up."""
    text_config = getattr(config, "text_config", None)
    return not config.is_encoder_decoder and type(text_config) in MODEL_FOR_CAUSAL_LM_MAPPING


def text_model_of(model: Any) -> Any:
    """Returns a multimodal model's text model and head as a causal LM on the same weights, and other models as is."""
    if not wraps_a_causal_lm(model.config):
        return model
    body = model.get_decoder()
    with torch.device("meta"):
        text_model = AutoModelForCausalLM.from_config(model.config.text_config)
    setattr(text_model, text_model.base_model_prefix, body)
    text_model.set_output_embeddings(model.get_output_embeddings())
    text_model.config, text_model.generation_config = body.config, model.generation_config
    text_model.name_or_path = model.name_or_path
    _record_tying(text_model)
    vars(text_model).update({flag: getattr(model, flag) for flag in PLACEMENT_FLAGS if hasattr(model, flag)})
    if is_dispatched(model):
        text_model.hf_device_map = model.hf_device_map
        hooks = importlib.import_module("accelerate.hooks")  # A checkpoint's exported code must load without it.
        hooks.add_hook_to_module(text_model, hooks.AlignDevicesHook(io_same_device=True))
    return text_model.eval()


def check_revision(name: str, revision: str | None) -> None:
    """Refuses a revision for a local folder, where it would have no effect."""
    if revision is not None and Path(name).is_dir():
        raise ValueError(f"{name} is a folder, which has no revisions. Leave out `revision`.")


def check_revisions(revisions: dict[str, str | None] | None, sources: dict[str, Any]) -> None:
    """Refuses a revision for any backbone that is absent or a local folder, where it would have no effect."""
    for role, revision in (revisions or {}).items():
        source = sources.get(role)
        if revision is not None and (source is None or (isinstance(source, str | Path) and Path(source).is_dir())):
            raise ValueError(f"`revisions` names {role!r}, but no such backbone comes from the Hub. Leave it out.")


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def cpu_has_bf16() -> bool:
    """Returns whether the CPU has bf16 instructions and `ATEN_CPU_CAPABILITY` lets torch use them."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu.get_capabilities()["avx512_bf16"]


def fast_dtype(device: torch.device | None = None) -> torch.dtype:
    """Returns bf16 if the device has instructions for it, and otherwise fp32. Emulated bf16 is several times slower."""
    device = device or default_device()
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and cpu_has_bf16()
    return torch.bfloat16 if native else torch.float32


def autocast_to(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """Returns a context in which fp32 weights take activations of `dtype`. For fp32 it keeps the caller's autocast."""
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=torch.is_autocast_enabled(device.type))
    return torch.autocast(device.type, dtype=dtype)


@torch.no_grad()
def weight_checksum(module: nn.Module) -> str:
    """Returns a checksum of a module's weights, computed on their own device.

    It sums the weights' bf16 bit patterns, both plain and scrambled. It therefore ignores the dtype that the weights
    were loaded in, and also their names and order, which Transformers changes between releases. It guards against
    accidents, not against tampering.
    """
    total = torch.zeros(2, dtype=torch.int64, device="cpu")
    for parameter in loaded_parameters(module):
        sums = torch.zeros_like(total, device=parameter.device)
        for chunk in parameter.flatten().split(CHECKSUM_CHUNK):
            bits = chunk.to(torch.bfloat16).view(torch.int16)
            scrambled = (bits * ODD_MULTIPLIER).add_(1).mul_(bits)
            sums += torch.stack([each.sum(dtype=torch.int32) for each in (bits, scrambled)])  # Overflow is harmless.
        total += sums.cpu()
    return "".join(f"{part % 2**32:08x}" for part in total.tolist())
