"""Publishes models and the metric on the Hugging Face Hub."""
