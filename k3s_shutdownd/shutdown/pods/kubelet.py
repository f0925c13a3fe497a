"""Following a pod that kubelet is to stop."""

import asyncio
from collections.abc import Sequence

from k3s_shutdownd.host.waiting import forever, now, within
from k3s_shutdownd.model import timing
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.model.processes import Process
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.deadline import Deadline
from k3s_shutdownd.shutdown.pods.kubelet_progress import KubeletProgress
from k3s_shutdownd.shutdown.pods.schedule import Turn
from k3s_shutdownd.shutdown.pods.tracked import Means, Notice, TrackedPod
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.seams import Processes
from k3s_shutdownd.store.checkpoint import Checkpoint, Step

_POLL = 0.5
_POLL_SLACK = 0.01


class Kubelet:
    def __init__(
        self, tracker: PodTracker, cluster: Cluster, processes: Processes, checkpoint: Checkpoint, deadline: Deadline
    ) -> None:
        self._tracker, self._cluster, self._cache = tracker, cluster, cluster.cache
        self._processes, self._checkpoint, self._deadline = processes, checkpoint, deadline

    async def stops(self, turn: Turn) -> bool:
        """If not, the rest falls to us."""
        pod, tracked = turn.stop.pod, self._tracker[turn.stop.pod]
        if (began := self._tracker.kubelet_began(pod)) is None:
            return False
        since, grace = began
        self._tracker.begin(pod, Notice(Means.EVICTED, turn.stop, since, grace))
        # Had kubelet begun, it would have killed the pod by then.
        overdue = self._deadline.until(lambda times: since + grace + timing.KUBELET_EXTENSION + times.kubelet_lag)
        too_slow = self._would_take_too_long(turn, since + grace)
        signs_of_a_miss = self._never_delivered(pod), self._is_stuck(tracked, since)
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
            if (latest := self._cache.latest(pod)) and latest.terminating and self._tracker.told_at(pod) is None:
                self._tracker.note_evicted(pod, now(), latest.grace)

    def take_over(self, pod: Pod, table: Sequence[Process]) -> None:
        """Notes how far kubelet has come with each container. That can be told only while it runs."""
        tracked, began = self._tracker[pod], self._tracker.kubelet_began(pod)
        if began is None or any(self._tracker.is_unknown_to_kubelet(run, pod) for run in tracked.running):
            return
        progress = KubeletProgress(pod, began[0], self._deadline.timetable.kubelet_lag, table, self._processes)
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
        latest = self._cache.latest(pod)
        patience = self._deadline.timetable.kubelet_lag if pod.sandboxes else _POLL
        return bool(latest and not latest.finished and now() < since + patience)

    async def _never_delivered(self, pod: Pod) -> None:
        await self._cluster.lost()
        if self._cache.shows_deletion(pod):
            await forever()

    async def _is_stuck(self, tracked: TrackedPod, since: float) -> None:
        """In a postStart hook or an image pull."""
        pod = tracked.description
        while True:
            await asyncio.sleep(_until_next_poll())
            long_ago = now() - self._deadline.timetable.kubelet_lag
            old = (run for run in tracked.running if max(since, run.started_at) < long_ago)
            is_informed = self._cluster.is_reachable and self._cache.pods.fresh
            if is_informed and any(self._tracker.is_unknown_to_kubelet(run, pod) for run in old):
                return

    async def _would_take_too_long(self, turn: Turn, kubelets_end: float) -> None:
        """Shortening a terminating pod's grace through the API wouldn't interrupt kubelet."""
        end = turn.end.within(turn.stop.grace)
        await end.portion(timing.for_a_pre_stop_hook).reached()
        if kubelets_end <= end.at + end.timetable.moment:
            await forever()


def _until_next_poll() -> float:
    """All pods poll at the same moments, so that they share one inventory."""
    return _POLL - (now() + _POLL_SLACK) % _POLL + _POLL_SLACK
