"""A pod that serves a FUSE file system to other pods of its node."""

from __future__ import annotations

from typing import Any

from ..workloads import (
    FUSE_ROOT,
    SAN,
    STORAGE_LABEL,
    Object,
    claim,
    host_path,
    mount,
    on_node,
    pod_spec,
    with_node_programs,
    workload,
)
from .csi import volume_and_claim


def fuse_path(name: str) -> str:
    """The mount point on the node."""
    return f"{FUSE_ROOT}/{name}/fs"


def fuse_server(name: str, node: str, kind: str = "Deployment", **options: Any) -> Object:
    """Serves `lab.san / name`. It records `start` once mounted, and unmounts between `signal` and `clean`."""
    point = fuse_path(name)
    setup = f"""
        mkdir -p {SAN}/{name}/data {point}
        ! grep -q ' {point} ' /proc/mounts || umount -l {point}
        /usr/bin/bindfs -f {SAN}/{name} {point} &
        until [ -d {point}/data ]; do sleep 0.05; done
    """
    spec = with_node_programs(pod_spec(setup=setup, teardown=f"umount {point}", nodeSelector=on_node(node), **options))
    spec["containers"][0]["securityContext"] = {"privileged": True}
    mount(spec, SAN, host_path(SAN))
    mount(spec, f"{FUSE_ROOT}/{name}", host_path(f"{FUSE_ROOT}/{name}"), mountPropagation="Bidirectional")
    return workload(kind, name, spec, labels={STORAGE_LABEL: "true"})


def fuse_claim(name: str, node: str) -> list[Object]:
    """A local volume on that server's file system, and its claim. The data is in `lab.san / name / "data"`."""
    here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
    affinity = {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}}
    # A subdirectory exists only while the file system is mounted, so no writer can start too early.
    return volume_and_claim(name, {"local": {"path": f"{fuse_path(name)}/data"}, "nodeAffinity": affinity})


def fuse_writer(name: str, flush: float = 1, **options: Any) -> Object:
    """A pod spec. It appends `begin` to "file" on the claim, and after its flush `end`; `clean` only if that worked."""
    spec = pod_spec(flush, setup="echo begin >>/data/file", teardown="echo end >>/data/file || exit 1", **options)
    return mount(spec, "/data", claim(name))
