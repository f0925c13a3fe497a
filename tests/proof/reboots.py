"""Nodes that boot again when they have gone off, and what the cluster looks like meanwhile."""

import contextlib
import time
from dataclasses import dataclass, field

from tests.lab import ApiError, is_ready, now


@dataclass
class Seen:
    order: list = field(default_factory=list)
    most_out_of_service: int = 0
    fewest_replicas: int = 99


def boot_again(nodes, is_over, timeout, app=None):
    """Until `is_over(seen)`. `app` names the pods whose ready replicas are counted."""
    lab, seen, end = nodes[0].lab, Seen(), now() + timeout
    while not is_over(seen):
        assert now() < end, f"still not over; rebooted so far: {seen.order}"
        out = {node.name for node in nodes if not node.is_on}
        with contextlib.suppress(ApiError):
            out |= {node.name for node in nodes if lab.node(node.name)["spec"].get("unschedulable")}
            own = [pod for pod in lab.pods() if pod["metadata"]["labels"].get("app") == app]
            ready = sum(is_ready(pod) and "deletionTimestamp" not in pod["metadata"] for pod in own)
            seen.fewest_replicas = min(seen.fewest_replicas, ready)
        seen.most_out_of_service = max(seen.most_out_of_service, len(out))
        for node in (node for node in nodes if not node.is_on):
            seen.order.append(node.name)
            node.boot()
        time.sleep(0.3)
    return seen
