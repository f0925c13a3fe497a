"""What the stock manifests have in common."""

from __future__ import annotations

import shutil
from typing import TYPE_CHECKING, Any

from .. import image
from ..workloads import SAN, Object, mount_programs, pod_metadata, pod_spec, with_node_programs

if TYPE_CHECKING:
    from ..cluster import Lab

NAMESPACE = "kube-system"
TOLERATIONS = [
    {"key": "CriticalAddonsOnly", "operator": "Exists"},
    {"key": "node-role.kubernetes.io/control-plane", "operator": "Exists", "effect": "NoSchedule"},
]


def program_pod(lab: Lab, program: str, arguments: str, **spec: Any) -> Object:
    """Runs one of conda-forge's programs under a shell, which records the signal and passes it on."""
    copy = lab.san / ".programs" / program
    if not copy.exists():
        copy.parent.mkdir(exist_ok=True)
        shutil.copy(image.program(program), copy)
    pod = pod_spec(
        prestop=False,
        setup=f"/programs/{program} {arguments} & program=$!",
        teardown="kill -TERM $program; await $program",
        priorityClassName="system-cluster-critical",
        serviceAccountName=program,
        tolerations=TOLERATIONS,
        **spec,
    )
    with_node_programs(pod)  # for the C library
    return mount_programs(pod, "/programs", f"{SAN}/.programs")


def system_object(version: str, kind: str, name: str, labels: Object, **body: Any) -> Object:
    metadata = {"name": name, "namespace": NAMESPACE, "labels": labels}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}


def deployment(name: str, labels: Object, pod: Object, **rolling_update: int) -> Object:
    spec = {
        "replicas": 1,
        "strategy": {"type": "RollingUpdate", "rollingUpdate": rolling_update},
        "selector": {"matchLabels": labels},
        "template": {"metadata": pod_metadata(pod, labels), "spec": pod},
    }
    return system_object("apps/v1", "Deployment", name, labels, spec=spec)


def probe(path: str, port: int, **timing: int) -> Object:
    return {"httpGet": {"path": path, "port": port}, **timing}
