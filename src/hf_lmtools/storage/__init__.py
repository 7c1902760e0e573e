"""Writes users' files so that a kill, a full disk or a mistake loses nothing."""
