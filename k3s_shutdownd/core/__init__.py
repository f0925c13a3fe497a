"""The values that everything else shares."""
