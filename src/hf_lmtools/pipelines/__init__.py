"""Implements the "xbridge" pipeline: request checks, routing, batching and streaming."""
