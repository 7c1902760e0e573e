"""What can be known of a text without a model: its language, its layout, and what in it must not change."""
