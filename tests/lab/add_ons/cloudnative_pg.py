"""CloudNativePG's switchover at a cordon, with two instances on `local-path`. See its replicas.go."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..api import url
from ..stock import local_claim, local_path
from ..system import now
from ..traffic_apps import server_spec
from ..workloads import EVIDENCE, budget, claim, mount, on_node, owned_by, service, workload

if TYPE_CHECKING:
    from ..cluster import Lab
    from ..node import Node

ROLE = "cnpg.io/instanceRole"
PRIMARY, REPLICA, READ_WRITE = "db-1", "db-2", "db-rw"
STEP_TAKES = 3
# A primary waits for its clients to hang up, which a connection pool never does.
SMART_SHUTDOWN = "[ ! -e /evidence/primary ] || sleep 180"


class CloudNativePG:
    def __init__(self, primary: Node, replica: Node) -> None:
        self.promoted_at: float | None = None
        self._primary, self._cordoned_at, lab = primary, 0.0, primary.lab
        local_path.install(lab)
        for name, role, node in ((PRIMARY, "primary", primary), (REPLICA, "replica", replica)):
            spec = server_spec(0, SMART_SHUTDOWN, grace=1800, nodeSelector=on_node(node.name))
            mount(spec, "/data", claim(name))
            pod = workload("Pod", name, spec, labels={"cnpg.io/podRole": "instance", ROLE: role})
            lab.apply(local_claim(name), owned_by(pod, "postgresql.cnpg.io/v1", "Cluster"))
        guard, writes = budget("db-primary", "", minAvailable=1), service(READ_WRITE)
        guard["spec"]["selector"]["matchLabels"] = writes["spec"]["selector"] = {ROLE: "primary"}
        lab.apply(guard, writes)
        self.address = lab.get("service", READ_WRITE)["spec"]["clusterIP"]
        lab.wait_ready(2)
        replica.path(f"{EVIDENCE}/primary").unlink(missing_ok=True)
        primary.path(f"{EVIDENCE}/primary").touch()
        lab.controllers.start(self._reconcile)

    def _reconcile(self, lab: Lab) -> None:
        """Since 1.28.3 the old primary leaves its budget as the switchover begins, and not as it ends."""
        if self.promoted_at or not lab.node(self._primary.name)["spec"].get("unschedulable"):
            return
        self._cordoned_at = self._cordoned_at or now()
        if now() > self._cordoned_at + 2 * STEP_TAKES:
            _label(lab, REPLICA, "primary")
            self.promoted_at = now()
            _label(lab, PRIMARY, "replica")
        elif now() > self._cordoned_at + STEP_TAKES:
            self._primary.path(f"{EVIDENCE}/primary").unlink(missing_ok=True)
            _label(lab, PRIMARY, "unhealthy")


def _label(lab: Lab, pod: str, role: str) -> None:
    lab.api("PATCH", url("pod", pod), {"metadata": {"labels": {ROLE: role}}})
