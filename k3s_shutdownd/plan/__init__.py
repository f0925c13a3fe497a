"""This package turns facts into one plan. Nothing here does any I/O."""
