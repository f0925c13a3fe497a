"""Making the program part of a system."""
