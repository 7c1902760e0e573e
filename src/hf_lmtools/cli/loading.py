"""The flags that say how a model is loaded and how a bridge generates, and the functions that apply them."""

import importlib.util
from typing import Any

import torch
from jsonargparse import ArgumentParser, Namespace
from transformers import BitsAndBytesConfig, pipeline

from ..likelihood.loading import at_revision, load_model, load_tokenizer
from ..models.common.loading import DTYPES, default_device, fast_dtype
from ..models.foreign.conventions import NO_OVERRIDES, Overrides
from ..models.xbridge.backbones import SUB_CONFIGS
from ..models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration
from ..models.xbridge.processing_xbridge import XBridgeProcessor
from ..pipelines.xbridge import XBridgePipeline

AUTO_DEVICE_MAP = "auto"
PIPELINE_FLAGS = ("system_prompt", "max_new_tokens", "num_beams", "repair", "glossary", "batch_size")


def add_loading_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--revision", help="Load this branch, tag or commit of --model from the Hub.")
    parser.add_argument("--dtype", choices=DTYPES, default="auto", help="Load the weights in this dtype.")
    parser.add_argument("--device", help="Run on cpu, cuda:1 or the like, not the default GPU. `auto` spreads the LLM.")
    parser.add_argument("--quantization", choices=["4bit", "8bit"], help="Quantise the LLM with bitsandbytes.")


def add_bridge_arguments(parser: ArgumentParser) -> None:
    """Adds the flags that `generate`, `eval xbridge` and `demo` share."""
    for role in SUB_CONFIGS:
        parser.add_argument(
            f"--{role}", help=f"Load the bridge's {role} from this model id or folder, if it has moved."
        )
    parser.add_argument("--check_weights", type=bool, default=True, help="Reject backbones whose weights have changed.")
    add_loading_arguments(parser)
    parser.add_argument("--system_prompt", help="Add this system prompt to every request. English works best.")
    parser.add_argument("--max_new_tokens", type=int | None, help="Limit the LLM's answer to this many tokens.")
    parser.add_argument("--num_beams", type=int | None, help="Run the LLM with this many beams.")
    parser.add_argument("--generation", type=dict[str, Any], default={}, help="Set other `generate` options (LLM).")
    parser.add_argument("--decoder", type=dict[str, Any], default={}, help="Set `generate` options (translator).")
    parser.add_argument("--repair", type=bool, default=True, help="Check and repair numbers, code, URLs and markup.")
    parser.add_argument("--glossary", help="Read terms to keep, or to translate in a fixed way, from JSON or YAML.")
    parser.add_argument("--batch_size", type=int | None, help="Fix the number of texts or segments per batch.")


def generation_options(args: Namespace) -> dict[str, Any]:
    """Converts the flags into the pipeline's keyword arguments."""
    if twice := [name for name in PIPELINE_FLAGS if name in args.generation and name in args.get("typed", ())]:
        raise ValueError(f"--{twice[0]} is also set in --generation. Pass it once.")
    options = {name: args[name] for name in PIPELINE_FLAGS if args[name] is not None}
    return options | args.generation | {"decoder_kwargs": args.decoder}


def chosen_device(args: Namespace) -> torch.device:
    if args.device in (None, AUTO_DEVICE_MAP):
        return default_device()
    try:
        return torch.empty(0, device=f"cuda:{args.device}" if args.device.isdecimal() else args.device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"--device {args.device} is not available here. The default is {default_device()}.") from error


def load_bridge(args: Namespace, processor: XBridgeProcessor) -> XBridgePipeline:
    """Returns the pipeline. The model is loaded first, because `pipeline` would retry a failed load in fp32."""
    device, options = chosen_device(args), {role: args[role] for role in SUB_CONFIGS}
    options |= {"dtype": args.dtype, "revision": args.revision or "main", "check_weights": args.check_weights}
    model = XBridgeForConditionalGeneration.from_pretrained(args.model, **options, **_placement(args, device))
    is_placed = hasattr(model, "hf_device_map")
    return pipeline("xbridge", model=model, processor=processor, **{} if is_placed else {"device": device})


def load_scorer(
    args: Namespace, name: str, device: torch.device, tokenizer: str | None = None, overrides: Overrides = NO_OVERRIDES
) -> tuple[Any, Any]:
    """Returns a language model and its tokenizer. `--revision` applies to `--model`, or to `--lm` if it is alone."""
    revision = args.revision if args.model in (name, None) else None
    source, given = at_revision(name, revision), tokenizer and load_tokenizer(tokenizer)
    model = load_model(source, device, overrides, given, args.dtype, **_placement(args, device))
    loaded = load_tokenizer(given, model)
    if revision:  # The result's signature should name the revision, not a path in the Hub cache.
        for part in [model] if given else [model, loaded]:
            part.name_or_path = f"{name}@{revision}"
    return model, loaded


def _placement(args: Namespace, device: torch.device) -> dict[str, Any]:
    options: dict[str, Any] = {"device_map": AUTO_DEVICE_MAP} if args.device == AUTO_DEVICE_MAP else {}
    if args.quantization is None:
        return options
    if importlib.util.find_spec("bitsandbytes") is None:
        raise ValueError("--quantization needs bitsandbytes. Install it, or the extra hf-lmtools[quantization].")
    if args.quantization == "8bit":
        config = BitsAndBytesConfig(load_in_8bit=True)
    else:
        dtype = fast_dtype(device) if args.dtype == "auto" else args.dtype
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    return {"device_map": {"": device}, **options, "quantization_config": config}
