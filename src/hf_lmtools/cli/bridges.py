"""The flags that the commands which run a bridge share."""

from typing import Any

from jsonargparse import ArgumentParser, Namespace


def add_generation_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--system_prompt", help="for every request, best in English")
    parser.add_argument("--max_new_tokens", type=int | None, help="the LLM's longest answer")
    parser.add_argument("--num_beams", type=int | None, help="the LLM's beams")
    parser.add_argument("--generation", type=dict[str, Any], default={}, help="further settings for the LLM")
    parser.add_argument("--decoder", type=dict[str, Any], default={}, help="settings for the translator's decoder")
    parser.add_argument("--repair", type=bool, default=True, help="checks numbers, code, URLs and markup")
    parser.add_argument("--glossary", help="a JSON or YAML file of terms that stay, or have a fixed translation")
    parser.add_argument("--batch_size", type=int | None, help="texts or segments at a time; by default what fits")


def generation_options(args: Namespace) -> dict[str, Any]:
    names = ("system_prompt", "max_new_tokens", "num_beams", "repair", "glossary", "batch_size")
    if twice := [name for name in names if name in args.generation and name in args.get("typed", ())]:
        raise ValueError(f"--{twice[0]} is also set in --generation. Pass it once.")
    return (
        {name: args[name] for name in names if args[name] is not None}
        | args.generation
        | {"decoder_kwargs": args.decoder}
    )
