"""The container runtime, CSI drivers, and kubelet's files on volumes."""
