"""`hf-lmtools convert`: rewrites a third-party checkpoint so that it needs no remote code."""

import inspect

from jsonargparse import ArgumentParser, Namespace

from ..convert.run import convert_checkpoint


def parser() -> ArgumentParser:
    parser = ArgumentParser(
        description="Convert a diffusion LM or the authors' XBridge so that it needs no remote code."
    )
    parser.add_argument("source", help="Convert this model id or folder.")
    parser.add_argument("--output_dir", required=True, help="Write to this folder, which must not hold a model yet.")
    parser.add_function_arguments(convert_checkpoint, skip={"source", "output_dir"})
    return parser


def run(args: Namespace) -> str:
    return str(convert_checkpoint(**{name: args[name] for name in inspect.signature(convert_checkpoint).parameters}))
