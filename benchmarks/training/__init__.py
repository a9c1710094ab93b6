"""Iterations a second of whole agents, beside skrl 2's: `python -m benchmarks.training`."""
