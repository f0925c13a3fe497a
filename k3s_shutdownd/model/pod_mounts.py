"""Which mounts are the pods'."""

from collections.abc import Collection, Sequence
from pathlib import Path

from k3s_shutdownd.model.mountinfo import Mount, is_below

_NETWORK_NAMESPACES = ("/run/netns/cni-", "/var/run/netns/cni-")
_CONTAINERD_DIRECTORIES = (
    "io.containerd.runtime.v2.task/k8s.io",
    "io.containerd.grpc.v1.cri",
    "io.containerd.sandbox.controller.v1.shim",
)


def owner_of(mount: Mount, kubelet_root: Path) -> str | None:
    """The uid of the pod in whose directory the mount lies."""
    pods = f"{kubelet_root}/pods"
    return mount.path[len(pods) + 1 :].partition("/")[0] if is_below(mount.path, pods) else None


def is_empty_dir(path: str) -> bool:
    return "/volumes/kubernetes.io~empty-dir/" in path


def is_csi_mount(mount: Mount) -> bool:
    return "/volumes/kubernetes.io~csi/" in mount.path or mount.path.endswith("/globalmount")


def volume_mounts(table: Sequence[Mount], kubelet_root: Path, running: Collection[str] = ()) -> list[Mount]:
    """Volumes, subpaths, staging mounts and raw block binds, except those that the `running` pods need."""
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
    """Root file systems and network namespaces. Every runtime names the latter alike, so we go by who is in them."""
    directories = [f"{state_directory}/{name}" for name in _CONTAINERD_DIRECTORIES]
    return [
        mount
        for mount in table
        if any(is_below(mount.path, directory) for directory in directories)
        or (
            mount.fstype == "nsfs" and mount.path.startswith(_NETWORK_NAMESPACES) and mount.root not in foreign_networks
        )
    ]
