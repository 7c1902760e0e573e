"""Provides the likelihood as an `evaluate` metric.

`evaluate.load` copies `tube.py` into its own cache, so that file must use absolute imports.
"""
