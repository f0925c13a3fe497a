"""This module reads /proc. Nothing here touches a file system that a process uses, so no frozen mount can stall it."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from k3s_shutdownd.core.mounts import is_below
from k3s_shutdownd.core.processes import Process, owners_in

_KERNEL_THREAD = 0x00200000
_KTHREADD = 2


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def boot_time() -> int:
    """Returns the time of the boot, by the wall clock as it is set now."""
    return next(int(line.split()[1]) for line in _read("/proc/stat").splitlines() if line.startswith("btime "))


def identify(pid: int) -> Process | None:
    """Returns None if the process has exited, or is a kernel thread."""
    try:
        name, _, rest = _read_at_once(f"/proc/{pid}/stat").partition("(")[2].rpartition(") ")
        fields = rest.split()
        if not fields or int(fields[6]) & _KERNEL_THREAD or (fields[0] in "ZX" and int(fields[17]) <= 1):
            return None
        return Process(pid, int(fields[19]), name, int(fields[1]), owners_in(_read_at_once(f"/proc/{pid}/cgroup")))
    except OSError:
        return None


def is_alive(process: Process) -> bool:
    current = identify(process.pid)
    return current is not None and current.started == process.started


def shares_mounts_with_init(pid: int) -> bool:
    return Path(f"/proc/{pid}/ns/mnt").readlink() == Path("/proc/1/ns/mnt").readlink()


def all_processes() -> Iterator[Process]:
    kernel_threads = _kernel_threads()
    pids = (int(entry.name) for entry in os.scandir("/proc") if entry.name.isdigit())
    return filter(None, (identify(pid) for pid in pids if pid not in kernel_threads))


def _kernel_threads() -> set[int]:
    """They are most of what /proc lists, so a scan saves most of its time if it needn't look at each."""
    with contextlib.suppress(OSError):
        if identify(_KTHREADD) is None:  # In a pid namespace, an ordinary process has that pid.
            return set(map(int, _read(f"/proc/{_KTHREADD}/task/{_KTHREADD}/children").split()))
    return set()


def is_shim_of(shim: Process, address: Path) -> bool:
    """Says whether it serves a Kubernetes container of that containerd.

    Its path says nothing: that changes with k3s.
    """
    if shim.name != "containerd-shim":
        return False
    with contextlib.suppress(OSError):
        argv = _read(f"/proc/{shim.pid}/cmdline").split("\0")
        flags = dict(itertools.pairwise(argv))
        return flags.get("-namespace") == "k8s.io" and Path(flags.get("-address", "/")).resolve() == address.resolve()
    return False


def is_runc_shim(shim: Process) -> bool:
    """Under it, a container's main process is a process of the host. gVisor and Kata have shims of their own."""
    with contextlib.suppress(OSError):
        return shim.name == "containerd-shim" and _read(f"/proc/{shim.pid}/cmdline").split("\0")[0].endswith("-runc-v2")
    return False


def holds(process: Process, path: str) -> bool:
    base = f"/proc/{process.pid}"
    used = [_link(f"{base}/{name}") for name in ("cwd", "root", "exe")]
    with contextlib.suppress(OSError):
        used += [_link(entry.path) for entry in os.scandir(f"{base}/fd")]
        # Reading the maps of a process that is stuck in a page fault would block too.
        if _read(f"{base}/stat").rpartition(") ")[2][:1] != "D":
            used += [line[line.index("/") :] for line in _read(f"{base}/maps").split("\n") if "/" in line]
    return any(name == path or is_below(name, path) for name in used)


def working_directories(pod_uid: str, processes: Iterable[Process]) -> set[str]:
    """Returns those of the pod's processes, each as its own container sees it."""
    return {_link(f"/proc/{process.pid}/cwd") for process in processes if pod_uid in process.owners}


def network_of(process: Process) -> str:
    """Returns its network namespace, spelled as in mountinfo."""
    return _link(f"/proc/{process.pid}/ns/net")


def tcp_connection_count(pid: int) -> int:
    """Counts them in its network namespace, over IPv4 and IPv6."""
    names, values = (line.split() for line in _read(f"/proc/{pid}/net/snmp").splitlines() if line.startswith("Tcp:"))
    return int(values[names.index("CurrEstab")])


def socket_inodes(process: Process) -> set[int]:
    with contextlib.suppress(OSError):
        links = [_link(entry.path) for entry in os.scandir(f"/proc/{process.pid}/fd")]
        return {int(link[len("socket:[") : -1]) for link in links if link.startswith("socket:[")}
    return set()


def _link(path: str) -> str:
    try:
        return os.readlink(path)  # noqa: PTH115 - these targets aren't all paths
    except OSError:
        return ""


def _read_at_once(path: str) -> str:
    """Use it for a short file that the kernel makes in one piece. It takes three system calls in place of seven."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.fsdecode(os.read(descriptor, 1 << 16))
    finally:
        os.close(descriptor)


def _read(path: str) -> str:
    return os.fsdecode(Path(path).read_bytes())
