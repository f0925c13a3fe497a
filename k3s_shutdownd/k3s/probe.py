"""What the running k3s shows of itself. It wipes its command line, so this goes by other traces."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from k3s_shutdownd.core.installation import Location
from k3s_shutdownd.core.processes import K3S_NAMES

_SYSTEM_SERVICE = re.compile(r"^\d+:(?:name=systemd)?:(?:/(?!user)[^/]+\.slice)+/([^/]+\.service)$", re.MULTILINE)
_DATABASE = "/agent/containerd/io.containerd.metadata.v1.bolt/meta.db"
_RELEASE = re.compile(r"(/.*/data/[0-9a-f]+/bin)/[^/]+")
_KUBELET_SOCKET = re.compile(r" (/.*)/pod-resources/[^/\n]+$", re.MULTILINE)


def probe_k3s(unit: str | None = None) -> Location:
    """Empty unless it runs as a system service. Of several, the one that has come as far as starting containerd."""
    members: dict[str, dict[str, Path]] = defaultdict(dict)
    for own_unit, name, process in _processes():
        members[own_unit][name] = process
    running = [name for name, own in sorted(members.items()) if own.keys() & K3S_NAMES and unit in (None, name)]
    if not running:
        return Location()
    unit = max(running, key=lambda name: "containerd" in members[name])
    is_server = "k3s-server" in members[unit]
    data_dir = binaries = None
    if containerd := members[unit].get("containerd"):
        with contextlib.suppress(OSError):
            release = _RELEASE.fullmatch(str((containerd / "exe").readlink()))
            binaries = release[1] if release else None
            data_dir = next((f.removesuffix(_DATABASE) for f in _open_files(containerd) if f.endswith(_DATABASE)), None)
    return Location(unit, is_server, data_dir, _kubelet_root(), binaries)


def _processes() -> Iterator[tuple[str, str, Path]]:
    """The unit, name and directory of each that matters. A k3s inside a container is in no service."""
    with contextlib.suppress(FileNotFoundError):
        for entry in (entry for entry in os.scandir("/proc") if entry.name.isdigit()):
            with contextlib.suppress(OSError), open(f"{entry.path}/comm", "rb", buffering=0) as file:  # noqa: PTH123
                name, process = os.fsdecode(file.read()).strip(), Path(entry.path)
                if name in (*K3S_NAMES, "containerd") and (unit := _SYSTEM_SERVICE.search(_read(process / "cgroup"))):
                    yield unit[1], name, process


def _open_files(process: Path) -> Iterator[str]:
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(OSError):
            yield str(descriptor.readlink())


def _kubelet_root() -> str | None:
    with contextlib.suppress(OSError):
        found = set(_KUBELET_SOCKET.findall(_read(Path("/proc/net/unix"))))
        return str(found.pop()) if len(found) == 1 else None
    return None


def _read(path: Path) -> str:
    return os.fsdecode(path.read_bytes())
