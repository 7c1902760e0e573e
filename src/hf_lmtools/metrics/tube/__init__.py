"""The likelihood as an `evaluate` module. Its loader copies `tube.py` elsewhere, so that imports by full names."""
