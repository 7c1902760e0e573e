"""The harness's own command, with these backends: it has no way to discover a plugin."""

from lm_eval.__main__ import cli_evaluate

cli_evaluate()
