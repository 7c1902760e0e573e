"""The small model family: one backbone under three heads, three kinds of position and three objectives."""
