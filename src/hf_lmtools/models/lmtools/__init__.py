"""Defines the small model family: one backbone with three heads, three position encodings and three objectives."""
