"""This package has the long-running service, and the stop hook that stands in for it."""
