"""The generation flags that `generate`, `eval xbridge` and `demo` share."""

from typing import Any

from jsonargparse import ArgumentParser, Namespace

PIPELINE_FLAGS = ("system_prompt", "max_new_tokens", "num_beams", "repair", "glossary", "batch_size")


def add_generation_arguments(parser: ArgumentParser) -> None:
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
