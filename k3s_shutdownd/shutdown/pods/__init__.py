"""This package follows the pods, and stops them."""
