"""The storage drivers of this node."""
