"""Pods as the API gives them."""

from typing import Any

from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.kube.pods import pod_from_api


def api_pod(
    owner: str | None = "ReplicaSet",
    container: Json | None = None,
    spec: Json | None = None,
    status: Json | None = None,
    **metadata: Any,
) -> Pod:
    owners = [{"kind": owner, "controller": True}] if owner else []
    return pod_from_api(
        {
            "metadata": {"uid": "uid", "namespace": "default", "name": "pod", "ownerReferences": owners, **metadata},
            "spec": {"containers": [{"name": "main", **(container or {})}], **(spec or {})},
            "status": status or {},
        }
    )
