"""A fail-closed admission webhook whose only pod runs in the cluster that it guards."""

from __future__ import annotations

import base64
import contextlib
import shutil
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .api import ApiError, url
from .system import GUEST
from .webhook import KIND
from .workloads import SAN, mount_programs, pod_spec, scheduling_on, with_node_programs, workload

if TYPE_CHECKING:
    from .cluster import Lab
    from .node import Node

NAME = "gate"


@contextlib.contextmanager
def guarding(
    node: Node, operation: str, resource: str, port: int = 443, account: str = "default", **fields: Any
) -> Iterator[None]:
    """Its pod starts on this node, and isn't pinned to it. `fields` go into the Deployment's spec."""
    lab, directory = node.lab, node.lab.san / NAME
    directory.mkdir()
    for file in (GUEST / "webhook.py", *lab.pki.issue(NAME, f"/CN={NAME}", f"{NAME}.default.svc")):
        shutil.copy(file, directory)
    serve = f"python3 /gate/webhook.py /gate/{NAME}.crt /gate/{NAME}.key 8000 &"
    spec = with_node_programs(pod_spec(setup=serve, serviceAccountName=account))
    spec["containers"][0]["readinessProbe"] = {"tcpSocket": {"port": 8000}, "periodSeconds": 1}
    address = {"selector": {"app": NAME}, "ports": [{"port": port, "targetPort": 8000}]}
    with scheduling_on(node):
        lab.apply(
            workload("Deployment", NAME, mount_programs(spec, "/gate", f"{SAN}/{NAME}"), **fields),
            {"apiVersion": "v1", "kind": "Service", "metadata": {"name": NAME}, "spec": address},
        )
        lab.wait(lambda: any(pod.startswith(NAME) for pod in lab.ready_endpoints(node.name)), 60, "webhook's pod")
    rules = [("CREATE", "configmaps"), (operation, resource)]
    settings = {
        "name": f"{NAME}.lab.test",
        "clientConfig": {
            "service": {"namespace": "default", "name": NAME, "port": port},
            "caBundle": base64.b64encode(lab.pki.ca.read_bytes()).decode(),
        },
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": [o], "resources": [r]} for o, r in rules],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "failurePolicy": "Fail",
        "timeoutSeconds": 2,
    }
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": KIND, "metadata": {"name": NAME}}
    lab.apply({**head, "webhooks": [settings]})
    try:
        lab.wait(lambda: answers(lab), 30, "answer from the webhook")
        yield
    finally:
        lab.api("DELETE", url(KIND, NAME))


def answers(lab: Lab) -> bool:
    probe = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "refused-by-the-webhook"}}
    try:
        lab.api("POST", f"{url('configmaps', namespace='default')}?dryRun=All", probe)
    except ApiError as error:
        return "denied the request" in str(error)
    return False
