"""This package reads the settings and checks them."""
