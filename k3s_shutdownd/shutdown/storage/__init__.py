"""This package takes volumes and mounts down."""
