"""Lays out a node's disk as k3s and its install.sh would."""

from __future__ import annotations

import json
import uuid
from typing import TYPE_CHECKING, Any

from . import containers, control_plane, pod_network
from .guest.k3s import SOCKET, parse_arguments
from .pki import kubeconfig
from .pod_network import LEASES
from .system import GUEST
from .workloads import EVIDENCE

if TYPE_CHECKING:
    from .node import Node

__all__ = ["LEASES", "install", "introduce_servers", "parse_arguments"]

CONTAINERD = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "{pause}"
  restrict_oom_score_adj = true
  disable_apparmor = true
  disable_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "/usr/lib/cni"
  conf_dir = "{agent}/etc/cni/net.d"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
  SystemdCgroup = true
"""
SQLITE_STOPS_IN = 2
CONTROLLER_USER = "system:k3s-controller"
UNIT = """[Unit]
Description=Lightweight Kubernetes
Wants=network-online.target
After=network-online.target

[Install]
WantedBy=multi-user.target

[Service]
Type=notify
EnvironmentFile=-/etc/default/%N
EnvironmentFile=-/etc/sysconfig/%N
EnvironmentFile=-/etc/systemd/system/{unit}.service.env
KillMode=process
Delegate=yes
TasksMax=infinity
TimeoutStartSec=0
Restart=always
RestartSec=5s
ExecStart=/usr/local/bin/k3s \\
    {role} \\
{args}
"""


def install(node: Node, kubelet: dict[str, Any]) -> None:
    node.put("/etc/machine-id", uuid.uuid4().hex + "\n")
    node.put("/etc/hosts", f"127.0.0.1 localhost\n{node.ip} {node.name}\n")
    node.put(f"{EVIDENCE}/.keep", "")
    node.path(EVIDENCE).chmod(0o777)
    _install_unit(node)
    _install_containerd(node)
    _install_identities(node)
    _install_kubelet(node, kubelet)
    if node.role == "server":
        control_plane.install(node)


def introduce_servers(node: Node) -> None:
    """Done at each boot, because the servers aren't all known when a node is added."""
    servers = [server.ip for server in node.lab.servers]
    before, after = control_plane.commands(node) if node.role == "server" else ([], [])
    settings = {
        "name": node.name,
        "servers": servers,
        "flannel": pod_network.flannel(node),
        "before_api": before,
        "after_api": [*after, pod_network.kube_proxy(node)],
        "waits_for_etcd": node.waits_for_etcd and node.role == "server",
        "datastore_stops_in": 0 if node.lab.is_quick or len(servers) > 1 else SQLITE_STOPS_IN,
    }
    node.put("/etc/lab.json", json.dumps(settings))
    if node.role == "agent":
        balancer = {"ServerURL": f"https://{servers[0]}:6443", "ServerAddresses": [f"{ip}:6443" for ip in servers]}
        node.put(f"{node.data_dir}/agent/etc/k3s-agent-load-balancer.json", json.dumps(balancer, indent=2))


def _install_unit(node: Node) -> None:
    node.put("/usr/local/bin/k3s", (GUEST / "k3s.py").read_bytes(), 0o755)
    args = "".join("\t'" + arg.replace("'", "'\\''") + "' \\\n" for arg in node.args)
    unit = f"/etc/systemd/system/{node.unit}.service"
    node.put(unit, UNIT.format(unit=node.unit, role=node.role, args=args))
    environment = f"K3S_TOKEN='lab'\nK3S_URL='https://{node.lab.servers[0].ip}:6443'\n" if node.role == "agent" else ""
    node.put(f"{unit}.env", environment, 0o600)
    wants = node.path("/etc/systemd/system/multi-user.target.wants")
    wants.mkdir()
    (wants / f"{node.unit}.service").symlink_to(unit)


def _install_containerd(node: Node) -> None:
    agent, release = f"{node.data_dir}/agent", f"{node.data_dir}/data/0123abcd"
    for binary in ("containerd", "containerd-shim-runc-v2"):
        node.put(f"{release}/bin/{binary}", node.disk.read(f"/usr/bin/{binary}"), 0o755)
    node.path(f"{node.data_dir}/data/current").symlink_to(release)
    node.put(f"{agent}/etc/containerd/config.toml", CONTAINERD.format(pause=containers.PAUSE, agent=agent))
    node.put(f"{agent}/etc/crictl.yaml", f"runtime-endpoint: unix://{SOCKET}\n", 0o600)
    # From the server's busybox, because an agent's may be too old for the workloads.
    node.put(f"{agent}/images/lab.tar", containers.archive(node.lab.servers[0].disk.layers[-1]))
    node.put(f"{agent}/etc/cni/net.d/10-lab.conflist", json.dumps(pod_network.cni(node)))


def controller_role() -> list[dict[str, Any]]:
    """As much of what k3s grants to the controller on each of its nodes as the product uses."""
    head = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": CONTROLLER_USER}}
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": CONTROLLER_USER}
    rules = [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list", "watch"]}]
    return [
        {**head, "kind": "ClusterRole", "rules": rules},
        {
            **head,
            "kind": "ClusterRoleBinding",
            "roleRef": role,
            "subjects": [{"kind": "User", "name": CONTROLLER_USER}],
        },
    ]


def _install_identities(node: Node) -> None:
    agent, pki = f"{node.data_dir}/agent", node.lab.pki
    url = f"https://127.0.0.1:{6444 if node.role == 'agent' else 6443}"
    identities = {
        "kubelet": pki.issue(f"node-{node.name}", f"/O=system:nodes/CN=system:node:{node.name}"),
        "kube-proxy": pki.issue(f"kube-proxy-{node.name}", "/CN=system:kube-proxy"),
        "k3s-controller": pki.issue(f"k3s-controller-{node.name}", f"/CN={CONTROLLER_USER}"),
    }
    for user, (cert, key) in identities.items():
        stem = f"{agent}/client-{user}"
        files = {f"{agent}/server-ca.crt": pki.ca, f"{stem}.crt": cert, f"{stem}.key": key}
        for path, source in files.items():
            node.put(path, source.read_bytes(), 0o600)
        node.put(f"{agent}/{user.replace('-', '')}.kubeconfig", kubeconfig(url, *files), 0o600)


def _install_kubelet(node: Node, settings: dict[str, Any]) -> None:
    agent = f"{node.data_dir}/agent"
    node.put(f"{agent}/pod-manifests/.keep", "")
    defaults = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{SOCKET}",
        "cgroupDriver": "systemd",
        "staticPodPath": f"{agent}/pod-manifests",
        "tlsCertFile": f"{agent}/client-kubelet.crt",  # or it spends its first start on making RSA keys
        "tlsPrivateKeyFile": f"{agent}/client-kubelet.key",
        "clusterDNS": [pod_network.CLUSTER_DNS],
        "clusterDomain": "cluster.local",
        "allowedUnsafeSysctls": ["net.ipv4.ip_forward"],  # for svclb
        "failSwapOn": False,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"nodefs.available": "0%"},
        "makeIPTablesUtilChains": False,
        "maxPods": 250,
        "featureGates": {"KubeletInUserNamespace": True},  # tolerates the read-only /proc/sys and rlimits
    }
    node.put(f"{agent}/etc/kubelet.conf.d/00-k3s-defaults.conf", json.dumps({**defaults, **settings}))
