"""Recipes, the warm start and the trainer."""
