"""The sequence that drains a node, and the way back."""
