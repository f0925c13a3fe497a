"""This module reads kubelet's notes on the volumes that it has set up. They lie beside the mounts, not in them."""

import contextlib
import hashlib
import json
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from k3s_shutdownd.core.pods import Pod, VolumeKind, is_at_or_below
from k3s_shutdownd.core.schema import Schema
from k3s_shutdownd.host.procfs import all_processes, working_directories
from k3s_shutdownd.host.waiting import in_thread

_NOTES = "vol_data.json"
_CSI_PLUGIN = "plugins/kubernetes.io/csi"
_CSI_VOLUMES = "volumes/kubernetes.io~csi"
_EMPTY_DIRS = "volumes/kubernetes.io~empty-dir"
_IN_TREE_ATTACHABLE = ("iscsi", "fc")


@dataclass(frozen=True)
class Volume:
    name: str
    """It is spelled as in the Node's `volumesInUse`.

    For an in-tree plugin, it is the prefix that all its volumes have there.
    """
    traces: tuple[str, ...]
    """kubelet removes these files once the driver has unpublished and unstaged the volume."""

    def is_among(self, in_use: Collection[str]) -> bool:
        return any(name.startswith(self.name) for name in in_use) if self.name.endswith("/") else self.name in in_use


VOLUME = Schema[Volume](Volume)


@dataclass(frozen=True)
class CsiMount:
    """kubelet has had a driver publish or stage a volume here."""

    driver: str
    handle: str
    path: str
    pod: str | None
    """The volume is published to the pod with this uid. It is None for the staging path."""

    @property
    def volume(self) -> str:
        return _csi_name(self.driver, self.handle)


class Volumes:
    def __init__(self, kubelet_root: Path) -> None:
        self._root = kubelet_root

    async def of_pods(self, uids: Collection[str]) -> list[Volume]:
        """Returns their CSI and attachable volumes."""
        return await in_thread(lambda: [volume for uid in uids for volume in self._of_pod(self._root / "pods" / uid)])

    async def empty_dirs_without_files(self, pods: Sequence[Pod]) -> frozenset[tuple[str, str]]:
        """Returns each as a pod's uid and a volume's name.

        One that can't be read, or that a process works in, is left out.
        """
        return await in_thread(lambda: frozenset(self._empty_dirs_without_files(pods)))

    async def is_set_up(self, volume: Volume) -> bool:
        return await in_thread(lambda: any(Path(trace).exists() for trace in volume.traces))

    async def csi_mounts(self) -> list[CsiMount]:
        """Raw block volumes aren't among them: kubelet holds those open with a loop device."""
        return await in_thread(lambda: list(self._csi_mounts()))

    def _empty_dirs_without_files(self, pods: Sequence[Pod]) -> Iterator[tuple[str, str]]:
        empty_dirs = [(pod.uid, each) for pod in pods for each in pod.volumes if each.kind is VolumeKind.EMPTY_DIR]
        processes = list(all_processes()) if empty_dirs else []
        for uid, volume in empty_dirs:
            # Redis, for one, works in its data directory, and may write its first file there only as it stops.
            if any(is_at_or_below(each, volume.mount_paths) for each in working_directories(uid, processes)):
                continue
            with contextlib.suppress(OSError):
                if not _holds_a_regular_file(self._root / "pods" / uid / _EMPTY_DIRS / volume.name):
                    yield uid, volume.name

    def _csi_mounts(self) -> Iterator[CsiMount]:
        pods, plugin = self._root / "pods", self._root / _CSI_PLUGIN
        places: list[tuple[Path, str, str | None]] = [
            *((each, "mount", uid) for uid in _names(pods) for each in _entries(pods / uid / _CSI_VOLUMES)),
            *((each, "globalmount", None) for driver in _entries(plugin) for each in _entries(driver)),
        ]
        for directory, mount_point, pod in places:
            with contextlib.suppress(OSError, ValueError, KeyError):
                notes = json.loads((directory / _NOTES).read_bytes())
                if notes.get("volumeLifecycleMode") != "Ephemeral":  # To unpublish such a one is to delete it.
                    yield CsiMount(notes["driverName"], notes["volumeHandle"], str(directory / mount_point), pod)

    def _of_pod(self, pod: Path) -> list[Volume]:
        plugin = self._root / _CSI_PLUGIN
        files = [directory / _NOTES for directory in _entries(pod / _CSI_VOLUMES)]
        blocks = _names(pod / "volumeDevices/kubernetes.io~csi")
        files += [plugin / "volumeDevices" / name / "data" / _NOTES for name in blocks]
        volumes = [
            Volume(f"kubernetes.io/{kind}/", ())
            for kind in _IN_TREE_ATTACHABLE
            if _names(pod / f"volumes/kubernetes.io~{kind}") or _names(pod / f"volumeDevices/kubernetes.io~{kind}")
        ]
        for file in files:
            with contextlib.suppress(OSError, ValueError, KeyError):
                notes = json.loads(file.read_bytes())
                driver, handle = notes["driverName"], notes["volumeHandle"]
                staged = plugin / driver / hashlib.sha256(handle.encode()).hexdigest() / _NOTES
                staged_by_old_kubelet = plugin / "pv" / notes["specVolID"] / _NOTES
                traces = (str(file), str(staged), str(staged_by_old_kubelet))
                volumes.append(Volume(_csi_name(driver, handle), traces))
        return volumes


def _holds_a_regular_file(top: Path) -> bool:
    """Sockets, pipes, links and empty directories hold no data."""
    directories = [top]
    while directories:
        with os.scandir(directories.pop()) as entries:
            for entry in entries:
                if entry.is_file(follow_symlinks=False):
                    return True
                if entry.is_dir(follow_symlinks=False):
                    directories.append(Path(entry.path))
    return False


def _csi_name(driver: str, handle: str) -> str:
    return f"kubernetes.io/csi/{driver}^{handle}"


def _names(directory: Path) -> list[str]:
    return [entry.name for entry in _entries(directory)]


def _entries(directory: Path) -> list[Path]:
    try:
        return list(directory.iterdir())
    except OSError:
        return []
