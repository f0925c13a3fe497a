"""This module parses the kernel's mount table (see proc_pid_mountinfo(5)), and picks out the pods' mounts."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

_ESCAPE = re.compile(r"\\([0-3][0-7]{2})")
_NOTHING_TO_FLUSH = {"devtmpfs", "hugetlbfs", "mqueue", "nsfs", "overlay", "proc", "ramfs", "sysfs", "tmpfs"}
_SHARED_FILE_SYSTEMS = {"9p", "ceph", "cifs", "fuse", "gfs2", "lustre", "nfs", "nfs4", "ocfs2", "smb3", "virtiofs"}

_NETWORK_NAMESPACES = ("/run/netns/cni-", "/var/run/netns/cni-")
_CONTAINERD_DIRECTORIES = (
    "io.containerd.runtime.v2.task/k8s.io",
    "io.containerd.grpc.v1.cri",
    "io.containerd.sandbox.controller.v1.shim",
)


@dataclass(frozen=True)
class Mount:
    id: int
    parent: int
    device: str
    root: str
    """This directory of the file system is what is mounted here."""
    path: str
    fstype: str
    peer_group: int | None = None
    master_group: int | None = None

    @property
    def needs_flushing(self) -> bool:
        return self.fstype not in _NOTHING_TO_FLUSH

    @property
    def may_be_shared(self) -> bool:
        """Other machines may have the same files mounted. FUSE stands for GlusterFS, JuiceFS and their like."""
        return self.fstype.partition(".")[0] in _SHARED_FILE_SYSTEMS


def parse_mountinfo(text: str) -> list[Mount]:
    # The kernel escapes only its own separators, so names may hold what splitlines() and split() would break at.
    return [_parse_line(line.split(" ")) for line in text.split("\n") if line]


def _parse_line(fields: list[str]) -> Mount:
    separator = fields.index("-", 6)
    tags = dict(tag.split(":") for tag in fields[6:separator] if ":" in tag)
    return Mount(
        id=int(fields[0]),
        parent=int(fields[1]),
        device=fields[2],
        root=_unescape(fields[3].removesuffix("//deleted")),
        path=_unescape(fields[4].removesuffix("//deleted")),
        fstype=_unescape(fields[separator + 1]),
        peer_group=int(tags["shared"]) if "shared" in tags else None,
        master_group=int(tags["master"]) if "master" in tags else None,
    )


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 8)), text) if "\\" in text else text


def is_below(path: str, directory: str) -> bool:
    """Compares whole components, and strictly: a directory isn't below itself."""
    return path != directory and path.startswith(directory.rstrip("/") + "/")


def owner_of(mount: Mount, kubelet_root: Path) -> str | None:
    """Returns the uid of the pod in whose directory the mount lies."""
    pods = f"{kubelet_root}/pods"
    return mount.path[len(pods) + 1 :].partition("/")[0] if is_below(mount.path, pods) else None


def is_empty_dir(path: str) -> bool:
    return "/volumes/kubernetes.io~empty-dir/" in path


def is_csi_mount(mount: Mount) -> bool:
    return "/volumes/kubernetes.io~csi/" in mount.path or mount.path.endswith("/globalmount")


def volume_mounts(table: Sequence[Mount], kubelet_root: Path, running: Collection[str] = ()) -> list[Mount]:
    """Returns volumes, subpaths, staging mounts and raw block binds, except those that the `running` pods need."""
    owners = {mount: owner_of(mount, kubelet_root) for mount in table}
    needed = [mount for mount in table if owners[mount] in running]
    # A published volume is a bind of its staging mount, and a raw block bind is named after its pod.
    devices = {mount.device for mount in needed}
    plugins = [mount for mount in table if is_below(mount.path, f"{kubelet_root}/plugins")]
    return [
        *(mount for mount, owner in owners.items() if owner and owner not in running),
        *(mount for mount in plugins if mount.device not in devices and mount.path.rpartition("/")[2] not in running),
    ]


def subpath_mounts(table: Sequence[Mount], kubelet_root: Path, pods: Collection[str]) -> list[Mount]:
    directories = [f"{kubelet_root}/pods/{uid}/volume-subpaths" for uid in pods]
    return [mount for mount in table if any(is_below(mount.path, directory) for directory in directories)]


def runtime_mounts(table: Sequence[Mount], state_directory: Path, foreign_networks: Collection[str]) -> list[Mount]:
    """Returns root file systems and network namespaces.

    Every runtime names the latter alike, so we go by who is in them.
    """
    directories = [f"{state_directory}/{name}" for name in _CONTAINERD_DIRECTORIES]
    return [
        mount
        for mount in table
        if any(is_below(mount.path, directory) for directory in directories)
        or (
            mount.fstype == "nsfs" and mount.path.startswith(_NETWORK_NAMESPACES) and mount.root not in foreign_networks
        )
    ]
