"""Scores generated text against references, and provides the likelihood as an `evaluate` metric."""
