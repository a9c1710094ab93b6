"""The backends: each runs one layer in one direction, as `reference.py` specifies."""
