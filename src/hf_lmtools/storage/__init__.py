"""Writes files safely, so that a killed process, a full disk or a wrong path never destroys a user's data."""
