"""Runs one command. Results go to stdout, progress goes to stderr, and an error is reported in one line."""

import contextlib
import gc
import importlib
import logging
import sys
import textwrap
import traceback
from argparse import ArgumentError
from collections.abc import Sequence

import torch
import transformers
from jsonargparse import Namespace

from . import flags

MAX_MESSAGE = 800


def run_command(name: str, arguments: Sequence[str]) -> int:
    """Runs a command and returns its exit status. The command `eval xbridge` is the module `eval_xbridge`."""
    transformers.logging.disable_progress_bar()  # It would draw one for every file that is loaded or saved.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hf_lmtools").setLevel(logging.INFO)
    command = importlib.import_module(f".{name.replace(' ', '_')}", __package__)
    parser = command.parser()
    parser.prog, parser.exit_on_error = f"hf-lmtools {name}", False
    parser.add_argument("--debug", action="store_true", help="Show the traceback of an error.")
    results, args = sys.stdout.buffer, Namespace()  # Writing bytes keeps results in UTF-8 in any locale.
    try:
        args = flags.parse(parser, arguments)
        with contextlib.redirect_stdout(sys.stderr):  # Trainer prints its progress, and stdout is for results.
            result = command.run(args)
            for piece in [f"{result}\n"] * bool(result) if isinstance(result, str) else result:
                results.write(piece.encode())
                results.flush()
    except Exception as error:
        if args.get("debug", "--debug" in arguments):
            traceback.print_exc()
        message, status = _one_line(error, name), 2 if isinstance(error, ArgumentError) else 1
    except KeyboardInterrupt:
        message, status = "interrupted." + " The same command resumes it." * name.startswith("train"), 130
    else:
        return 0
    gc.collect()  # An abandoned progress bar would otherwise draw itself once more, after the message.
    print("hf-lmtools:", message, file=sys.stderr)
    return status


def _one_line(error: Exception, command: str) -> str:
    message = textwrap.shorten(str(error), MAX_MESSAGE, placeholder=" ... --debug shows the rest.")
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        resume = "Run it again with a smaller `device_batch_size`, which resumes it."
        return "Out of memory. " + (resume if command.startswith("train") else "Try a smaller --batch_size or --dtype.")
    if isinstance(error, ValueError | OSError | ArgumentError):
        return message
    return f"{type(error).__name__}: {message} (--debug shows the traceback.)"
