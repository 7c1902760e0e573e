"""Handles text without any model: languages, document structure, sentence splitting and checks on translations."""
