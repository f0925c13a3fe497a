"""These values describe processes and their sockets, and what their cgroups say of them."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

K3S_NAMES = ("k3s-server", "k3s-agent")
_CONTAINER_ID = re.compile(r"[0-9a-f]{64}")
_POD_UID = re.compile(r"pod([0-9a-f][0-9a-f_-]{31,35})")

Address = tuple[str, int]

HOST = "host"
"""In place of a pod's uid, this stands for all the sockets on the host's network, the kernel's own among them."""


@dataclass(frozen=True)
class Process:
    pid: int
    started: int
    """It is counted in clock ticks since boot. With the pid it names one process, even after pids are reused."""
    name: str = ""
    parent: int = 0
    owners: frozenset[str] = frozenset()
    """These are the container ids and pod uids in its cgroup path."""

    def __str__(self) -> str:
        return f"{self.name}[{self.pid}]"


def pod_uid_in(cgroup: str) -> str | None:
    """systemd's cgroup driver spells a uid's dashes as underscores."""
    match = _POD_UID.search(cgroup)
    return match[1].replace("_", "-") if match else None


@functools.lru_cache(maxsize=1024)  # Every scan meets the same cgroups again.
def owners_in(cgroup: str) -> frozenset[str]:
    paths = "\n".join(dict.fromkeys(line.split(":", 2)[-1] for line in cgroup.splitlines()))  # v1 repeats them.
    uid = pod_uid_in(paths)
    return frozenset([*_CONTAINER_ID.findall(paths), *([uid] if uid else [])])


def leaders(processes: Iterable[Process]) -> tuple[Process, ...]:
    """Returns those of a container's processes that were started from outside it. The first is its main process."""
    by_pid = {process.pid: process for process in processes}
    return tuple(sorted((p for p in by_pid.values() if p.parent not in by_pid), key=lambda p: (p.started, p.pid)))


def k3s_and_runtimes(main: Process, processes: Sequence[Process]) -> tuple[list[Process], list[Process]]:
    """The unit's main process comes last. Before it are those that a wrapper, or `--log`, has forked to be k3s."""
    family, generation = [main], {main.pid}
    while children := [process for process in processes if process.parent in generation]:
        family += children
        generation = {child.pid for child in children if child.name != "containerd"}
    runtimes = [process for process in family if process.name == "containerd"]
    parents = {runtime.parent for runtime in runtimes}
    forks = [process for process in family[1:] if process.pid in parents or process.name in K3S_NAMES]
    return [*reversed(forks), main], runtimes


@dataclass(frozen=True)
class Socket:
    """This is one end of an established connection."""

    local: Address
    peer: Address
    was_accepted: bool
