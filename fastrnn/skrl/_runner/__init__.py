"""From YAML to models and agents, and from a policy to an exported file."""
