"""`hf-lmtools train lm`."""

import json

from accelerate import PartialState
from jsonargparse import ArgumentParser, Namespace

from ..training.lm.recipe import LMRecipe
from ..training.lm.run import train_lm
from .recipes import add_config_argument

PERPLEXITY_NAMES = {"causal": "perplexity", "masked": "masked perplexity", "block_diffusion": "perplexity by the ELBO"}


def parser() -> ArgumentParser:
    parser = ArgumentParser(description="Trains a small language model. Flags override the YAML.")
    add_config_argument(parser, "lm")
    parser.add_class_arguments(LMRecipe)
    parser.add_argument("--json", action="store_true", help="prints the result as JSON")
    return parser


def run(args: Namespace) -> str:
    options = {name: value for name, value in args.as_dict().items() if name not in ("config", "json")}
    scores = train_lm(LMRecipe(**options)).scores
    if not PartialState().is_main_process:
        return ""
    if args.json:
        return json.dumps({"output_dir": args.output_dir, "validation": scores})
    saved = f"Saved the model in {args.output_dir}"
    if not scores:
        return saved
    return (
        f"Validation: loss {scores['loss']:.3f}, {PERPLEXITY_NAMES[args.objective]} {scores['perplexity']:.1f}\n{saved}"
    )
