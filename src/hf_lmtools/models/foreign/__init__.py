"""Loads other projects' checkpoints into Transformers' own classes, with no remote code."""
