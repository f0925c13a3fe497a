"""Descriptors that stand for one process, whatever becomes of its pid."""

import asyncio
import contextlib
import fcntl
import os
import signal
import struct
from collections.abc import Iterator

from k3s_shutdownd.host.procfs import is_alive
from k3s_shutdownd.model.processes import Process

# From linux/pidfd.h: the request, and the first and last fields of `struct pidfd_info`.
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_INFO = struct.Struct("Q52xi")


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
