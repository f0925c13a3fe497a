"""What k3s's unit and files say about this node. Nothing here needs k3s or D-Bus to be running.

Most of these files are for root alone; anyone else gets a PermissionError.
"""

from k3s_shutdownd.k3s.containerd import Command, containerd_command
from k3s_shutdownd.k3s.discovery import find_k3s, locate_k3s
from k3s_shutdownd.k3s.network import api_servers, pod_network_dies_on_clean_exit

__all__ = ["Command", "api_servers", "containerd_command", "find_k3s", "locate_k3s", "pod_network_dies_on_clean_exit"]
