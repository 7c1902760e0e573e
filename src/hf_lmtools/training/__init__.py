"""Trains bridges and small language models, from a recipe or with a `Trainer`."""
