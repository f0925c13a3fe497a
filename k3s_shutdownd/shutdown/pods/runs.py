"""One container, from when we first saw it until we know how it ended."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable

from k3s_shutdownd.host.waiting import Tasks, now, within
from k3s_shutdownd.model.errors import CriError
from k3s_shutdownd.model.pods import Container
from k3s_shutdownd.model.timing import STATUS_WAIT
from k3s_shutdownd.shutdown.deadline import Deadline
from k3s_shutdownd.shutdown.seams import Cri, Processes

KILLED_BY_SIGKILL = 128 + signal.SIGKILL
_RUNTIME_DELAY = 0.04
_RUNTIME_RETRY = 0.25


class Run:
    def __init__(self, container: Container, processes: Processes, cri: Cri, tasks: Tasks) -> None:
        self.container = container
        self.started_at = now() - (processes.age(container.processes[0]) if container.processes else 0)
        self.ended_at: float | None = None
        self.exit_code: int | None = None
        self.was_sent_kill = False
        self.rest_of_hook: Callable[[], Awaitable[object]] | None = None
        """Set where kubelet has certainly not sent the signal, which is then due after this."""
        self._processes, self._cri = processes, cri
        self._ended = asyncio.Event()
        # Begun now, since the kernel tells only those who asked while the process ran.
        self._kernel = tasks.start(processes.exit_code(container.processes[0])) if container.shim else None
        self.watcher = tasks.start(self._watch())
        """Done once the exit code is known, or can't be had."""

    @property
    def is_running(self) -> bool:
        return self.ended_at is None

    async def exited(self) -> None:
        await self._ended.wait()

    async def kill(self, deadline: Deadline) -> None:
        if not self.is_running:
            return
        self.was_sent_kill = True
        for process in self.container.processes:
            self._processes.signal(process, signal.SIGKILL)
        if not self.container.processes:
            await self._cri.stop_container(self.container.id, 0)
        # One that is stuck in a frozen mount can't die yet. The sweep will name it.
        if not await deadline.moment().allows(self.exited()):
            self.abandon()

    def abandon(self) -> None:
        """What is left of it is the sweep's."""
        self._note_end()
        self.watcher.cancel()

    async def _watch(self) -> None:
        """The kernel knows of an exit seconds before a busy runtime does, and long before kubelet."""
        if self.container.processes:
            await self._processes.exited(self.container.processes)
            self._note_end()
            await within(STATUS_WAIT, self._fetch_exit_code())
        while self.is_running:
            try:
                self.exit_code = await self._cri.exit_code(self.container.id)
                self._note_end()
            except CriError:
                await asyncio.sleep(_RUNTIME_RETRY)

    async def _fetch_exit_code(self) -> None:
        self.exit_code = await self._kernel if self._kernel else None
        if self.exit_code is None:
            await asyncio.sleep(_RUNTIME_DELAY)
            with contextlib.suppress(CriError):
                self.exit_code = await self._cri.exit_code(self.container.id)

    def _note_end(self) -> None:
        if self.is_running:
            self.ended_at = now()
            self._ended.set()
