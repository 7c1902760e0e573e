"""`hf-lmtools train xbridge`: trains a bridge from a recipe."""

import json

from accelerate import PartialState
from jsonargparse import ArgumentParser, Namespace

from ..training.xbridge.recipe import Phase, Recipe, WarmStart
from ..training.xbridge.run import train_bridge
from .flags import add_config_argument, recipe_options, refuse_unused


def parser() -> ArgumentParser:
    parser = ArgumentParser(description="Train a bridge. Flags override the YAML recipe.")
    add_config_argument(parser, "xbridge")
    parser.add_argument("--languages", nargs="+", type=str, default=[], help="Train on these and English, e.g. de fr.")
    parser.add_argument("--unseen_languages", nargs="+", type=str, default=[], help="Route these without training.")
    parser.add_class_arguments(Recipe, skip={"languages", "unseen_languages"})
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    return parser


def recipe_from(args: Namespace) -> Recipe:
    options = recipe_options(args)
    phases = {name: Phase(**options[name]) for name in ("stage1", "stage1_decoder", "stage2", "stage3")}
    options.update(phases, warm_start=WarmStart(**options["warm_start"]))
    recipe = Recipe(**options)
    refuse_unused(args, recipe.unused_options())
    return recipe


def run(args: Namespace) -> str:
    scores = train_bridge(recipe_from(args)).scores
    if not PartialState().is_main_process:
        return ""
    if args.json:
        return json.dumps({"output_dir": args.output_dir, "validation": scores})
    lines = [
        f"{phase}: " + ", ".join(f"{name} {value:.2f}" for name, value in values.items())
        for phase, values in scores.items()
        if values
    ]
    return "\n".join([*lines, f"Saved the bridge in {args.output_dir}"])
