"""The volumes in a pod's spec that can hold data."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import PurePosixPath
from typing import Any

_FILLED_BY_KUBELET = {"configMap", "downwardAPI", "gitRepo", "image", "projected", "secret"}
_NETWORK_FILE_SYSTEMS = {"azureFile", "cephfs", "glusterfs", "nfs"}


class VolumeKind(Enum):
    HOST_PATH = auto()
    EMPTY_DIR = auto()
    """On disk. One in memory is lost in any reboot."""
    EPHEMERAL = auto()
    """A claim that is deleted with the pod."""
    INLINE_CSI = auto()
    """Its driver may delete it with the pod, or give the same files to every pod."""
    CLAIM = auto()
    NETWORK = auto()
    """A file system that the spec names without a claim, such as an NFS export."""
    DISK = auto()
    """A block device that the spec names without a claim, such as an iSCSI target."""


@dataclass(frozen=True)
class PodVolume:
    name: str
    kind: VolumeKind
    source: str = ""
    """The path of a hostPath, or the `namespace/name` of a claim."""
    mount_paths: Sequence[str] = ()
    is_writable: bool = True


def is_at_or_below(path: str, directories: Sequence[str]) -> bool:
    return any(_normalized(path).is_relative_to(_normalized(directory)) for directory in directories)


def _normalized(path: str) -> PurePosixPath:
    """The API takes paths as they were typed, such as `tmp/` or `/var//cache`."""
    return PurePosixPath(posixpath.normpath(f"/{path.lstrip('/')}"))


def volumes_from_api(spec: Mapping[str, Any], namespace: str) -> Iterator[PodVolume]:
    containers = [*spec.get("initContainers", ()), *spec["containers"]]
    mounts = [mount for container in containers for mount in container.get("volumeMounts", ())]
    devices = {device["name"] for container in containers for device in container.get("volumeDevices", ())}
    for volume in spec.get("volumes", ()):
        name = volume["name"]
        key = next((key for key in volume if key != "name"), "emptyDir")
        fields = volume.get(key, {})
        if key in _FILLED_BY_KUBELET or (key == "emptyDir" and fields.get("medium")):
            continue
        own = [mount for mount in mounts if mount["name"] == name]
        is_written = name in devices or any(not mount.get("readOnly") for mount in own)
        kind, source = _kind_and_source(key, fields, namespace)
        paths = [mount["mountPath"] for mount in own if "mountPath" in mount]
        yield PodVolume(name, kind, source, paths, is_writable=is_written and not fields.get("readOnly"))


def _kind_and_source(key: str, fields: Mapping[str, Any], namespace: str) -> tuple[VolumeKind, str]:
    match key:
        case "hostPath":
            return VolumeKind.HOST_PATH, fields["path"]
        case "persistentVolumeClaim":
            return VolumeKind.CLAIM, f"{namespace}/{fields['claimName']}"
        case "emptyDir":
            return VolumeKind.EMPTY_DIR, ""
        case "csi":
            return VolumeKind.INLINE_CSI, ""
        case "ephemeral":
            return VolumeKind.EPHEMERAL, ""
    return VolumeKind.NETWORK if key in _NETWORK_FILE_SYSTEMS else VolumeKind.DISK, ""
