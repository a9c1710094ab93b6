"""The parts of recurrent agents that work on plain tensors, and import no framework."""
