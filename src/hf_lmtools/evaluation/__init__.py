"""Evaluates a bridge on test sets, next to the cascade and the bare LLM."""
