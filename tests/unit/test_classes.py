from dataclasses import replace
from typing import Any

import pytest

from k3s_shutdownd.core.config import Config, InfrastructureRule, Role
from k3s_shutdownd.core.pods import CLASS_ANNOTATION, Pod
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.infrastructure import KNOWN
from k3s_shutdownd.plan.pod_plan import Classification, PodClass
from k3s_shutdownd.plan.rules import Case, decide
from tests.unit.objects import api_pod

MOVABLE, RESIDENT, INFRASTRUCTURE = PodClass
MIRROR = {"kubernetes.io/config.mirror": "hash"}
MEDIA = {"hostPath": {"path": "/mnt/media"}}
READER = {"name": "reader", "volumeMounts": [{"name": "shared"}]}


def classify(pod: Pod, rules: Any = (), neighbours: Any = ()) -> Classification:
    return decide(Case(pod, Facts(), Config(infrastructure=rules), neighbours))[1]


def tolerating(**toleration: str) -> Pod:
    return api_pod(spec={"tolerations": [toleration]})


def mounting(path: str, **spec: Any) -> Pod:
    return api_pod(spec={"volumes": [{"name": "host", "hostPath": {"path": path}}], **spec})


def sharing(source: Json, *others: Json, owner: str = "ReplicaSet") -> Pod:
    mounter = {"name": "mounter", "volumeMounts": [{"name": "shared", "mountPropagation": "Bidirectional"}]}
    return api_pod(owner, spec={"containers": [mounter, *others], "volumes": [{"name": "shared", **source}]})


def published(labels: str, container: str) -> Pod:
    return api_pod(container={"name": container}, labels=dict(pair.split("=") for pair in labels.split()))


PUBLISHED = [
    ("longhorn.io/component=instance-manager", "instance-manager", Role.STORAGE),
    ("longhorn.io/component=share-manager", "share-manager", Role.FILE_SERVER),
    ("longhorn.io/component=engine-image", "engine-image-ei-1", Role.DRIVER),
    ("app=longhorn-manager", "longhorn-manager", Role.STORAGE),
    ("app=longhorn-csi-plugin", "longhorn-csi-plugin", Role.DRIVER),
    ("app=rook-ceph-osd", "osd", Role.STORAGE),
    ("app=rook-ceph-mon", "mon", Role.STORAGE),
    ("app=rook-ceph-mgr", "mgr", Role.STORAGE),
    ("app=rook-ceph-mds", "mds", Role.FILE_SERVER),
    ("app=rook-ceph-nfs", "nfs-ganesha", Role.FILE_SERVER),
    ("app=csi-rbdplugin", "csi-rbdplugin", Role.DRIVER),
    ("app=csi-cephfsplugin", "csi-cephfsplugin", Role.DRIVER),
    ("app=csi-nfsplugin", "csi-nfsplugin", Role.DRIVER),
    ("app=csi-nfs-node", "nfs", Role.DRIVER),
    ("app=csi-smb-node", "smb", Role.DRIVER),
    ("app=io-engine", "io-engine", Role.STORAGE),
    ("app=csi-node", "csi-node", Role.DRIVER),
    ("openebs.io/component-name=openebs-lvm-node", "openebs-lvm-plugin", Role.DRIVER),
    ("openebs.io/component-name=openebs-zfs-node", "openebs-zfs-plugin", Role.DRIVER),
    ("k8s-app=cilium", "cilium-agent", Role.NETWORK),
    ("k8s-app=cilium-envoy", "cilium-envoy", Role.NETWORK),
    ("k8s-app=canal", "calico-node", Role.NETWORK),
    ("k8s-app=calico-typha", "calico-typha", Role.NETWORK),
    ("app=multus", "kube-multus", Role.NETWORK),
    ("app=metallb component=speaker", "speaker", Role.NETWORK),
    ("app.kubernetes.io/name=metallb app.kubernetes.io/component=speaker", "speaker", Role.NETWORK),
    ("app.kubernetes.io/component=frr-k8s", "frr", Role.NETWORK),
    ("", "kube-vip", Role.NETWORK),
    ("kubevirt.io=virt-handler", "virt-handler", Role.DRIVER),
]


@pytest.mark.parametrize(("labels", "container", "role"), PUBLISHED)
def test_known_projects(labels: str, container: str, role: Role) -> None:
    """A pod as its project publishes it is infrastructure, whatever its owner."""
    classification = classify(published(labels, container))
    assert (classification.pod_class, classification.role) == (INFRASTRUCTURE, role)


def test_every_rule_has_a_case() -> None:
    """No entry of the table goes untested."""
    pods = [published(labels, container) for labels, container, _ in PUBLISHED]
    assert [rule for rule in KNOWN if not any(map(rule.matches, pods))] == []


