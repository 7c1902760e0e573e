"""Converts other projects' checkpoints to a form that needs none of their code."""
