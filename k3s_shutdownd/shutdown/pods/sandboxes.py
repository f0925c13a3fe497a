"""Tearing down the sandboxes of stopped pods. That takes shim, root file system and network namespace with them."""

import asyncio
import contextlib
from collections.abc import Iterable

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import CriError
from k3s_shutdownd.core.pods import Container, Pod
from k3s_shutdownd.core.report import Outcome
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import all_of, within
from k3s_shutdownd.node.interfaces import Cri, Processes
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder

_AT_ONCE = 8


class Sandboxes:
    """Works in the background."""

    def __init__(
        self,
        cri: Cri,
        processes: Processes,
        tracker: PodTracker,
        cluster: Cluster,
        recorder: Recorder,
        *,
        a_boot_follows: bool,
    ) -> None:
        self._cri, self._processes = cri, processes
        self._tracker, self._cluster, self._recorder = tracker, cluster, recorder
        self._limit = asyncio.Semaphore(_AT_ONCE)
        self._tasks = Tasks(recorder.record_failure)
        self._left_to_sweep: asyncio.Task[set[str]] | None = None
        self._a_boot_follows, self._is_broken = a_boot_follows, False

    def stop(self, pods: Iterable[Pod]) -> None:
        self._left_to_sweep = self._left_to_sweep or self._tasks.start(self._find_disposable())
        for pod in pods:
            for sandbox in (*pod.sandboxes, *pod.dead_sandboxes):
                self._tasks.start(self._stop(pod, sandbox, self._left_to_sweep))

    async def finish(self) -> None:
        await self._tasks.finish()

    def close(self) -> None:
        self._tasks.cancel()

    async def _find_disposable(self) -> set[str]:
        """The sweep ends them far more cheaply. After a drain, though, no reboot clears the network's rules."""
        inventory = self._tracker.inventory
        if self._a_boot_follows and not inventory.cri_problem:
            with contextlib.suppress(CriError):
                return await self._cri.disposable_sandboxes(inventory.under_runc)
        return set()

    async def _is_over(self, pod: Pod) -> bool:
        """Once the runtime has the exits on file, it has ended stray children and read the logs, and can be killed."""
        processes = [process for container in pod.containers for process in container.processes]
        if any(map(self._processes.is_alive, processes)):
            return False
        filing = asyncio.ensure_future(exits_on_file(self._cri, pod.containers))
        return await within(timeouts.SLOW_CALL, filing) and filing.result()

    async def _has_network(self, sandbox: str) -> bool:
        """A teardown kills first and calls the CNI second, and k3s may have stopped between the two."""
        with contextlib.suppress(CriError):
            return bool(await self._cri.sandbox_address(sandbox))
        return False

    async def _stop(self, pod: Pod, sandbox: str, left_to_sweep: "asyncio.Task[set[str]]") -> None:
        if sandbox in await left_to_sweep and await self._is_over(pod):
            return
        async with self._limit:
            if sandbox in pod.dead_sandboxes and not await self._has_network(sandbox):
                return
            try:
                if not (self._is_broken or self._tracker.inventory.cri_problem):
                    await self._cri.stop_sandbox(sandbox)
            except CriError as error:
                self._is_broken = True  # A broken CNI would make each of the others wait as long.
                # Some, such as Calico, need the API. Without it, this is the usual course.
                outcome = Outcome.DEGRADED if self._cluster.is_reachable else Outcome.NOTED
                self._recorder.remark(str(pod), f"its sandbox is left to the sweep ({error})", outcome)


async def exits_on_file(cri: Cri, containers: Iterable[Container]) -> bool:
    """A containerd that is killed before then makes up their exit codes later."""
    with contextlib.suppress(CriError):
        await all_of(*(cri.exit_code(each.id) for each in containers))
        return True
    return False
