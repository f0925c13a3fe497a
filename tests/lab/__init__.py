"""A cluster of real nodes on one machine: systemd, logind, kubelet, containerd and runc in namespaces.

Nothing in it has a route out. The programs in `guest/` run inside the nodes, never on the host.
"""

from .api import ApiError, is_ready
from .cluster import Lab
from .faults import drop_api, refuse_api, throttle_api
from .node import Node
from .system import now, run, wait

__all__ = ["ApiError", "Lab", "Node", "drop_api", "is_ready", "now", "refuse_api", "run", "throttle_api", "wait"]
