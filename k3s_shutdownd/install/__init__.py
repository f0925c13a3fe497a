"""This package makes the program part of a system."""
