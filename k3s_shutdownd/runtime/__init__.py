"""This package speaks to the container runtime and to CSI drivers, and reads kubelet's files on volumes."""
