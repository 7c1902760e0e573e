"""`hf-lmtools train lm`: trains a small language model from a recipe."""

import json

from accelerate import PartialState
from jsonargparse import ArgumentParser, Namespace

from ..training.lm.recipe import LMRecipe
from ..training.lm.run import train_lm
from .flags import add_config_argument, recipe_options, refuse_unused

PERPLEXITY_NAMES = {"causal": "perplexity", "masked": "masked perplexity", "block_diffusion": "perplexity by the ELBO"}


def parser() -> ArgumentParser:
    parser = ArgumentParser(description="Train a small language model. Flags override the YAML recipe.")
    add_config_argument(parser, "lm")
    parser.add_class_arguments(LMRecipe)
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    return parser


def run(args: Namespace) -> str:
    recipe = LMRecipe(**recipe_options(args))
    refuse_unused(args, recipe.unused_options())
    scores = train_lm(recipe).scores
    if not PartialState().is_main_process:
        return ""
    if args.json:
        return json.dumps({"output_dir": args.output_dir, "validation": scores})
    saved, label = f"Saved the model in {args.output_dir}", PERPLEXITY_NAMES[args.objective]
    return f"Validation: loss {scores['loss']:.3f}, {label} {scores['perplexity']:.1f}\n{saved}" if scores else saved
