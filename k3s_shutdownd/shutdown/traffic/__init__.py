"""This package keeps Services up: it minds their endpoints, and has both sides of a hand-over."""
