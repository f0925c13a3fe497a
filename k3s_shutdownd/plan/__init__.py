"""From facts to one plan. Nothing here does any I/O."""
