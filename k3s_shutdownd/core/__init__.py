"""This package has the values that all the others share."""
