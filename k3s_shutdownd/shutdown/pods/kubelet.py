"""This module follows a pod that kubelet is to stop."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import Error
from k3s_shutdownd.core.pods import Container, Pod
from k3s_shutdownd.core.processes import Process, leaders
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.waiting import first_of, forever, now, within
from k3s_shutdownd.node.interfaces import Processes
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.pods.schedule import StopWindow
from k3s_shutdownd.shutdown.pods.tracked_pod import StopMethod, StopRequest, TrackedPod
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.pods.watchdog import RuntimeWatchdog
from k3s_shutdownd.store.checkpoint import Attempt, Checkpoint, Step

Wait = Callable[[], Awaitable[object]]


class Kubelet:
    def __init__(
        self,
        tracker: PodTracker,
        watchdog: RuntimeWatchdog,
        cluster: Cluster,
        processes: Processes,
        checkpoint: Checkpoint,
        deadline: Deadline,
    ) -> None:
        self._tracker, self._watchdog, self._cluster, self._view = tracker, watchdog, cluster, cluster.view
        self._processes, self._checkpoint, self._deadline = processes, checkpoint, deadline

    async def stops(self, window: StopWindow) -> bool:
        """Returns whether kubelet has stopped the pod. If not, the rest falls to us."""
        pod, tracked = window.planned.pod, self._tracker[window.planned.pod]
        if (began := self._tracker.kubelet_began(pod)) is None:
            return False
        since, grace = began
        request = self._tracker.begin(pod, StopRequest(StopMethod.EVICTED, window.planned, since, grace))
        # Had kubelet begun, it would have killed the pod by then.
        overdue = self._deadline.until(lambda times: since + grace + timeouts.KUBELET_EXTENSION + times.kubelet_lag)
        too_slow = first_of(self._would_take_too_long(window, since + grace), self._hook_overstays(window, request))
        while_k3s_runs = window.end.within(grace).until(Timetable.pods_end_with_k3s)
        runtime_hangs = (self._watchdog.hangs(run, while_k3s_runs) for run in tracked.running)
        signs_of_a_miss = self._never_delivered(pod), self._is_stuck(tracked, since), *runtime_hangs
        is_too_slow = await overdue.first_of(too_slow, self._has_ended(tracked, since), *signs_of_a_miss) == 0
        if not tracked.running:
            self._tracker.finish(pod, for_good=tracked.has_started_fully)
            return True
        if is_too_slow:
            self.take_over(tracked.pod, await self._processes.scan())
        else:
            self._tracker.note_missed(pod)
        return False

    def adopt_deleted_pods(self) -> None:
        """kubelet is stopping those too, though someone else asked for it."""
        for pod in self._tracker.running:
            if (
                (latest := self._view.latest(pod))
                and latest.terminating
                and self._tracker.stop_requested_at(pod) is None
            ):
                self._tracker.note_evicted(pod, now(), latest.grace)

    def take_over(self, pod: Pod, table: Sequence[Process]) -> None:
        """Notes how far kubelet has come with each container. That can be told only while it runs."""
        tracked, began = self._tracker[pod], self._tracker.kubelet_began(pod)
        if began is None or any(self._tracker.is_unknown_to_kubelet(run, pod) for run in tracked.running):
            return
        progress = self._progress(pod, began[0], table)
        for run in tracked.running:
            if not self._checkpoint.has(Step.SIGNAL, run.container.id):
                attempt, run.rest_of_hook = progress.of(run.container)
                if run.rest_of_hook is None:
                    self._checkpoint.note_attempt(Step.SIGNAL, now(), run.container.id, attempt)

    async def _has_ended(self, tracked: TrackedPod, since: float) -> None:
        """kubelet finishes starting a pod before it stops it, so we keep looking for containers."""
        while not tracked.has_started_fully:
            await within(_until_next_poll(), tracked.exited() if tracked.running else forever())
            await self._tracker.refresh()
            if not tracked.running and not self._may_still_start(tracked.description, since):
                return
        await tracked.exited()

    def _may_still_start(self, pod: Pod, since: float) -> bool:
        latest = self._view.latest(pod)
        patience = self._deadline.timetable.kubelet_lag if pod.sandboxes else timeouts.PAUSE
        return bool(latest and not latest.finished and now() < since + patience)

    async def _never_delivered(self, pod: Pod) -> None:
        await self._cluster.lost()
        if self._view.shows_deletion(pod):
            await forever()

    async def _is_stuck(self, tracked: TrackedPod, since: float) -> None:
        """Returns once kubelet is stuck, as in a postStart hook or an image pull."""
        pod = tracked.description
        while True:
            await asyncio.sleep(_until_next_poll())
            long_ago = now() - self._deadline.timetable.kubelet_lag
            old = (run for run in tracked.running if max(since, run.started_at) < long_ago)
            is_informed = self._cluster.is_reachable and self._view.pods.fresh
            if is_informed and any(self._tracker.is_unknown_to_kubelet(run, pod) for run in old):
                return

    async def _would_take_too_long(self, window: StopWindow, kubelets_end: float) -> None:
        """Shortening a terminating pod's grace through the API wouldn't interrupt kubelet."""
        end = window.end.within(window.planned.grace)
        await end.portion(end.timetable.before_the_signal).reached()
        if kubelets_end <= end.at + end.timetable.moment:
            await forever()

    async def _hook_overstays(self, window: StopWindow, request: StopRequest) -> None:
        """kubelet would let a hook use up a grace that we have cut short, and leave the pod no time to exit."""
        await window.hook_end(request).reached()
        pod = self._tracker[window.planned.pod].pod
        if window.end.has_passed or not any(container.pre_stop for container in pod.containers):
            await forever()
        progress = self._progress(pod, request.at, await self._processes.scan())
        if all(map(progress.hook_is_over, pod.containers)):
            await forever()

    def _progress(self, pod: Pod, evicted_at: float, table: Sequence[Process]) -> "KubeletProgress":
        return KubeletProgress(pod, evicted_at, self._deadline.timetable.kubelet_lag, table, self._processes)


def _until_next_poll() -> float:
    """All pods poll at the same moments, so that they share one inventory."""
    return timeouts.PAUSE - (now() + timeouts.TICK) % timeouts.PAUSE + timeouts.TICK


@dataclass(frozen=True)
class KubeletProgress:
    pod: Pod
    evicted_at: float
    lag: float
    table: Sequence[Process]
    processes: Processes

    def of(self, container: Container) -> tuple[Attempt, Wait | None]:
        """Returns how far the signal has come and, where that is certainly still due, what is left of the hook."""
        if rest := self._rest_of_hook(container):
            return Attempt.NONE, rest
        if self.pod.stopping_before(container.name):
            return Attempt.NONE, lambda: asyncio.sleep(0)
        is_sent = now() >= self.evicted_at + self.lag and self.hook_is_over(container)
        return Attempt.FINISHED if is_sent else Attempt.IN_DOUBT, None

    def _rest_of_hook(self, container: Container) -> Wait | None:
        match container.pre_stop:
            case {"exec": _}:
                if hook := list(filter(self._is_hook, self._execs(container))):
                    return lambda: self.processes.exited(hook)
            case {"sleep": {"seconds": seconds}} if now() < self.evicted_at + seconds:
                return lambda: asyncio.sleep(self.evicted_at + seconds - now())
        return None

    def hook_is_over(self, container: Container) -> bool:
        match container.pre_stop:
            case {"exec": _}:  # Other runtimes than runc hide the hook's process.
                return container.shim is not None and not self._execs(container)
            case {"sleep": {"seconds": seconds}}:
                return bool(now() >= self.evicted_at + self.lag + seconds)
            case {"httpGet": dict(request)}:
                return not self._may_await_answer(container, request)
        return True

    def _execs(self, container: Container) -> Sequence[Process]:
        return leaders(process for process in self.table if container.id in process.owners)[1:]

    def _is_hook(self, process: Process) -> bool:
        """It began when the hook must have, and has lasted longer than a probe."""
        age = self.processes.age(process)
        return age > timeouts.MOMENT and -timeouts.TICK <= now() - age - self.evicted_at <= self.lag

    def _may_await_answer(self, container: Container, request: Json) -> bool:
        port = container.named_ports.get(request["port"], request["port"])
        try:
            return self.processes.is_connected(request.get("host") or self.pod.address, int(port))
        except (ValueError, Error):  # A name, which only kubelet has resolved; or the kernel doesn't tell.
            return True
