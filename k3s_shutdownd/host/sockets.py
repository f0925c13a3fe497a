"""TCP sockets, from the kernel's sock_diag. /proc/net/tcp has them too, but takes ten times as long to read."""

import contextlib
import ctypes
import os
import socket
import struct
from collections import defaultdict
from collections.abc import Collection, Iterator
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import Error
from k3s_shutdownd.core.processes import HOST, Process, Socket
from k3s_shutdownd.host.files import cause_of
from k3s_shutdownd.host.procfs import all_processes, network_of, socket_inodes, tcp_connection_count

_NETLINK_SOCK_DIAG, _TCPDIAG_GETSOCK, _DUMP_REQUEST, _ERROR, _DONE = 4, 18, 0x301, 2, 3
_ESTABLISHED, _LISTENING = 1, 10
_CLONE_NEWNET = 0x40000000
_HEADER = struct.Struct("=IHH8x")
_REQUEST = struct.Struct("=52xI4x")
_ANSWER = struct.Struct("=BB2x2s2s16s16s28xI")

_libc = ctypes.CDLL(None, use_errno=True)


def sockets_of_pods(uids: Collection[str]) -> dict[str, list[Socket]]:
    """Call it in a thread that ends afterwards, since it leaves that in some pod's network namespace."""
    host, on_the_host = str(Path("/proc/self/ns/net").readlink()), sockets_here()
    members: dict[str, list[Process]] = defaultdict(list)
    for process in all_processes():
        for uid in process.owners.intersection(uids):
            members[uid].append(process)
    found = {HOST: list(on_the_host.values())}
    for uid, processes in members.items():
        if network_of(processes[0]) == host:  # There only the descriptors tell whose a socket is.
            inodes = set().union(*map(socket_inodes, processes))
            found[uid] = [on_the_host[inode] for inode in inodes if inode in on_the_host]
        else:
            found[uid] = _sockets_beside(processes[0])
    return found


def sockets_here() -> dict[int, Socket]:
    """The established connections in this thread's network namespace, by inode."""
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
