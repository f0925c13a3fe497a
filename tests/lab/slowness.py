"""Parts of a node that work, but late."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .guest.k3s import SOCKET
from .system import wait

if TYPE_CHECKING:
    from .node import Node


@contextlib.contextmanager
def stall_etcd(server: Node) -> Iterator[None]:
    """The API server takes connections and requests, and answers them after the block, as during an election."""
    pid = int(server.sh(f"pgrep -x etcd -P $(systemctl show -P MainPID {server.unit})"))
    server.sh(f"kill -STOP {pid}")
    try:
        yield
    finally:
        server.sh(f"kill -CONT {pid}")


@contextlib.contextmanager
def delay_containerd(node: Node, seconds: float) -> Iterator[None]:
    """The running one is left alone. Any other takes this long before it opens its socket."""
    binary = f"{node.data_dir}/data/current/bin/containerd"
    node.put("/run/late-containerd", f'#!/bin/sh\nsleep {seconds}\nexec /usr/bin/containerd "$@"\n', 0o755)
    node.sh(f"mount --bind /run/late-containerd {binary}")
    try:
        yield
    finally:
        if node.is_on:
            node.sh(f"umount --lazy {binary}", check=False)


def silence_containerd(node: Node) -> None:
    """Until the next boot, its socket takes new connections and never answers."""
    node.sh(f"rm {SOCKET}")
    node.sh(f"systemd-run -q -u silence systemd-socket-activate --accept --listen {SOCKET} sleep inf")
    wait(lambda: node.sh(f"test -S {SOCKET} && echo yes", check=False), 10, "silent socket")


def freeze(node: Node, program: str) -> None:
    """Every process with this name stands still, as in a deadlock, until it is killed."""
    node.sh(f"pkill -STOP -x {program}")


@contextlib.contextmanager
def keep_busy(node: Node, loops: int) -> Iterator[None]:
    """Each loop is a service, with as much claim on the processor as k3s has."""
    units = " ".join(f"busy{number}" for number in range(loops))
    node.sh(f"for unit in {units}; do systemd-run -q -u $unit sh -c 'while :; do :; done'; done")
    try:
        yield
    finally:
        if node.is_on:
            node.sh(f"systemctl stop {units}", check=False)
