"""The phases. Each can be cancelled anywhere and run again, also by another process."""
