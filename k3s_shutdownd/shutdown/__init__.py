"""This package carries the plan out."""
