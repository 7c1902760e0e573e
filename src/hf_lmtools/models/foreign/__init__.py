"""Opens the checkpoints of other projects on Transformers' own classes, with no remote code."""
