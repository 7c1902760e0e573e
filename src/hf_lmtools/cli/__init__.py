"""The `hf-lmtools` subcommands. Each module has a `parser()`, and a `run(args)` that returns the text to print."""
