"""Runs one command: results to stdout, progress to stderr, and a mistake as one line."""

import contextlib
import importlib
import logging
import sys
from collections.abc import Sequence

import transformers
from jsonargparse import ArgumentError


def run_command(name: str, arguments: Sequence[str]) -> int:
    """The command `eval xbridge` is the module `eval_xbridge`, with its `parser` and its `run`."""
    transformers.logging.disable_progress_bar()  # a bar for every file loaded or saved
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hf_lmtools").setLevel(logging.INFO)
    command = importlib.import_module(f".{name.replace(' ', '_')}", __package__)
    parser = command.parser()
    parser.prog, parser.exit_on_error = f"hf-lmtools {name}", False
    results = sys.stdout.buffer  # in UTF-8 like the input, whatever the locale
    try:
        args = parser.parse_args(arguments)
        with contextlib.redirect_stdout(sys.stderr):  # Trainer prints its progress, and stdout is for results
            result = command.run(args)
            for piece in [f"{result}\n"] * bool(result) if isinstance(result, str) else result:
                results.write(piece.encode())
                results.flush()
    except (ValueError, OSError, ArgumentError) as error:
        print("hf-lmtools:", *(line.strip() for line in str(error).splitlines() if line.strip()), file=sys.stderr)
        return 2 if isinstance(error, ArgumentError) else 1
    except KeyboardInterrupt:
        print("hf-lmtools: interrupted." + " The same command resumes it." * name.startswith("train"), file=sys.stderr)
        return 130
    return 0
