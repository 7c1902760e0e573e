"""Implements XBridge (Bu and Feng, arXiv 2603.17512): a frozen LLM between a translator's encoder and decoder."""
