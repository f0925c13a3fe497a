"""Pods as the API gives them."""

from typing import Any

from k3s_shutdownd.model.pod_objects import pod_from_api
from k3s_shutdownd.model.pods import Json, Pod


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
