"""Finding processes, waiting for them and signalling them, always by identity and never by pid alone."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Iterable, Iterator
from pathlib import Path

from k3s_shutdownd.adapters.procfs import all_processes, holds, identify, is_alive, is_shim_of, network_of
from k3s_shutdownd.adapters.waiting import in_thread
from k3s_shutdownd.model.processes import Process

_POLL = 0.05


class Processes:
    def find(self, pid: int) -> Process | None:
        return identify(pid)

    def is_alive(self, process: Process) -> bool:
        return is_alive(process)

    async def scan(self) -> list[Process]:
        return await in_thread(lambda: list(all_processes()))

    async def shims(self, address: Path) -> list[Process]:
        return await in_thread(lambda: [p for p in all_processes() if is_shim_of(p, address)])

    async def holders(self, path: str) -> list[Process]:
        return await in_thread(lambda: [process for process in all_processes() if holds(process, path)])

    async def networks_of(self, processes: Iterable[Process]) -> set[str]:
        return await in_thread(lambda: set(map(network_of, processes)))

    def signal(self, process: Process, number: signal.Signals) -> None:
        """Does nothing if the pid now belongs to another process."""
        with contextlib.suppress(ProcessLookupError), _pidfd(process) as pidfd:
            if pidfd is None:
                os.kill(process.pid, number)
            else:
                signal.pidfd_send_signal(pidfd, number)

    async def exited(self, processes: Iterable[Process]) -> None:
        loop = asyncio.get_running_loop()
        for process in processes:
            with contextlib.suppress(ProcessLookupError), _pidfd(process) as pidfd:
                if pidfd is None:
                    while is_alive(process):  # noqa: ASYNC110 - there is nothing to wait on
                        await asyncio.sleep(_POLL)
                    continue
                gone = asyncio.Event()
                loop.add_reader(pidfd, gone.set)
                try:
                    await gone.wait()
                finally:
                    loop.remove_reader(pidfd)


@contextlib.contextmanager
def _pidfd(process: Process) -> Iterator[int | None]:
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
