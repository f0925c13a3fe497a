"""Keeping Services up: their endpoints, and both sides of a hand-over."""
