"""Empties a cluster, so that the next test can use it."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .api import ApiError, url
from .workloads import EVIDENCE, FUSE_ROOT, STORAGE_LABEL

if TYPE_CHECKING:
    from .cluster import Lab
    from .node import Node

CONTROLLERS = ("PodDisruptionBudget", "Deployment", "StatefulSet", "DaemonSet", "Job", "ReplicaSet")
OTHERS = ("Service", "Ingress", "PersistentVolumeClaim", "PersistentVolume", "StorageClass")
TASKS = "root/run/k3s/containerd/io.containerd.runtime.v2.task/k8s.io"


def clear(lab: Lab, timeout: float = 90) -> None:
    """Nodes that are on must have k3s running. Marks on the Node objects stay."""
    lab.controllers.stop()
    for node in lab.nodes.values():
        for manifest in node.path(f"{node.data_dir}/agent/pod-manifests").glob("[!.]*"):
            manifest.unlink()
    # kubelet can't release a volume once its driver has gone.
    lab.wait(lambda: _remove_pods(lab, keep_storage=True), timeout, "end of the workloads")
    lab.wait(lambda: _remove_pods(lab, keep_storage=False), timeout, "end of the storage pods")
    for kind in OTHERS:
        lab.wait(lambda kind=kind: not _delete(lab, kind, keep_storage=False), timeout, f"end of each {kind}")
    lab.api("DELETE", url("leases", namespace="default"))
    lab.api("DELETE", f"{url('events', namespace='default')}?fieldSelector=involvedObject.kind=Node")
    for node in lab.nodes.values():
        if node.is_on and f" {FUSE_ROOT}/" in (node.proc / "mountinfo").read_text():
            node.sh(f"umount --lazy --no-canonicalize {FUSE_ROOT}/*/fs", check=False)
        for log in (*node.path(EVIDENCE).glob("*.log"), *node.path(EVIDENCE).glob("*.rows")):
            log.unlink()
        for volume in node.path(f"{node.data_dir}/storage").glob("pvc-*"):
            shutil.rmtree(volume)
        if not node.is_on:
            _forget_csi_volumes(node)
    for entry in lab.san.glob("[!.]*"):
        shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()


def drop_workloads(lab: Lab) -> None:
    """From the API alone, with no wait for the nodes."""
    lab.wait(lambda: not sum(_delete(lab, kind, False) for kind in (*CONTROLLERS, "Pod")), 90, "end of the objects")


def wipe_runtime(node: Node) -> None:
    """Cuts the power, and spares the next kubelet the dead containers that it would collect a minute after boot."""
    node.cut_power()
    shutil.rmtree(node.path(f"{node.data_dir}/agent/containerd"))
    node.path(f"{node.data_dir}/agent/images/imported").unlink(missing_ok=True)


def _forget_csi_volumes(node: Node) -> None:
    """Otherwise the next kubelet would have the next test's driver take them down, at any time in that test."""
    root = node.path(node.kubelet_root)
    for directory in (*root.glob("pods/*/volumes/kubernetes.io~csi"), *root.glob("plugins/kubernetes.io/csi")):
        shutil.rmtree(directory)


def _remove_pods(lab: Lab, keep_storage: bool) -> bool:
    """Returns whether nothing was left to remove."""
    left = sum(_delete(lab, kind, keep_storage) for kind in (*CONTROLLERS, "Pod"))
    kept = {pod["metadata"]["uid"] for pod in lab.pods() if keep_storage and _serves_storage(pod)}
    busy = [_kill_containers(node, kept) or _has_volumes(node, kept) for node in lab.nodes.values() if node.is_on]
    return not left and not any(busy)


def _serves_storage(thing: dict[str, Any]) -> bool:
    return STORAGE_LABEL in thing["metadata"].get("labels", {})


def _delete(lab: Lab, kind: str, keep_storage: bool) -> int:
    things = [thing for thing in lab.get(kind)["items"] if not (keep_storage and _serves_storage(thing))]
    doomed = [thing["metadata"] for thing in things if thing["metadata"]["name"] != "kubernetes"]
    for metadata in doomed:
        path = url(kind, metadata["name"], metadata.get("namespace"))
        with contextlib.suppress(ApiError):  # a controller may be quicker; what remains is seen in the next round
            lab.api("DELETE", path, {"gracePeriodSeconds": 0, "propagationPolicy": "Background"})
            if metadata.get("finalizers"):
                lab.api("PATCH", path, {"metadata": {"finalizers": None}})
    return len(doomed)


def _kill_containers(node: Node, kept: set[str]) -> bool:
    """Spares the wait for grace periods and hooks. Returns whether any container or sandbox is left."""
    left, pids = False, []
    for task in (node.proc / TASKS).glob("*"):
        with contextlib.suppress(OSError, ValueError):
            notes = json.loads((task / "config.json").read_text()).get("annotations", {})
            # Each version of containerd has the pod's uid somewhere in the sandbox's spec.
            sandbox = task.with_name(notes.get("io.kubernetes.cri.sandbox-id", task.name))
            if any(uid in (sandbox / "config.json").read_text() for uid in kept):
                continue
            left = left or not _is_lost_sandbox(node, task, notes)
            if notes.get("io.kubernetes.cri.container-type") == "container":
                pids.append(int((task / "init.pid").read_text()))
    if pids:
        node.sh(f"kill -KILL {' '.join(map(str, pids))}", check=False)
    return left


def _is_lost_sandbox(node: Node, task: Path, notes: dict[str, str]) -> bool:
    """Under cgroup v1, systemd 257 moves some out of their devices group, and a restarted containerd loses those."""
    pid = task / "init.pid"
    is_sandbox = notes.get("io.kubernetes.cri.container-type") == "sandbox"
    return is_sandbox and pid.exists() and not (node.proc / "root/proc" / pid.read_text()).exists()


def _has_volumes(node: Node, kept: set[str]) -> bool:
    mounts = (node.proc / "mountinfo").read_text()
    return "/globalmount " in mounts or bool(set(re.findall(r"/pods/([0-9a-f-]+)/volumes/", mounts)) - kept)
