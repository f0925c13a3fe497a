"""Tearing down the sandboxes of stopped pods. That takes shim, root file system and network namespace with them."""

import asyncio
import contextlib
from collections.abc import Iterable

from k3s_shutdownd.host.waiting import Tasks, within
from k3s_shutdownd.model.errors import CriError
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.model.report import Outcome, Trigger
from k3s_shutdownd.shutdown.containers import exits_on_file
from k3s_shutdownd.shutdown.context import Shutdown

_AT_ONCE = 8
_EXIT_TIMEOUT = 10.0


class Sandboxes:
    """Works in the background."""

    def __init__(self, shutdown: Shutdown) -> None:
        self._shutdown = shutdown
        self._turn = asyncio.Semaphore(_AT_ONCE)
        self._tasks = Tasks(shutdown.record_failure)
        self._left_to_sweep = self._tasks.start(self._find_disposable())

    def stop(self, pods: Iterable[Pod]) -> None:
        for pod in pods:
            for sandbox in (*pod.sandboxes, *pod.dead_sandboxes):
                self._tasks.start(self._stop(pod, sandbox))

    async def finish(self, timeout: float) -> None:
        await within(timeout, self._tasks.finish())

    def close(self) -> None:
        self._tasks.cancel()

    async def _find_disposable(self) -> set[str]:
        """The sweep ends them far more cheaply. After a drain, though, no reboot clears the network's rules."""
        if self._shutdown.report.trigger is not Trigger.DRAIN and not self._shutdown.stock.cri_problem:
            with contextlib.suppress(CriError):
                return await self._shutdown.machine.cri.disposable_sandboxes(self._shutdown.stock.under_runc)
        return set()

    async def _is_over(self, pod: Pod) -> bool:
        """Once the runtime has the exits on file, it has ended stray children and read the logs, and can be killed."""
        processes = [process for container in pod.containers for process in container.processes]
        if any(map(self._shutdown.machine.processes.is_alive, processes)):
            return False
        return await exits_on_file(self._shutdown, pod.containers, _EXIT_TIMEOUT)

    async def _has_network(self, sandbox: str) -> bool:
        """A teardown kills first and calls the CNI second, and k3s may have stopped between the two."""
        with contextlib.suppress(CriError):
            return bool(await self._shutdown.machine.cri.sandbox_address(sandbox))
        return False

    async def _stop(self, pod: Pod, sandbox: str) -> None:
        shutdown = self._shutdown
        if sandbox in await self._left_to_sweep and await self._is_over(pod):
            return
        async with self._turn:
            if sandbox in pod.dead_sandboxes and not await self._has_network(sandbox):
                return
            try:
                if shutdown.can_stop_sandboxes and not shutdown.stock.cri_problem:
                    await shutdown.machine.cri.stop_sandbox(sandbox)
            except CriError as error:
                shutdown.can_stop_sandboxes = False  # A broken CNI would make each of the others wait as long.
                # Some, such as Calico, need the API. Without it, this is the usual course.
                outcome = Outcome.DEGRADED if shutdown.api.is_open else Outcome.NOTED
                shutdown.remark(str(pod), f"its sandbox is left to the sweep ({error})", outcome)
