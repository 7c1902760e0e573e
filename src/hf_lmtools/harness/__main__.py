"""Runs the harness's own command with these backends registered, since the harness cannot discover plugins."""

from lm_eval.__main__ import cli_evaluate

cli_evaluate()
