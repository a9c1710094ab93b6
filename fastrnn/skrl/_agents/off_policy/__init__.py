"""The base of agents that learn from a replay memory."""
