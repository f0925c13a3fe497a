"""This module stops pods over CRI, tier after tier, and tears their sandboxes down. They start again at boot."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import CriError
from k3s_shutdownd.core.pods import Container, Pod
from k3s_shutdownd.core.report import Outcome
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import all_of, within
from k3s_shutdownd.node.interfaces import Cri, Processes
from k3s_shutdownd.plan import timing
from k3s_shutdownd.plan.pod_plan import ServiceExit
from k3s_shutdownd.plan.tiers import Tier
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.budgets import AskBudgets
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.cluster_shutdown import ClusterShutdown
from k3s_shutdownd.shutdown.pods.deletions import Deletions
from k3s_shutdownd.shutdown.pods.schedule import Schedule, StopWindow
from k3s_shutdownd.shutdown.pods.stopper import PodStopper
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.storage.volumes import UnmountVolumes
from k3s_shutdownd.shutdown.traffic.endpoints import Traffic

_AT_ONCE = 8


class Sandboxes:
    """This tears sandboxes down in the background."""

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
        """The clean-up ends them far more cheaply. After a drain, though, no reboot clears the network's rules."""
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
                self._recorder.remark(str(pod), f"its sandbox is left to the clean-up ({error})", outcome)


async def exits_on_file(cri: Cri, containers: Iterable[Container]) -> bool:
    """A containerd that is killed before then makes up their exit codes later."""
    with contextlib.suppress(CriError):
        for container in containers:  # Polling for all at once would only slow a busy runtime down.
            await cri.exit_code(container.id)
        return True
    return False


class Reruns:
    def __init__(self, cri: Cri, tracker: PodTracker, recorder: Recorder) -> None:
        self._cri, self._tracker, self._recorder = cri, tracker, recorder

    async def ensure(self, pod: Pod) -> None:
        """With no exit on file, kubelet treats the container as it would after a power cut."""
        if self._tracker.inventory.cri_problem:
            return
        if watchers := [run.watcher for run in self._tracker[pod].stopped_runs]:
            await asyncio.wait(watchers)
        try:
            for container in self._tracker.interrupted_in_place(pod):
                if await self._cri.exit_code(container) == 0:
                    await self._cri.remove_container(container)
        except CriError as error:
            self._recorder.remark(str(pod), f"was interrupted, and may pass for complete ({error})", Outcome.DEGRADED)


@dataclass(frozen=True)
class InPlace:
    cluster: Cluster
    traffic: Traffic
    cluster_shutdown: ClusterShutdown
    storage_budgets: AskBudgets
    deletions: Deletions
    tracker: PodTracker
    schedule: Schedule
    stopper: PodStopper
    reruns: Reruns
    sandboxes: Sandboxes
    volumes: UnmountVolumes
    k3s_has_stopped: Callable[[], Awaitable[None]]

    async def stop_residents(self, deadline: Deadline) -> None:
        await self._await_inventory()
        self.cluster.tell(self.deletions.complete())
        ended = [each.pod for each in self.tracker.tracked if not each.running]
        await self._ensure_reruns([pod for pod in ended if self.tracker.interrupted_in_place(pod)], deadline)
        self.sandboxes.stop(ended)
        while (queue := await self._next_turn()) and not queue[0].is_infrastructure:
            self.schedule.begin(queue, self._stop, Timetable.pods_end)
        await self.schedule.spare().allows(self.sandboxes.finish())

    async def nothing_runs(self) -> str | None:
        return None if self.tracker.running else "none runs here"

    async def stop_infrastructure(self, deadline: Deadline) -> None:
        self.cluster.tell(self.deletions.complete())  # The workloads' volumes have been unmounted by now.
        lingering = deadline.until(Timetable.pods_end).portion(timing.for_other_nodes).until(self.volumes.end())
        await self.storage_budgets.after_clients_of_storage(lingering)
        # At first, only pods that overstay can still have volumes.
        has_volumes = any(
            pod.has_external_volumes and self.tracker.stop_requested_at(pod) for pod in self.volumes.passed_over
        )
        while await self._next_turn():
            await self.schedule.spare().allows(self.sandboxes.finish())
            if has_volumes:
                await self.volumes.of_stopped_pods(deadline)
            for tier in self.schedule.waiting()[:1]:
                await self.cluster_shutdown.outlive_clients_of_storage(tier.pod_plans, lingering)
            if queue := self.schedule.waiting():
                self.schedule.begin(queue, self._stop, Timetable.infrastructure_end)
                has_volumes |= any(planned.pod.has_external_volumes for planned in queue[0].pod_plans)
        teardown = deadline.until(Timetable.infrastructure_end).allows(self.sandboxes.finish())
        await all_of(teardown, *([self.volumes.of_stopped_pods(deadline)] if has_volumes else ()))

    async def _next_turn(self) -> list[Tier]:
        """Returns the tiers that wait, once the first of them may begin."""
        await self.schedule.await_turn(self.schedule.waiting)
        if all(tier.is_infrastructure for tier in self.schedule.waiting()):
            await self.schedule.spare().allows(self.k3s_has_stopped())
        await self._await_inventory()
        return self.schedule.waiting()

    async def _await_inventory(self) -> None:
        """An earlier inventory will do for the pods that it knows, but there may be others."""
        await self.schedule.spare().allows(self.tracker.is_current())

    async def _stop(self, window: StopWindow) -> None:
        with self.cluster.despite_failure():
            await self._see_clients_off(window)
        await self.stopper.stop(window, for_good=True)
        await self._ensure_reruns([window.planned.pod], window.end)
        self.sandboxes.stop([window.planned.pod])
        if window.planned.could_move:  # Its replacement needn't wait for the later tiers.
            self.cluster.tell(self.deletions.complete())

    async def _ensure_reruns(self, pods: list[Pod], deadline: Deadline) -> None:
        if pods := [pod for pod in pods if pod.runs_to_completion and not self.tracker[pod].running]:
            await deadline.within(timeouts.CALL).allows(all_of(*map(self.reruns.ensure, pods)))

    async def _see_clients_off(self, window: StopWindow) -> None:
        await self.cluster_shutdown.outlive_clients(window)
        if ServiceExit.BEFORE_ITS_SIGNAL in window.planned.leaves_services:
            marking = self.cluster.tell(self.cluster.mark_all_not_ready([window.planned.pod]))
            await window.end.moment().within(timeouts.PAUSE).allows(asyncio.wait([marking]))
        await window.wait_for_traffic().allows(self.traffic.has_left(window.planned.pod))
