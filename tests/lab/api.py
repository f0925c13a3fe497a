"""A small Kubernetes client that keeps its connections open, so that polling costs next to nothing."""

from __future__ import annotations

import http.client
import json
import ssl
from collections import defaultdict
from pathlib import Path
from typing import Any

from .network import Netns

NAMESPACED = {
    "api/v1": "Pod Service Endpoints PersistentVolumeClaim ConfigMap Secret Event ServiceAccount",
    "apis/apps/v1": "Deployment ReplicaSet StatefulSet DaemonSet",
    "apis/batch/v1": "Job",
    "apis/policy/v1": "PodDisruptionBudget",
    "apis/discovery.k8s.io/v1": "EndpointSlice",
    "apis/coordination.k8s.io/v1": "Lease",
    "apis/networking.k8s.io/v1": "Ingress",
    "apis/rbac.authorization.k8s.io/v1": "Role RoleBinding",
}
CLUSTER_WIDE = {
    "api/v1": "Node Namespace PersistentVolume",
    "apis/networking.k8s.io/v1": "IngressClass",
    "apis/rbac.authorization.k8s.io/v1": "ClusterRole ClusterRoleBinding",
    "apis/scheduling.k8s.io/v1": "PriorityClass",
    "apis/storage.k8s.io/v1": "CSIDriver CSINode StorageClass VolumeAttachment",
    "apis/flowcontrol.apiserver.k8s.io/v1": "FlowSchema PriorityLevelConfiguration",
    "apis/admissionregistration.k8s.io/v1": "MutatingWebhookConfiguration ValidatingWebhookConfiguration",
}


class ApiError(RuntimeError):
    """`status` is the HTTP status, or 0 if no server answered."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status


def url(kind: str, name: str | None = None, namespace: str | None = None) -> str:
    """Takes "Pod", "pod" or "pods". With neither name nor namespace, it means all namespaces."""
    for table in (NAMESPACED, CLUSTER_WIDE):
        for group, kinds in table.items():
            for singular in kinds.lower().split():
                plural = singular + "es" if singular.endswith("ss") else singular.removesuffix("s") + "s"
                if kind.lower() in (singular, plural):
                    scoped = table is NAMESPACED and (name or namespace)
                    scope = f"namespaces/{namespace or 'default'}" if scoped else None
                    return "/" + "/".join(filter(None, (group, scope, plural, name)))
    raise ValueError(f"the lab's client doesn't know the kind {kind}; use kubectl")


def is_ready(thing: dict[str, Any]) -> bool:
    return any(c["type"] == "Ready" and c["status"] == "True" for c in thing.get("status", {}).get("conditions", []))


class Client:
    """Safe to use from several threads."""

    def __init__(self, netns: Netns, ca: Path, cert: Path, key: Path) -> None:
        self._netns = netns
        self._tls = ssl.create_default_context(cafile=ca)
        self._tls.load_cert_chain(cert, key)
        self._idle: dict[str, list[http.client.HTTPSConnection]] = defaultdict(list)

    def connect(self, server: str) -> http.client.HTTPSConnection:
        connection = http.client.HTTPSConnection(server, 6443, timeout=15, context=self._tls)
        connection._create_connection = self._netns.connect
        return connection

    def request(self, servers: list[str], method: str, path: str, body: Any = None, content_type: str = "") -> Any:
        default = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Content-Type": content_type or default, "User-Agent": "lab"}
        data = None if body is None else json.dumps(body).encode()
        failure = "no server is on"
        for server in servers:
            try:
                connections = [self._idle[server].pop(), self.connect(server)]  # the old one may predate a reboot
            except IndexError:
                connections = [self.connect(server)]
            for connection in connections:
                try:
                    connection.request(method, path, data, headers)
                    response = connection.getresponse()
                    text = response.read().decode()
                except (OSError, http.client.HTTPException) as error:
                    connection.close()
                    failure = f"{server}: {error!r}"
                    continue
                self._idle[server].append(connection)
                if response.status >= 400:
                    raise ApiError(response.status, f"{method} {path}: {text}")
                return json.loads(text) if "json" in response.getheader("Content-Type", "") else text
        raise ApiError(0, f"{method} {path}: {failure}")

    def close(self) -> None:
        for connections in self._idle.values():
            while connections:
                connections.pop().close()
