"""The flags that say where a command's models come from, and how they are held."""

import importlib.util
from typing import Any

import torch
from jsonargparse import ArgumentParser, Namespace
from transformers import BitsAndBytesConfig, pipeline

from ..likelihood.loading import at_revision, load_model, load_tokenizer
from ..models.common.loading import DTYPES, default_device, fast_dtype
from ..models.foreign.conventions import UNSTATED, Stated
from ..models.xbridge.backbones import SUB_CONFIGS
from ..models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration
from ..models.xbridge.processing_xbridge import XBridgeProcessor
from ..pipelines.xbridge import XBridgePipeline

SPREAD = "auto"


def add_loading_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--revision", help="a branch, tag or commit of --model on the Hub")
    parser.add_argument("--dtype", choices=DTYPES, default="auto", help="the type of the weights in memory")
    parser.add_argument("--device", help="cpu, cuda:1, mps and so on, or auto to spread the LLM; by default the GPU")
    parser.add_argument("--quantization", choices=["4bit", "8bit"], help="quantises the LLM with bitsandbytes")


def add_backbone_arguments(parser: ArgumentParser) -> None:
    for role in SUB_CONFIGS:
        parser.add_argument(f"--{role}", help=f"the id or folder of the bridge's {role}, if it has moved")
    parser.add_argument("--check_weights", type=bool, default=True, help="false takes backbones with other weights")


def chosen_device(args: Namespace) -> torch.device:
    if args.device in (None, SPREAD):
        return default_device()
    try:
        return torch.empty(0, device=f"cuda:{args.device}" if args.device.isdecimal() else args.device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"--device {args.device} is not available here. The default is {default_device()}.") from error


def load_bridge(args: Namespace, processor: XBridgeProcessor) -> XBridgePipeline:
    """Loads the model first, since `pipeline` would answer an error by trying again in fp32."""
    device, options = chosen_device(args), {role: args[role] for role in SUB_CONFIGS}
    options |= {"dtype": args.dtype, "revision": args.revision or "main", "check_weights": args.check_weights}
    model = XBridgeForConditionalGeneration.from_pretrained(args.model, **options, **_placement(args, device))
    is_placed = hasattr(model, "hf_device_map")
    return pipeline("xbridge", model=model, processor=processor, **{} if is_placed else {"device": device})


def load_scorer(
    args: Namespace, name: str, device: torch.device, tokenizer: str | None = None, stated: Stated = UNSTATED
) -> tuple[Any, Any]:
    """Returns a language model and its tokenizer. `--revision` is that of `--model`, or of the only model."""
    revision = args.revision if args.model in (name, None) else None
    source, given = at_revision(name, revision), tokenizer and load_tokenizer(tokenizer)
    model = load_model(source, device, stated, given, args.dtype, **_placement(args, device))
    loaded = load_tokenizer(given, model)
    for part in (model, loaded)[: 1 if given else 2] if revision else ():  # A signature should not hold a cache's path.
        part.name_or_path = f"{name}@{revision}"
    return model, loaded


def _placement(args: Namespace, device: torch.device) -> dict[str, Any]:
    options: dict[str, Any] = {"device_map": SPREAD} if args.device == SPREAD else {}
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
