"""The entry point."""

import contextlib
import logging
import sys
from collections.abc import Sequence

import transformers
from jsonargparse import ArgumentParser

from . import eval_likelihood, eval_xbridge, generate, quickstart, train_lm, train_xbridge

COMMANDS = {
    "train.xbridge": train_xbridge,
    "train.lm": train_lm,
    "generate": generate,
    "eval.likelihood": eval_likelihood,
    "eval.xbridge": eval_xbridge,
    "quickstart": quickstart,
}


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="hf-lmtools", description="Bridges LLMs to translators, trains small LMs, and scores them."
    )
    commands = parser.add_subcommands(dest="command")
    training = ArgumentParser(description="Trains a model.")
    commands.add_subcommand("train", training, help="train a model")
    commands.add_subcommand("generate", generate.parser(), help="answer texts through a bridge")
    commands.add_subcommand("quickstart", train_xbridge.parser(), help="train a bridge, reload it and try it")
    kinds = training.add_subcommands(dest="kind")
    kinds.add_subcommand("xbridge", train_xbridge.parser(), help="train a bridge")
    kinds.add_subcommand("lm", train_lm.parser(), help="train a small language model")
    evaluation = ArgumentParser(description="Scores a model.")
    commands.add_subcommand("eval", evaluation, help="score a model")
    scores = evaluation.add_subcommands(dest="kind")
    scores.add_subcommand("likelihood", eval_likelihood.parser(), help="compute or bracket the likelihood of texts")
    scores.add_subcommand("xbridge", eval_xbridge.parser(), help="hold a bridge against the cascade and the bare LLM")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    transformers.logging.disable_progress_bar()  # a bar for every file loaded or saved
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hf_lmtools").setLevel(logging.INFO)
    args = build_parser().parse_args(argv)
    results = sys.stdout.buffer  # in UTF-8 like the input, whatever the locale
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Trainer prints its progress, and stdout is for results
            kind = args[args.command].get("kind")
            command = args.command if kind is None else f"{args.command}.{kind}"
            result = COMMANDS[command].run(args[command])
            for piece in [f"{result}\n"] * bool(result) if isinstance(result, str) else result:
                results.write(piece.encode())
                results.flush()
    except (ValueError, OSError) as error:
        print(f"hf-lmtools: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("hf-lmtools: interrupted. The same command resumes a training run.", file=sys.stderr)
        return 130
    return 0
