"""The `hf-lmtools` entry point. It lives outside the package so that `--help` does not have to import torch."""

import argparse
import sys
from collections.abc import Sequence

COMMANDS = {
    "train xbridge": "Train a bridge between an LLM and a translator.",
    "train lm": "Train a small language model.",
    "generate": "Answer or translate texts with a bridge.",
    "eval xbridge": "Compare a bridge with the cascade and the bare LLM.",
    "eval likelihood": "Compute or bound the log-likelihood of texts.",
    "convert": "Convert a third-party checkpoint so that it needs no remote code.",
    "publish": "Upload a model or the TUBE metric to the Hub.",
    "demo": "Serve a web page for trying a bridge and scoring texts.",
    "quickstart": "Train a bridge, reload it and show its translations.",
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
        description="Connect LLMs to translators, train small LMs and measure their likelihood.\n\ncommands:\n"
        + "\n".join(f"  {command:<17}{summary}" for command, summary in COMMANDS.items()),
        epilog="Each command has its own --help.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.parse_known_args(words or ["--help"])
    print(f"hf-lmtools: {' '.join(words[:2])!r} is not a command. Use one of: {', '.join(COMMANDS)}.", file=sys.stderr)
    return 2
