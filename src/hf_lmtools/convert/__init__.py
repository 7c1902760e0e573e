"""Writes other projects' checkpoints in a form that needs none of their code."""
