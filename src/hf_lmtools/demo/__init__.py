"""Serves a web page for trying a bridge and the likelihood scorer."""
