"""Longhorn's instance manager with its budget, and a share manager. See its instance_manager_controller.go."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..api import url
from ..storage import csi_claim, install_csi
from ..traffic_apps import server_spec
from ..workloads import Object, budget, owned_by, pod_spec, scheduling_on, service, workload

if TYPE_CHECKING:
    from ..cluster import Lab
    from ..node import Node

DRIVER = "driver.longhorn.io"
SHARE, SHARE_MANAGER, INSTANCE_MANAGER = "share", "share-manager-share", "instance-manager"


class Longhorn:
    """On one node. The Service `SHARE` stands for the export of the ReadWriteMany claim of that name."""

    def __init__(self, node: Node) -> None:
        self.has_the_last_replica = False
        self._node, lab = node.name, node.lab
        install_csi(lab, name=DRIVER)
        engines = _pod(INSTANCE_MANAGER, "InstanceManager", pod_spec(0.2, nodeName=node.name), {})
        export = service(SHARE)
        export["spec"]["selector"] = {"longhorn.io/share-manager": SHARE}
        with scheduling_on(node):
            lab.apply(engines, export, *csi_claim(SHARE, DRIVER, "ReadWriteMany"))
            lab.controllers.start(self._reconcile)
            lab.wait(lambda: SHARE_MANAGER in lab.ready_endpoints(node.name), 60, "share manager")

    def _reconcile(self, lab: Lab) -> None:
        if not (share_manager := lab.get("pod", SHARE_MANAGER)):
            lab.apply(_pod(SHARE_MANAGER, "ShareManager", server_spec(0), {"longhorn.io/share-manager": SHARE}))
            return
        attachments = (each["spec"] for each in lab.get("volumeattachments")["items"])
        attached = {each["source"]["persistentVolumeName"] for each in attachments if each["nodeName"] == self._node}
        has_an_engine = attached - {SHARE} or share_manager["spec"].get("nodeName") == self._node
        is_needed = has_an_engine or self.has_the_last_replica or not lab.node(self._node)["spec"].get("unschedulable")
        is_there = bool(lab.get("poddisruptionbudget", INSTANCE_MANAGER))
        if is_needed and not is_there:
            lab.apply(budget(INSTANCE_MANAGER, INSTANCE_MANAGER, minAvailable=1))
        elif is_there and not is_needed:
            lab.api("DELETE", url("poddisruptionbudget", INSTANCE_MANAGER))


def _pod(name: str, owner: str, spec: Object, labels: Object) -> Object:
    component = {"InstanceManager": "instance-manager", "ShareManager": "share-manager"}[owner]
    pod = workload(
        "Pod", name, {**spec, "restartPolicy": "Never"}, labels={"longhorn.io/component": component, **labels}
    )
    pod["metadata"]["annotations"] = {}  # Its hostPaths are no more expendable than the original's.
    return owned_by(pod, "longhorn.io/v1beta2", owner)
