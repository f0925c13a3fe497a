"""This package is the command line. Each module reads its arguments, calls the work and prints the answer."""
