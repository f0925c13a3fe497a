"""This package knows the node as it is: what runs on it, what the cluster says of it, and its way back into service."""
