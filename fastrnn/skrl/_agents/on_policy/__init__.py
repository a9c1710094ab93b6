"""The base of agents that learn from their latest rollout."""
