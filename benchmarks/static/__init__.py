"""Counts what a GPU would run, with no GPU: `python -m benchmarks.static`."""
