"""Pods that others need in order to stop."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from pathlib import PurePosixPath

from k3s_shutdownd.model.pods import Pod


class Role(str, Enum):
    STORAGE = "storage"
    FILE_SERVER = "file-server"
    DRIVER = "driver"
    NETWORK = "network"


@dataclass(frozen=True)
class Rule:
    """Matches a pod that has everything the rule gives: all its labels, its container and its namespace."""

    name: str
    role: Role = Role.STORAGE
    labels: tuple[tuple[str, str], ...] = ()
    container: str | None = None
    namespace: str | None = None

    def matches(self, pod: Pod) -> bool:
        return (
            all(pod.labels.get(key) == value for key, value in self.labels)
            and (self.container is None or self.container in pod.container_names)
            and self.namespace in (None, pod.namespace)
        )


def _labelled(name: str, role: Role, key: str, *values: str) -> list[Rule]:
    return [Rule(name, role, ((key, value),)) for value in values]


LONGHORN = (
    *_labelled("Longhorn", Role.STORAGE, "longhorn.io/component", "instance-manager"),
    *_labelled("Longhorn", Role.FILE_SERVER, "longhorn.io/component", "share-manager"),
    *_labelled("Longhorn", Role.DRIVER, "longhorn.io/component", "engine-image"),
    *_labelled("Longhorn", Role.STORAGE, "app", "longhorn-manager"),
    *_labelled("Longhorn", Role.DRIVER, "app", "longhorn-csi-plugin"),
)

# docs/classes.md names the manifest that each entry was checked against.
KNOWN = (
    *LONGHORN,
    *_labelled("Rook-Ceph", Role.STORAGE, "app", "rook-ceph-osd", "rook-ceph-mon", "rook-ceph-mgr"),
    *_labelled("Rook-Ceph", Role.FILE_SERVER, "app", "rook-ceph-mds", "rook-ceph-nfs"),
    *_labelled("Ceph CSI", Role.DRIVER, "app", "csi-rbdplugin", "csi-cephfsplugin", "csi-nfsplugin"),
    *_labelled("NFS CSI", Role.DRIVER, "app", "csi-nfs-node"),
    *_labelled("SMB CSI", Role.DRIVER, "app", "csi-smb-node"),
    Rule("OpenEBS Mayastor", Role.STORAGE, (("app", "io-engine"),), container="io-engine"),
    Rule("OpenEBS Mayastor", Role.DRIVER, (("app", "csi-node"),), container="csi-node"),
    *_labelled("OpenEBS", Role.DRIVER, "openebs.io/component-name", "openebs-lvm-node", "openebs-zfs-node"),
    *_labelled("Cilium", Role.NETWORK, "k8s-app", "cilium", "cilium-envoy"),
    Rule("Calico", Role.NETWORK, container="calico-node"),
    *_labelled("Calico", Role.NETWORK, "k8s-app", "calico-typha"),
    Rule("Multus", Role.NETWORK, container="kube-multus"),
    Rule("MetalLB", Role.NETWORK, (("app", "metallb"), ("component", "speaker"))),
    Rule("MetalLB", Role.NETWORK, (("app.kubernetes.io/name", "metallb"), ("app.kubernetes.io/component", "speaker"))),
    *_labelled("MetalLB", Role.NETWORK, "app.kubernetes.io/component", "frr-k8s"),
    Rule("kube-vip", Role.NETWORK, container="kube-vip"),
    *_labelled("KubeVirt", Role.DRIVER, "kubevirt.io", "virt-handler"),
)

_FILE_SERVER_PORTS = {2049: "NFS", 445: "SMB", 3260: "iSCSI"}


def recognise(pod: Pod, extra: Iterable[Rule] = ()) -> tuple[Role, str] | None:
    """The pod's role and the reason for it, or None if it isn't infrastructure."""
    for rule in (*extra, *KNOWN):
        if rule.matches(pod):
            return rule.role, f"part of {rule.name}"
    for port, protocol in _FILE_SERVER_PORTS.items():
        if port in pod.ports:
            return Role.FILE_SERVER, f"serves {protocol} on port {port}"
    if any(PurePosixPath(path).name == "plugins_registry" for path in pod.host_paths):
        return Role.DRIVER, "registers a plugin with kubelet"
    if pod.shares_mounts:
        return Role.DRIVER, "shares mounts with the host"
    if pod.host_network and any("cni" in PurePosixPath(path).parts for path in pod.host_paths):
        return Role.NETWORK, "installs a CNI plugin"
    if pod.static and pod.labels.get("tier") == "control-plane":
        return Role.NETWORK, "static pod of the control plane"
    return None
