"""The `hf-lmtools` command. It stands outside the package, whose import loads torch, so that `--help` is instant."""

import argparse
import sys
from collections.abc import Sequence

COMMANDS = {
    "train xbridge": "train a bridge between an LLM and a translator",
    "train lm": "train a small language model",
    "generate": "answer or translate texts through a bridge",
    "eval xbridge": "hold a bridge against the cascade and the bare LLM",
    "eval likelihood": "compute or bracket the likelihood of texts",
    "convert": "turn others' checkpoints into ordinary ones",
    "publish": "upload a model, or the TUBE metric, to the Hub",
    "demo": "serve a page to try a bridge and the likelihood",
    "quickstart": "train a bridge, reload it and try it",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    for command in COMMANDS:
        if words[: (size := len(command.split()))] == command.split():
            from hf_lmtools.cli.running import run_command

            return run_command(command, words[size:])

    parser = argparse.ArgumentParser(
        prog="hf-lmtools",
        usage="hf-lmtools COMMAND [options]",
        description="Bridges LLMs to translators, trains small LMs, and scores them.\n\ncommands:\n"
        + "\n".join(f"  {command:<17}{summary}" for command, summary in COMMANDS.items()),
        epilog="Each command has its own --help.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.parse_known_args(words or ["--help"])
    print(f"hf-lmtools: {' '.join(words[:2])!r} is no command. Use one of: {', '.join(COMMANDS)}.", file=sys.stderr)
    return 2
