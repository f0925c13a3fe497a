"""Taking volumes and mounts down."""
