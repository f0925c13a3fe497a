"""Following a pod that kubelet is to stop, and telling how far kubelet got."""

import asyncio
from collections.abc import Sequence

from k3s_shutdownd.host.waiting import forever, now, within
from k3s_shutdownd.model.pods import Container, Pod
from k3s_shutdownd.model.processes import Process, leaders
from k3s_shutdownd.model.timing import KUBELET_EXTENSION
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.deadline import Deadline
from k3s_shutdownd.shutdown.pods.schedule import Turn
from k3s_shutdownd.shutdown.pods.tracked import Method, Notice, TrackedPod
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.store.checkpoint import Attempt, Checkpoint, Step

_POLL = 0.5
_POLL_SLACK = 0.01


class Kubelet:
    def __init__(self, tracker: PodTracker, cluster: Cluster, checkpoint: Checkpoint, deadline: Deadline) -> None:
        self._checkpoint = checkpoint
        self._tracker, self._cluster, self._cache, self._deadline = tracker, cluster, cluster.cache, deadline

    async def stops(self, turn: Turn) -> bool:
        """If not, the pod's hooks and signals are still due."""
        pod, tracked = turn.stop.pod, self._tracker[turn.stop.pod]
        if (began := self._tracker.kubelet_began(pod)) is None:
            return False
        since, grace = began
        self._tracker.begin(pod, Notice(Method.EVICTED, turn.stop.verdict, since, grace))
        # Had kubelet begun, it would have killed the pod by then.
        overdue = self._deadline.until(lambda timetable: since + grace + KUBELET_EXTENSION + timetable.kubelet_lag)
        signs = self._has_ended(tracked, since), self._never_delivered(pod), self._is_stuck(tracked, since)
        match await overdue.first_of(*signs, self._is_cut_short(turn, since, grace)):
            case 0:
                pass
            case 3:
                await asyncio.gather(*(run.kill(self._deadline) for run in tracked.running))
            case _ if tracked.running:
                self._tracker.note_missed(pod)
                return False
        self._tracker.finish(pod, for_good=tracked.has_started_fully)
        return True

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
            old = (run for run in tracked.running if max(since, run.seen_at) < long_ago)
            is_informed = self._cluster.is_reachable and self._cache.pods.fresh
            if is_informed and any(self._tracker.is_unknown_to_kubelet(run, pod) for run in old):
                return

    async def _is_cut_short(self, turn: Turn, since: float, grace: int) -> None:
        """Shortening a terminating pod's grace through the API wouldn't interrupt kubelet."""
        await turn.end.within(turn.stop.grace).reached()
        if since + grace <= now() + self._deadline.timetable.moment:
            await forever()

    def note_its_signals(self, table: Sequence[Process]) -> None:
        """Just before it goes. Those that we can't vouch for stay in doubt."""
        tracker = self._tracker
        for pod in tracker.running:
            if (latest := self._cache.latest(pod)) and latest.terminating and tracker.told_at(pod) is None:
                tracker.note_evicted(pod, now(), latest.grace)
        evicted = [(pod, began[0]) for pod in tracker.running if (began := tracker.kubelet_began(pod))]
        for pod, since in evicted:
            waited = now() - since - self._deadline.timetable.kubelet_lag
            for run in tracker[pod].running:
                container = run.container
                in_exec = len(leaders(process for process in table if container.id in process.owners)) > 1
                is_due = container.name not in pod.sidecars and not tracker.is_unknown_to_kubelet(run, pod)
                if is_due and waited >= 0 and _hook_is_over(container, waited, in_exec=in_exec):
                    self._checkpoint.note_attempt(Step.SIGNAL, since, container.id, Attempt.FINISHED)


def _until_next_poll() -> float:
    """All pods poll at the same moments, so that they share one inventory."""
    return _POLL - (now() + _POLL_SLACK) % _POLL + _POLL_SLACK


def _hook_is_over(container: Container, waited: float, *, in_exec: bool) -> bool:
    match container.pre_stop:
        case {"exec": _}:
            return not in_exec
        case {"sleep": {"seconds": seconds}}:
            return bool(waited >= seconds)
    return not container.pre_stop
