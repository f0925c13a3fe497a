"""Rebooting in turn with the other nodes."""
