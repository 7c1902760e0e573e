"""The `hf-lmtools` command: parse, call, print."""
