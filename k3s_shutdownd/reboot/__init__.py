"""This package reboots a node in turn with the others."""
