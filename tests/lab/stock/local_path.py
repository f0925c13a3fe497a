"""The default StorageClass, whose volumes are directories of one node. The provisioner runs outside the cluster."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..workloads import Object

if TYPE_CHECKING:
    from ..cluster import Lab
    from ..node import Node

NAME, PROVISIONER = "local-path", "rancher.io/local-path"


def install(lab: Lab) -> None:
    metadata = {"name": NAME, "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
    settings = {"provisioner": PROVISIONER, "volumeBindingMode": "WaitForFirstConsumer", "reclaimPolicy": "Delete"}
    lab.apply({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": metadata, **settings})
    lab.controllers.start(_provision)


def local_claim(name: str) -> Object:
    """It names no class, and so gets the default one. Its volume lasts until `Lab.clear`."""
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}


def _provision(lab: Lab) -> None:
    for claim in lab.get("persistentvolumeclaims")["items"]:
        chosen = claim["metadata"].get("annotations", {}).get("volume.kubernetes.io/selected-node")
        if chosen and claim["spec"].get("storageClassName") == NAME and not claim["spec"].get("volumeName"):
            lab.apply(_volume(lab.nodes[chosen], claim))


def _volume(node: Node, claim: Object) -> Object:
    owner = {key: claim["metadata"][key] for key in ("uid", "namespace", "name")}
    path = f"{node.data_dir}/storage/pvc-{'_'.join(owner.values())}"
    node.path(path).mkdir(parents=True, exist_ok=True)
    node.path(path).chmod(0o777)
    here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node.name]}
    spec = {
        "local": {"path": path},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
        "claimRef": owner,
        "storageClassName": NAME,
        "accessModes": claim["spec"]["accessModes"],
        "capacity": claim["spec"]["resources"]["requests"],
        "persistentVolumeReclaimPolicy": "Delete",
    }
    metadata = {"name": f"pvc-{owner['uid']}", "annotations": {"pv.kubernetes.io/provisioned-by": PROVISIONER}}
    return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}
