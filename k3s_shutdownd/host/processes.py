"""Finding processes, waiting for them and signalling them, always by identity and never by pid alone."""

import asyncio
import contextlib
import fcntl
import os
import signal
import struct
import time
from collections.abc import Collection, Iterable, Iterator
from ipaddress import ip_address
from pathlib import Path
from signal import Signals

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.processes import Process, Socket
from k3s_shutdownd.host.procfs import all_processes, holds, identify, is_alive, is_runc_shim, is_shim_of, network_of
from k3s_shutdownd.host.sockets import sockets_here, sockets_of_pods
from k3s_shutdownd.host.waiting import in_thread

# From linux/pidfd.h: the request, and the first and last fields of `struct pidfd_info`.
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_INFO = struct.Struct("Q52xi")


class Processes:
    def find(self, pid: int) -> Process | None:
        return identify(pid)

    def is_alive(self, process: Process) -> bool:
        return is_alive(process)

    def age(self, process: Process) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - process.started / os.sysconf("SC_CLK_TCK")

    def is_connected(self, address: str, port: int) -> bool:
        """Whether a process on the host's network has a TCP connection open to there."""
        return any(each.peer == (str(ip_address(address)), port) for each in sockets_here().values())

    async def accepts(self, address: str, port: int) -> bool:
        """Whether a process listens there, on this machine or another."""
        try:
            _, writer = await asyncio.wait_for(asyncio.open_connection(address, port), timeouts.MOMENT)
        except (OSError, asyncio.TimeoutError):
            return False
        writer.close()
        return True

    async def sockets(self, pods: Collection[str]) -> dict[str, list[Socket]]:
        """The TCP connections of the pods with these uids."""
        return await in_thread(lambda: sockets_of_pods(pods))

    def runs_runc(self, shim: Process) -> bool:
        return is_runc_shim(shim)

    async def scan(self) -> list[Process]:
        return await in_thread(lambda: list(all_processes()))

    async def shims(self, address: Path) -> list[Process]:
        return await in_thread(lambda: [p for p in all_processes() if is_shim_of(p, address)])

    async def holders(self, path: str) -> list[Process]:
        return await in_thread(lambda: [process for process in all_processes() if holds(process, path)])

    async def networks_of(self, processes: Iterable[Process]) -> set[str]:
        return await in_thread(lambda: set(map(network_of, processes)))

    def signal(self, process: Process, number: Signals) -> None:
        """Does nothing if the pid now belongs to another process."""
        with contextlib.suppress(ProcessLookupError), open_pidfd(process) as pidfd:
            if pidfd is None:
                os.kill(process.pid, number)
            else:
                signal.pidfd_send_signal(pidfd, number)

    def set_niceness(self, leader: Process, niceness: int) -> int | None:
        """For every thread of the process group that it leads. Returns what it was, or None if nothing changed."""
        with contextlib.suppress(OSError):
            if is_alive(leader) and os.getpgid(leader.pid) == leader.pid:
                before = os.getpriority(os.PRIO_PROCESS, leader.pid)
                os.setpriority(os.PRIO_PGRP, leader.pid, niceness)
                return before
        return None

    async def exited(self, processes: Iterable[Process]) -> None:
        for process in processes:
            with contextlib.suppress(ProcessLookupError), open_pidfd(process) as pidfd:
                if pidfd is not None:
                    await await_exit(pidfd)
                    continue
                while is_alive(process):  # noqa: ASYNC110 - there is nothing to wait on
                    await asyncio.sleep(timeouts.TICK)

    async def exit_code(self, process: Process) -> int | None:
        """Spelled as a shell would. The kernel tells only those who began to wait while it ran, or else None."""
        with contextlib.suppress(OSError), open_pidfd(process) as pidfd:
            if pidfd is not None:
                wait_status(pidfd)  # An old kernel refuses at once.
                await await_exit(pidfd)
                pause = timeouts.TICK / 10
                while (status := wait_status(pidfd)) is None:
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, 2 * timeouts.TICK)
                return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        return None


@contextlib.contextmanager
def open_pidfd(process: Process) -> Iterator[int | None]:
    """Identity is checked after opening, so the descriptor can't be a successor's.

    None where we can't have one: on a kernel before 5.3, under a seccomp filter, or in a Python built for old systems.
    """
    try:
        pidfd = os.pidfd_open(process.pid) if hasattr(signal, "pidfd_send_signal") else None
    except (OSError, AttributeError):
        pidfd = None
    try:
        if not is_alive(process):
            raise ProcessLookupError
        yield pidfd
    finally:
        if pidfd is not None:
            os.close(pidfd)


async def await_exit(pidfd: int) -> None:
    loop, gone = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(pidfd, gone.set)
    try:
        await gone.wait()
    finally:
        loop.remove_reader(pidfd)


def wait_status(pidfd: int) -> int | None:
    """None until its parent has reaped it. Raises OSError instead on a kernel before 6.15."""
    known, status = _INFO.unpack(fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _INFO.pack(_PIDFD_INFO_EXIT, 0)))
    return int(status) if known & _PIDFD_INFO_EXIT else None
