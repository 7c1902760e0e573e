"""Trains the small model family."""
