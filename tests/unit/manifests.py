"""Pieces of manifests as people write them, and the pod that the API makes of them."""

from dataclasses import replace

from k3s_shutdownd.core.pods import Container
from k3s_shutdownd.kube.objects import volume_from_api
from tests.unit.objects import api_pod

HERE = "edge"
RWO, RWX = "ReadWriteOnce", "ReadWriteMany"


def volume(source, *paths, name="data", **mount):
    mounts = [{"name": name, "mountPath": path, **mount} for path in paths or [f"/{name}"]]
    return {"spec": {"volumes": [{"name": name, **source}]}, "container": {"volumeMounts": mounts}}


def host_path(path, **options):
    return volume({"hostPath": {"path": path}}, **options)


def empty_dir(*paths, **options):
    return volume({"emptyDir": {}}, *paths, **options)


def claim(name, **mount):
    """Its name is a key of `CLAIMS`."""
    return volume({"persistentVolumeClaim": {"claimName": name}}, name=name, **mount)


def nfs(**mount):
    return volume({"nfs": {"server": "nas.example", "path": "/export"}}, name="export", **mount)


def annotated(key, value):
    return {"metadata": {"annotations": {key: value}}}


def safe_to_evict(value):
    return annotated("cluster-autoscaler.kubernetes.io/safe-to-evict", value)


def expendable(names):
    return annotated("cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes", names)


def hand_over(value):
    return annotated("k3s-shutdownd/hand-over", value)


MOVABLE = annotated("k3s-shutdownd/class", "movable")
RESIDENT = annotated("k3s-shutdownd/class", "resident")
EPHEMERAL = volume({"ephemeral": {"volumeClaimTemplate": {}}}, name="work")
ISCSI = volume({"iscsi": {"targetPortal": "nas.example", "iqn": "iqn.2001-04.example:disk", "lun": 0}}, name="lun")
HOST_NETWORK = {"spec": {"hostNetwork": True}}
HOST_PORT = {"container": {"ports": [{"containerPort": 1883, "hostPort": 1883}]}}
TOLERATES_THE_CORDON = {"spec": {"tolerations": [{"operator": "Exists", "effect": "NoSchedule"}]}}
NEEDS_THE_API = {
    "spec": {
        "serviceAccountName": "own",
        "volumes": [{"name": "token", "projected": {"sources": [{"serviceAccountToken": {}}]}}],
    }
}
NOT_READY_FOR_300_S = {
    "spec": {
        "tolerations": [
            {"key": f"node.kubernetes.io/{key}", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}
            for key in ("not-ready", "unreachable")
        ]
    }
}
"""Admission adds these to every pod that has none of its own."""


def _bound(source, mode, *, attaches=False, only_here=False):
    here = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [HERE]}]}
    affinity = {"nodeAffinity": {"required": {"nodeSelectorTerms": [here]}}} if only_here else {}
    return volume_from_api(
        {"spec": {"volumeName": "pv", "accessModes": [mode]}},
        {"spec": {**source, **affinity, "accessModes": [mode]}},
        driver_attaches=attaches,
    )


_CSI = {"csi": {"driver": "storage.example", "volumeHandle": "handle"}}
CLAIMS = {
    "default/local-path": _bound({"hostPath": {"path": "/var/lib/rancher/k3s/storage/pv"}}, RWO, only_here=True),
    "default/lvm": _bound(_CSI, RWO, only_here=True),
    "default/host-pv": _bound({"hostPath": {"path": "/srv/pv"}}, RWO),
    "default/zoneinfo": _bound({"hostPath": {"path": "/usr/share/zoneinfo"}}, "ReadOnlyMany"),
    "default/block": _bound(_CSI, RWO, attaches=True),
    "default/one-pod": _bound(_CSI, "ReadWriteOncePod"),
    "default/shared": _bound(_CSI, RWX, attaches=True),
    "default/nfs-rwo": _bound({"nfs": {"server": "nas.example", "path": "/pv"}}, RWO),
}


def _merged(first, second):
    if isinstance(first, dict):
        return {**first, **{key: _merged(first[key], each) if key in first else each for key, each in second.items()}}
    return [*first, *second] if isinstance(first, list) else second


def pod_of(*pieces, kind="Deployment", name="app"):
    """It runs, and is ready. `kind` is that of its workload, or None for a bare pod."""
    is_deployment = kind == "Deployment"
    owner = {"kind": "ReplicaSet", "name": f"{name}-5d8f"} if is_deployment else {"kind": kind, "name": name}
    whole = {
        "metadata": {
            "uid": name,
            "name": name,
            "labels": {"app": name, **({"pod-template-hash": "5d8f"} if is_deployment else {})},
            "ownerReferences": [{**owner, "apiVersion": "apps/v1", "uid": "owner", "controller": True}] if kind else [],
            "generateName": f"{owner['name']}-",
        },
        "container": {"image": "app:1", "readinessProbe": {"tcpSocket": {"port": 80}}},
        "spec": {"nodeName": HERE},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]},
    }
    for piece in pieces:
        whole = _merged(whole, piece)
    pod = api_pod(container=whole["container"], spec=whole["spec"], status=whole["status"], **whole["metadata"])
    return replace(pod, containers=[Container(f"{name}/main", "main")])


def deploy(node, name, *pieces, kind="Deployment", **options):
    """On a simulated node, with all that the pieces change. `options` are those of `ControlPlane.add_app`."""
    pod, plain = pod_of(*pieces, kind=kind, name=name), pod_of(kind=kind, name=name)
    fields = {field: value for field, value in vars(pod).items() if value != getattr(plain, field)}
    node.claims = CLAIMS
    node.control_plane.add_app(name, controller=pod.controller, **fields | options)
