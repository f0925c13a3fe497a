"""This package speaks to the Kubernetes API, and no other reads or builds its JSON."""
