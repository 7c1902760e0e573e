"""Building blocks that know nothing of a particular model."""
