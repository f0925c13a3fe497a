"""Infrastructure is the pods that others need in order to stop."""

from collections.abc import Iterable, Sequence
from enum import IntEnum, auto
from pathlib import PurePosixPath

from k3s_shutdownd.core.config import InfrastructureRule, Role
from k3s_shutdownd.core.pods import Pod

_FILE_SERVER_PORTS = {2049: "NFS", 445: "SMB", 3260: "iSCSI"}
_CSI_CONTROLLER_CONTAINERS = {"csi-attacher", "csi-provisioner", "csi-resizer", "csi-snapshotter"}
_SERVICE_LB_LABEL = "svccontroller.k3s.cattle.io/svcname"


class Layer(IntEnum):
    """The layers are listed in the order in which they stop.

    What is on the host's network may be serving what is on the pods'.
    """

    WORKLOAD = 0
    BACKEND = auto()
    """Infrastructure is connected to it, but any storage here may be serving its volumes."""
    ON_OTHER_STORAGE = auto()
    STORAGE = auto()
    STORAGE_ON_THE_HOST = auto()
    DNS = auto()
    NETWORK = auto()
    NETWORK_ON_THE_HOST = auto()


def _labelled(name: str, role: Role, key: str, *values: str) -> list[InfrastructureRule]:
    return [InfrastructureRule(name, role, ((key, value),)) for value in values]


LONGHORN = (
    *_labelled("Longhorn", Role.STORAGE, "longhorn.io/component", "instance-manager"),
    *_labelled("Longhorn", Role.FILE_SERVER, "longhorn.io/component", "share-manager"),
    *_labelled("Longhorn", Role.DRIVER, "longhorn.io/component", "engine-image"),
    *_labelled("Longhorn", Role.STORAGE, "app", "longhorn-manager"),
    *_labelled("Longhorn", Role.DRIVER, "app", "longhorn-csi-plugin"),
)


DRIVERS_THAT_NEED_THE_API = ("local.csi.openebs.io", "zfs.csi.openebs.io")
"""OpenEBS's LVM and ZFS drivers look a volume up there before they unmount it."""
KUBE_VIP = InfrastructureRule("kube-vip", Role.NETWORK, container="kube-vip")

# docs/dev/infrastructure.md names the manifest that each entry was checked against.
KNOWN = (
    *LONGHORN,
    *_labelled("Rook-Ceph", Role.STORAGE, "app", "rook-ceph-osd", "rook-ceph-mon", "rook-ceph-mgr"),
    *_labelled("Rook-Ceph", Role.FILE_SERVER, "app", "rook-ceph-mds", "rook-ceph-nfs"),
    *_labelled("Ceph CSI", Role.DRIVER, "app", "csi-rbdplugin", "csi-cephfsplugin", "csi-nfsplugin"),
    *_labelled("NFS CSI", Role.DRIVER, "app", "csi-nfs-node"),
    *_labelled("SMB CSI", Role.DRIVER, "app", "csi-smb-node"),
    InfrastructureRule("OpenEBS Mayastor", Role.STORAGE, (("app", "io-engine"),), container="io-engine"),
    InfrastructureRule("OpenEBS Mayastor", Role.DRIVER, (("app", "csi-node"),), container="csi-node"),
    *_labelled("OpenEBS", Role.DRIVER, "openebs.io/component-name", "openebs-lvm-node", "openebs-zfs-node"),
    *_labelled("Cilium", Role.NETWORK, "k8s-app", "cilium", "cilium-envoy"),
    InfrastructureRule("Calico", Role.NETWORK, container="calico-node"),
    *_labelled("Calico", Role.NETWORK, "k8s-app", "calico-typha"),
    InfrastructureRule("Multus", Role.NETWORK, container="kube-multus"),
    InfrastructureRule("MetalLB", Role.NETWORK, (("app", "metallb"), ("component", "speaker"))),
    InfrastructureRule(
        "MetalLB", Role.NETWORK, (("app.kubernetes.io/name", "metallb"), ("app.kubernetes.io/component", "speaker"))
    ),
    *_labelled("MetalLB", Role.NETWORK, "app.kubernetes.io/component", "frr-k8s"),
    KUBE_VIP,
    *_labelled("KubeVirt", Role.DRIVER, "kubevirt.io", "virt-handler"),
)


def recognise(
    pod: Pod, extra: Iterable[InfrastructureRule] = (), neighbours: Sequence[Pod] = ()
) -> tuple[Role, str] | None:
    """Returns the pod's role and the reason for it, or None if it isn't infrastructure."""
    for rule in (*extra, *KNOWN):
        if rule.matches(pod):
            return rule.role, f"part of {rule.name}"
    for port, protocol in _FILE_SERVER_PORTS.items():
        if port in pod.ports and not is_service_lb(pod):
            return Role.FILE_SERVER, f"serves {protocol} on port {port}"
    if any(PurePosixPath(path).name == "plugins_registry" for path in pod.host_paths):
        return Role.DRIVER, "registers a plugin with kubelet"
    if (pod.shares_mounts and not _is_csi_controller(pod)) or _mounts_for_neighbours(pod, neighbours):
        return Role.DRIVER, "shares mounts with the host"
    if pod.host_network and any("cni" in PurePosixPath(path).parts for path in pod.host_paths):
        return Role.NETWORK, "installs a CNI plugin"
    if pod.static and pod.labels.get("tier") == "control-plane":
        return Role.NETWORK, "static pod of the control plane"
    return None


def is_cluster_dns(pod: Pod) -> bool:
    return pod.labels.get("k8s-app") in ("kube-dns", "node-local-dns")


def may_proxy_services(pod: Pod) -> bool:
    """Cilium does so for pods even beside kube-proxy, and whether Calico does can't be seen from its pod."""
    return pod.labels.get("k8s-app") in ("cilium", "calico-node", "kube-proxy", "kube-router")


def is_service_lb(pod: Pod) -> bool:
    """Recognises k3s's svclb. It declares its Service's ports as its own, and only forwards them."""
    return _SERVICE_LB_LABEL in pod.labels


def layer_of(pod: Pod, role: Role | None) -> Layer:
    """Returns the layer of a pod that is infrastructure."""
    if role is Role.FILE_SERVER or pod.has_external_volumes:
        return Layer.ON_OTHER_STORAGE
    if role is Role.DNS:
        return Layer.DNS
    if role is Role.NETWORK:
        return Layer.NETWORK_ON_THE_HOST if pod.host_network else Layer.NETWORK
    return Layer.STORAGE_ON_THE_HOST if pod.host_network else Layer.STORAGE


def _is_csi_controller(pod: Pod) -> bool:
    """A controller mounts a share only to make a directory in it. One on every node may be a node plugin as well."""
    if pod.controller == "DaemonSet":
        return False
    in_kubelets_directory = any(PurePosixPath(path).match("kubelet/pods") for path in pod.host_paths)
    has_a_sidecar = not _CSI_CONTROLLER_CONTAINERS.isdisjoint(pod.container_names)
    return has_a_sidecar or (in_kubelets_directory and pod.controller == "ReplicaSet")


def _mounts_for_neighbours(pod: Pod, neighbours: Sequence[Pod]) -> bool:
    """Its sidecar's mount serves more than the pod itself if another pod reaches into it."""
    return any(
        PurePosixPath(path).is_relative_to(own)
        for own in pod.sidecar_mounts
        for other in neighbours
        if other.workload != pod.workload
        for path in other.host_paths
    )
