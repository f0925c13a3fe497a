"""This package reads what k3s's unit and files say about this node. Nothing here needs k3s or D-Bus to be running.

Most of these files are for root alone; anyone else gets a PermissionError.
"""
