"""Training the small model family."""
