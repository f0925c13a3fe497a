"""What the stock manifests have in common."""

from __future__ import annotations

import shutil
from typing import TYPE_CHECKING, Any

from .. import image
from ..workloads import SAN, Object, host_path, mount, pod_spec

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
    mount(pod, "/usr", host_path("/usr"), readOnly=True)  # for the C library
    return mount(pod, "/programs", host_path(f"{SAN}/.programs"), readOnly=True)


def system_object(version: str, kind: str, name: str, labels: Object, **body: Any) -> Object:
    metadata = {"name": name, "namespace": NAMESPACE, "labels": labels}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}


def deployment(name: str, labels: Object, pod: Object, **rolling_update: int) -> Object:
    spec = {
        "replicas": 1,
        "strategy": {"type": "RollingUpdate", "rollingUpdate": rolling_update},
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    return system_object("apps/v1", "Deployment", name, labels, spec=spec)


def probe(path: str, port: int, **timing: int) -> Object:
    return {"httpGet": {"path": path, "port": port}, **timing}
