"""Volumes that any number of nodes can write to at once, with kubelet's own NFS plugin."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..workloads import SAN, Object
from .csi import volume_and_claim

if TYPE_CHECKING:
    from ..cluster import Lab

# The nodes share the host's kernel, so an export is a directory that they all see.
MOUNT_HELPER = f'#!/bin/sh\nexec mount --bind "{SAN}${{1#*:}}" "$2"\n'


def nfs_export(lab: Lab, name: str) -> Object:
    """A volume's source. The data is in `lab.san / name`."""
    for node in lab.nodes.values():
        if not node.path("/sbin/mount.nfs").exists():
            node.put("/sbin/mount.nfs", MOUNT_HELPER, 0o755)
    (lab.san / name).mkdir()
    (lab.san / name).chmod(0o777)
    return {"nfs": {"server": "nas.lab.test", "path": f"/{name}"}}


def nfs_claim(lab: Lab, name: str) -> list[Object]:
    """A ReadWriteMany volume and its claim."""
    return volume_and_claim(name, nfs_export(lab, name), "ReadWriteMany")