CASES = {
    "Deployment": (api_pod(), MOVABLE),
    "StatefulSet": (api_pod("StatefulSet"), MOVABLE),
    "DaemonSet": (api_pod("DaemonSet"), RESIDENT),
    "bare": (api_pod(None), RESIDENT),
    "owner that is no controller": (api_pod(ownerReferences=[{"kind": "ReplicaSet"}]), RESIDENT),
    "static": (api_pod("Node", annotations=MIRROR), RESIDENT),
    "deleted mirror": (api_pod("Node", annotations=MIRROR, deletionTimestamp="2025-01-31T12:00:00Z"), RESIDENT),
    "terminating": (api_pod("DaemonSet", deletionTimestamp="2025-01-31T12:00:00Z"), MOVABLE),
    "unknown to the API": (replace(api_pod(), object_uid=None), RESIDENT),
    "tolerates everything": (tolerating(operator="Exists"), RESIDENT),
    "tolerates the cordon": (
        tolerating(key="node.kubernetes.io/unschedulable", operator="Exists", effect="NoSchedule"),
        RESIDENT,
    ),
    "tolerates NoExecute": (tolerating(operator="Exists", effect="NoExecute"), MOVABLE),
    "tolerates another taint": (tolerating(key="CriticalAddonsOnly", operator="Exists"), MOVABLE),
    "names the node": (api_pod(managedFields=[{"fieldsV1": {"f:spec": {"f:nodeName": {}}}}]), RESIDENT),
    "was scheduled": (api_pod(spec={"nodeName": "edge"}, managedFields=[{"fieldsV1": {"f:spec": {}}}]), MOVABLE),
    **{
        f"port {port}": (api_pod(container={"ports": [{"containerPort": port}]}), INFRASTRUCTURE)
        for port in (2049, 445, 3260)
    },
    "port 443": (api_pod(container={"ports": [{"containerPort": 443}]}), MOVABLE),
    "kubelet plugin": (mounting("/data/kubelet/plugins_registry/"), INFRASTRUCTURE),
    "shares mounts": (
        api_pod(container={"volumeMounts": [{"name": "host", "mountPropagation": "Bidirectional"}]}),
        INFRASTRUCTURE,
    ),
    "receives mounts": (
        api_pod(container={"volumeMounts": [{"name": "host", "mountPropagation": "HostToContainer"}]}),
        MOVABLE,
    ),
    "mounts in its emptyDir": (sharing({"emptyDir": {}}), MOVABLE),
    "mounts for its own container": (sharing(MEDIA, READER), MOVABLE),
    "the same on every node": (sharing(MEDIA, READER, owner="DaemonSet"), INFRASTRUCTURE),
    "CSI controller": (sharing(MEDIA, {"name": "csi-provisioner"}, owner="StatefulSet"), MOVABLE),
    "CSI controller by its mount": (sharing({"hostPath": {"path": "/var/lib/kubelet/pods"}}), MOVABLE),
    "svclb": (
        api_pod(
            "DaemonSet", {"ports": [{"containerPort": 445}]}, labels={"svccontroller.k3s.cattle.io/svcname": "smb"}
        ),
        RESIDENT,
    ),
    "CNI agent": (mounting("/etc/cni/net.d", hostNetwork=True), INFRASTRUCTURE),
    "CNI files on the pod network": (mounting("/etc/cni/net.d"), MOVABLE),
    "control plane": (api_pod("Node", annotations=MIRROR, labels={"tier": "control-plane"}), INFRASTRUCTURE),
    "control-plane label alone": (api_pod(labels={"tier": "control-plane"}), MOVABLE),
    "MetalLB's controller": (published("app=metallb component=controller", "controller"), MOVABLE),
    "generic label": (published("app=csi-node", "web"), MOVABLE),
    "annotated movable": (api_pod("DaemonSet", annotations={CLASS_ANNOTATION: "movable"}), MOVABLE),
    "annotated resident": (api_pod(labels={"k8s-app": "cilium"}, annotations={CLASS_ANNOTATION: "resident"}), RESIDENT),
    "annotated infrastructure": (api_pod(annotations={CLASS_ANNOTATION: "infrastructure"}), INFRASTRUCTURE),
    "misspelt annotation": (api_pod("DaemonSet", annotations={CLASS_ANNOTATION: "moveable"}), RESIDENT),
    "static, annotated movable": (api_pod("Node", annotations={**MIRROR, CLASS_ANNOTATION: "movable"}), RESIDENT),
}


@pytest.mark.parametrize(("pod", "pod_class"), CASES.values(), ids=CASES)
def test_behaviour(pod: Pod, pod_class: PodClass) -> None:
    """A pod's class follows from what it does and who owns it, unless a workable annotation says otherwise."""
    assert classify(pod).pod_class is pod_class


@pytest.mark.parametrize(
    ("changes", "role"),
    [({}, Role.STORAGE), ({"namespace": "other"}, Role.NETWORK), ({"container": "other"}, Role.NETWORK)],
)
def test_configured_rule(changes: Json, role: Role) -> None:
    """A configured rule wins over the table, but only if all its parts match."""
    rule = InfrastructureRule("ours", Role.STORAGE, (("k8s-app", "cilium"),), "main", "default")
    assert classify(published("k8s-app=cilium", "main"), [replace(rule, **changes)]).role is role


@pytest.mark.parametrize(
    ("path", "pod_class"), [("/mnt/media/films", INFRASTRUCTURE), ("/mnt/media2", MOVABLE), ("/", MOVABLE)]
)
def test_sidecar_mount_that_a_neighbour_uses(path: str, pod_class: PodClass) -> None:
    assert classify(sharing(MEDIA, READER), neighbours=[replace(mounting(path), name="player")]).pod_class is pod_class


def test_mirror_pod() -> None:
    """A static pod goes by the runtime's uid, and by its class's priority when it has no number."""
    pod = api_pod("Node", spec={"priorityClassName": "system-node-critical"}, annotations=MIRROR)
    assert (pod.uid, pod.object_uid, pod.priority) == ("hash", "uid", 2_000_001_000)


def test_sidecars_and_volumes() -> None:
    """Only init containers that keep running are sidecars, and only volumes from outside the node are external."""
    pod = api_pod(
        spec={
            "initContainers": [{"name": "setup"}, {"name": "proxy", "restartPolicy": "Always"}],
            "volumes": [{"name": "a", "emptyDir": {}}],
        }
    )
    assert list(pod.sidecars) == ["proxy"] and not pod.has_external_volumes
    assert api_pod(spec={"volumes": [{"name": "a", "persistentVolumeClaim": {"claimName": "a"}}]}).has_external_volumes
