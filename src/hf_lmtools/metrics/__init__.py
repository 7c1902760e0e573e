"""Scores for what models write."""
