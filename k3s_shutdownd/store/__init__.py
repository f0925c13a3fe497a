"""This package reads and writes our own files."""
