"""What only a server has: etcd, the API server and the controllers."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from . import audit
from .pki import kubeconfig
from .pod_network import API_SERVICE, SERVICES

if TYPE_CHECKING:
    from .node import Node

# The controllers reach their API server here, where the faults leave them alone.
CONTROLLERS_ADDRESS = "127.0.0.2"
API_NAMES = ("kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local")


def install(node: Node) -> None:
    pki, server = node.lab.pki, f"{node.data_dir}/server"
    addresses = ("127.0.0.1", CONTROLLERS_ADDRESS, node.ip, API_SERVICE, *API_NAMES)
    cert, key = pki.issue(f"api-{node.name}", "/CN=api", *addresses)
    if node is node.lab.servers[0]:
        pki.issue("tokens", "/CN=tokens")
    tokens = {"sa.crt": pki.dir / "tokens.crt", "sa.key": pki.dir / "tokens.key"}
    for name, file in {"ca.crt": pki.ca, "api.crt": cert, "api.key": key, **tokens}.items():
        node.put(f"{server}/tls/{name}", file.read_bytes(), 0o600)
    for path, user, address in (
        ("/etc/rancher/k3s/k3s.yaml", "system:admin", "127.0.0.1"),
        (f"{server}/controllers.kubeconfig", "controllers", CONTROLLERS_ADDRESS),
    ):
        identity = pki.issue(user, f"/O=system:masters/CN={user}")
        node.put(path, kubeconfig(f"https://{address}:6443", pki.ca, *identity, embed=True), 0o600)
    node.put(f"{server}/audit.yaml", json.dumps(audit.POLICY))


def commands(node: Node) -> tuple[list[list[str]], list[list[str]]]:
    """What to start at once, and what to start when the API is ready."""
    server, alone = f"{node.data_dir}/server", len(node.lab.servers) == 1
    etcd = {
        "name": node.name,
        "data-dir": f"{server}/db/etcd",
        "listen-peer-urls": f"http://{node.ip}:2380",
        "initial-advertise-peer-urls": f"http://{node.ip}:2380",
        "initial-cluster": ",".join(f"{peer.name}=http://{peer.ip}:2380" for peer in node.lab.servers),
        "listen-client-urls": "http://127.0.0.1:2379",
        "advertise-client-urls": "http://127.0.0.1:2379",
        # k3s's timings. A sole member would only wait them out at each boot.
        "heartbeat-interval": 20 if alone else 500,
        "election-timeout": 100 if alone else 5000,
    }
    api = {
        "etcd-servers": "http://127.0.0.1:2379",
        "advertise-address": node.ip,
        "authorization-mode": "Node,RBAC",
        "enable-admission-plugins": "NodeRestriction",
        "allow-privileged": "true",
        "client-ca-file": f"{server}/tls/ca.crt",
        "tls-cert-file": f"{server}/tls/api.crt",
        "tls-private-key-file": f"{server}/tls/api.key",
        "service-account-key-file": f"{server}/tls/sa.crt",
        "service-account-signing-key-file": f"{server}/tls/sa.key",
        "service-account-issuer": "https://kubernetes.default.svc",
        "service-cluster-ip-range": SERVICES,
        "audit-policy-file": f"{server}/audit.yaml",
        "audit-log-path": audit.LOG,
        "audit-log-maxsize": 10000,
    }
    client = {
        "kubeconfig": f"{server}/controllers.kubeconfig",
        "leader-elect": str(not alone).lower(),
        "secure-port": 0,
    }
    manager = {**client, "root-ca-file": f"{server}/tls/ca.crt"}
    if node.lab.is_quick:  # k3s leaves all of these at Kubernetes' defaults.
        client |= {"kube-api-qps": 500, "kube-api-burst": 1000}
        # The taints of a node that has come back are lifted, and some claims bound, only once per period.
        manager |= {**client, "node-monitor-period": "500ms", "pvclaimbinder-sync-period": "1s"}
    return (
        [_command("etcd", etcd), _command("kube-apiserver", api)],
        [_command("kube-controller-manager", manager), _command("kube-scheduler", client)],
    )


def _command(program: str, flags: dict[str, object]) -> list[str]:
    return [program, *(f"--{name}={value}" for name, value in flags.items())]
