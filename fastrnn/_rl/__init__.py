"""What recurrent agents need, on plain tensors. It imports no framework."""
