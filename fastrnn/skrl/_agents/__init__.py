"""An on-policy and an off-policy base, and one file for each algorithm."""
