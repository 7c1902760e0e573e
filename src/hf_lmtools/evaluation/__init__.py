"""Holds a bridge against the cascade and the bare LLM."""
