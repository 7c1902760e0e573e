"""Holds the loading, padding and Hub code that the model families share."""
