"""Reads training data, generates the translations and answers that it lacks, and batches it."""
