"""This module finds processes, waits for them and signals them, always by identity and never by pid alone."""

import asyncio
import contextlib
import ctypes
import fcntl
import os
import signal
import socket
import struct
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from signal import Signals

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import Error
from k3s_shutdownd.core.processes import HOST, Process, Socket
from k3s_shutdownd.host.files import cause_of
from k3s_shutdownd.host.procfs import (
    all_processes,
    holds,
    identify,
    is_alive,
    is_runc_shim,
    is_shim_of,
    network_of,
    socket_inodes,
    tcp_connection_count,
)
from k3s_shutdownd.host.waiting import in_thread

# linux/pidfd.h defines these: the request, and the first and last fields of `struct pidfd_info`.
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_INFO = struct.Struct("Q52xi")

_NETLINK_SOCK_DIAG, _TCPDIAG_GETSOCK, _DUMP_REQUEST, _ERROR, _DONE = 4, 18, 0x301, 2, 3
_ESTABLISHED, _LISTENING = 1, 10
_CLONE_NEWNET = 0x40000000
_HEADER = struct.Struct("=IHH8x")
_REQUEST = struct.Struct("=52xI4x")
_ANSWER = struct.Struct("=BB2x2s2s16s16s28xI")

_libc = ctypes.CDLL(None, use_errno=True)


class Processes:
    def find(self, pid: int) -> Process | None:
        return identify(pid)

    def is_alive(self, process: Process) -> bool:
        return is_alive(process)

    def age(self, process: Process) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - process.started / os.sysconf("SC_CLK_TCK")

    def is_connected(self, address: str, port: int) -> bool:
        """Says whether a process on the host's network has a TCP connection open to there."""
        return any(each.peer == (str(ip_address(address)), port) for each in sockets_here().values())

    async def accepts(self, address: str, port: int) -> bool:
        """Says whether a process listens there, on this machine or another."""
        try:
            _, writer = await asyncio.wait_for(asyncio.open_connection(address, port), timeouts.MOMENT)
        except (OSError, asyncio.TimeoutError):
            return False
        writer.close()
        return True

    async def sockets(self, pods: Collection[str], scan: Iterable[Process]) -> dict[str, list[Socket]]:
        """Returns the TCP connections of the pods with these uids, whose processes are in the scan."""
        return await in_thread(lambda: sockets_of_pods(pods, scan))

    def runs_runc(self, shim: Process) -> bool:
        return is_runc_shim(shim)

    async def scan(self) -> list[Process]:
        return await in_thread(lambda: list(all_processes()))

    async def shims(self, address: Path, scan: Iterable[Process]) -> list[Process]:
        return await in_thread(lambda: [process for process in scan if is_shim_of(process, address)])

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
        """Sets it for every thread of the process group that it leads.

        Returns what it was, or None if nothing changed.
        """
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
        """Returns it as a shell would spell it, or None.

        The kernel tells only those who began to wait while the process ran.
        """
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
    """Returns None until its parent has reaped it. On a kernel before 6.15, it raises OSError instead."""
    known, status = _INFO.unpack(fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _INFO.pack(_PIDFD_INFO_EXIT, 0)))
    return int(status) if known & _PIDFD_INFO_EXIT else None


def sockets_of_pods(uids: Collection[str], scan: Iterable[Process]) -> dict[str, list[Socket]]:
    """They come from sock_diag, which is ten times as fast as /proc/net/tcp.

    Call it in a thread that ends afterwards, since it leaves that in some pod's network namespace.
    """
    host, on_the_host = str(Path("/proc/self/ns/net").readlink()), sockets_here()
    members: dict[str, list[Process]] = defaultdict(list)
    for process in scan:
        for uid in process.owners.intersection(uids):
            members[uid].append(process)
    found = {HOST: list(on_the_host.values())}
    for uid, processes in members.items():
        # The sandbox's process is the oldest, and the least likely to have exited since the scan.
        oldest = min(processes, key=lambda process: process.started)
        if network_of(oldest) == host:  # There only the descriptors tell whose a socket is.
            inodes = set().union(*map(socket_inodes, processes))
            found[uid] = [on_the_host[inode] for inode in inodes if inode in on_the_host]
        else:
            found[uid] = _sockets_beside(oldest)
    return found


def sockets_here() -> dict[int, Socket]:
    """Returns the established connections in this thread's network namespace, by inode."""
    try:
        rows = list(_dump())
    except OSError as error:
        raise Error(
            f"the kernel doesn't list sockets ({cause_of(error, 'no answer')}); it needs the module tcp_diag"
        ) from error
    listening = {port for state, port, *_ in rows if state == _LISTENING}
    return {
        inode: Socket(_address(source, port), _address(target, peer_port), port in listening)
        for state, port, peer_port, source, target, inode in rows
        if state == _ESTABLISHED
    }


def _sockets_beside(process: Process) -> list[Socket]:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        if tcp_connection_count(process.pid):
            with Path(f"/proc/{process.pid}/ns/net").open("rb") as namespace:
                if _libc.setns(namespace.fileno(), _CLONE_NEWNET):
                    raise Error(f"can't enter a pod's network namespace: {os.strerror(ctypes.get_errno())}")
            return list(sockets_here().values())
    return []


def _dump() -> Iterator[tuple[int, bytes, bytes, bytes, bytes, int]]:
    """Each dump walks a table that all namespaces share. Only this older request gets both families in one."""
    request = _REQUEST.pack(1 << _ESTABLISHED | 1 << _LISTENING)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(timeouts.MOMENT)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _TCPDIAG_GETSOCK, _DUMP_REQUEST) + request)
        while messages := memoryview(kernel.recv(1 << 16)):
            while messages:
                size, kind, _ = _HEADER.unpack_from(messages)
                body, messages = messages[_HEADER.size : size], messages[size:]
                if kind in (_DONE, _ERROR):
                    if code := -struct.unpack_from("=i", body)[0]:
                        raise OSError(code, os.strerror(code))
                    return
                family, state, port, peer_port, source, target, inode = _ANSWER.unpack_from(body)
                length = 4 if family == socket.AF_INET else 16
                yield state, port, peer_port, source[:length], target[:length], inode


def _address(packed: bytes, port: bytes) -> tuple[str, int]:
    """A server that listens on both families sees an IPv4 client at a mapped address."""
    address = IPv4Address(packed) if len(packed) == 4 else IPv6Address(packed).ipv4_mapped or IPv6Address(packed)
    return str(address), int.from_bytes(port, "big")
