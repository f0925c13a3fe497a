"""Network namespaces without names: each lives as long as a descriptor or a process holds it, so none can leak."""

from __future__ import annotations

import ctypes
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .system import T, run

CLONE_NEWNET = 0x40000000
GATEWAY = "10.77.0.1"
MAX_NODES = 16
_libc = ctypes.CDLL(None, use_errno=True)


def node_address(index: int) -> str:
    if index >= MAX_NODES:
        raise ValueError(f"a lab has at most {MAX_NODES} nodes")
    return f"10.77.0.{10 + index}"


def _in_thread(enter: Callable[[], int], action: Callable[[], T]) -> T:
    """A network namespace belongs to a thread, so a short-lived one leaves the caller's alone."""

    def work() -> T:
        if enter():
            raise OSError(ctypes.get_errno(), "can't enter a network namespace")
        return action()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


class Netns:
    def __init__(self) -> None:
        self._fd = _in_thread(
            lambda: _libc.unshare(CLONE_NEWNET), lambda: os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        )

    @property
    def path(self) -> str:
        return f"/proc/{os.getpid()}/fd/{self._fd}"

    def run(self, *argv: Any, **options: Any) -> str:
        return run("nsenter", f"--net={self.path}", *argv, **options)

    def ip(self, *commands: str) -> None:
        self.run("ip", "-batch", "-", stdin="\n".join(commands) + "\n")

    def inside(self, action: Callable[[], T]) -> T:
        """A socket that the action makes stays in the namespace."""
        return _in_thread(lambda: _libc.setns(self._fd, CLONE_NEWNET), action)

    def connect(self, address: tuple[str, int], timeout: float, _source: object = None) -> socket.socket:
        """`socket.create_connection`, from inside the namespace."""
        return self.inside(lambda: socket.create_connection(address, timeout))

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd = -1  # the number may be reused for anything


class Lan(Netns):
    """The switch between the nodes, and the place from which the tests talk to them."""

    def __init__(self) -> None:
        super().__init__()
        # A bridge without an address of its own changes it when a port is added.
        self.ip(
            "link add lan address 02:00:00:00:00:01 type bridge", f"addr add {GATEWAY}/24 dev lan", "link set lan up"
        )

    def plug(self, port: str, address: str) -> Netns:
        netns = Netns()
        self.ip(f"link add {port} type veth peer eth0 netns {netns.path}", f"link set {port} master lan up")
        netns.ip(
            "link set lo up", f"addr add {address}/24 dev eth0", "link set eth0 up", f"route add default via {GATEWAY}"
        )
        return netns
