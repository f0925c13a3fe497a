"""Moving pods away through the API, tier after tier, while kubelet does the stopping."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from k3s_shutdownd.host.waiting import all_of
from k3s_shutdownd.model import timing
from k3s_shutdownd.model.classes import PodClass, classify
from k3s_shutdownd.model.config import Config
from k3s_shutdownd.model.plan import Tier, order
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.model.processes import Process
from k3s_shutdownd.model.timing import Timetable
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.deadline import Deadline
from k3s_shutdownd.shutdown.k3s_process import K3sProcess
from k3s_shutdownd.shutdown.machine import Machine
from k3s_shutdownd.shutdown.other_nodes import decide_on_eviction
from k3s_shutdownd.shutdown.pods.mover import PodMover
from k3s_shutdownd.shutdown.pods.sandboxes import exits_on_file
from k3s_shutdownd.shutdown.pods.schedule import Schedule
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder


@dataclass
class Evict:
    machine: Machine
    config: Config
    k3s: K3sProcess
    cluster: Cluster
    tracker: PodTracker
    schedule: Schedule
    mover: PodMover
    recorder: Recorder
    deadline: Deadline
    _reason_to_stay: str | None = None
    _kubelet: Process | None = None
    _untried: set[str] = field(default_factory=set)

    async def nothing_to_evict(self) -> str | None:
        """Pods that kubelet is stopping already are waited for in any case."""
        self._kubelet = await self.k3s.with_kubelet()
        if self._kubelet is None:
            return "k3s isn't running, so kubelet would stop nothing"
        if not self._obstacle():
            spare = self.deadline.until(Timetable.api_end).portion(timing.for_others).left
            decision = await decide_on_eviction(self.config, self.machine, spare)
            self._reason_to_stay = decision.reason if self.recorder.heed(decision) else None
        return None if any(map(self._is_leaving, self._movable())) else self._obstacle()

    async def run(self, deadline: Deadline) -> None:
        assert self._kubelet
        deadline, movable = deadline.until(self._end), self._movable()
        # The list is made once, so no controller can keep us evicting.
        self._untried = {pod.uid for pod in movable}
        try:
            k3s_exits = self.machine.processes.exited([self._kubelet])
            if await deadline.first_of(self._evict_all(movable, deadline), k3s_exits) == 1:
                self.recorder.remark("k3s", "it exited during the evictions; the remaining pods stop in place")
        finally:
            self.schedule.close()
            self.mover.close()

    def _end(self, timetable: Timetable) -> float:
        """Once a pod is evicted, only kubelet can give it its hook, even if the deadline is shortened then."""
        return max(timetable.api_end(), min(self._kubelet_has_acted(timetable), timetable.pods_end_with_k3s()))

    def _kubelet_has_acted(self, timetable: Timetable) -> float:
        return self.mover.last_request + timetable.kubelet_lag

    def _obstacle(self) -> str | None:
        for applies, reason in (
            (self.cluster.is_going_down, "the whole cluster is going down"),
            (self.cluster.was_lost, "the API is out of reach"),
            (not self.cluster.is_cordoned, "the node isn't cordoned, so the pods could come straight back"),
            (self.deadline.until(Timetable.last_eviction).has_passed, "the time is needed to stop the pods in place"),
            (not self.tracker.inventory.is_complete, "the runtime doesn't say what runs"),
        ):
            if applies:
                return reason
        return self._reason_to_stay

    def _movable(self) -> list[Pod]:
        pods = (
            each.pod for each in self.tracker.tracked if each.running or self.cluster.cache.latest(each.description)
        )
        rules = self.config.infrastructure
        return [pod for pod in pods if not pod.finished and classify(pod, rules).pod_class is PodClass.MOVABLE]

    def _is_leaving(self, pod: Pod) -> bool:
        return pod.terminating or self.tracker.was_evicted(pod)

    def _is_due(self, pod: Pod) -> bool:
        return pod.uid in self._untried and (self._is_leaving(self.tracker[pod].description) or not self._obstacle())

    def _idle(self, pods: Sequence[Pod]) -> list[Pod]:
        return [self.tracker[pod].pod for pod in pods if self._is_due(pod) and not self.tracker[pod].running]

    def _queue(self) -> list[Tier]:
        return [*self.schedule.waiting(self._is_due), *self.schedule.waiting(lambda pod: not self._is_due(pod))]

    def _begin(self, queue: Sequence[Tier], budget_timeout: float, *, holds_order: bool = True) -> None:
        self._untried -= {stop.pod.uid for stop in queue[0].stops}
        move = partial(self.mover.move, budget_timeout=budget_timeout)
        self.schedule.begin(queue, move, Timetable.pods_end, holds_order=holds_order)

    async def _evict_all(self, movable: Sequence[Pod], deadline: Deadline) -> None:
        schedule = self.schedule
        await self.mover.note_volumes([pod for pod in movable if self._is_due(pod)])
        while any(map(self._is_due, movable)):
            # A pod with nothing running has no turn to wait for, and must not start in the meantime.
            for tier in order(self._idle(movable), self.config):
                self._begin([tier, *self._queue()], 0, holds_order=False)
            if schedule.waiting(self._is_due):
                self._begin(self._queue(), self.config.disruption_budget_timeout)
            if any(map(self._is_due, movable)):
                await schedule.await_turn(self._queue)
            if self._idle(movable):  # kubelet may have restarted it since.
                await self.tracker.refresh()
        await schedule.await_latest_start(self._queue)
        await deadline.until(self._kubelet_has_acted).allows(schedule.finish())
        await schedule.spare(timing.STATUS_WAIT).first_of(self._jobs_reported(movable), self.cluster.lost())
        exited = [run.container for pod in movable for run in self.tracker[pod].told_runs if not run.is_running]
        on_file = exits_on_file(self.machine.cri, exited)
        await deadline.within(timing.LAST_WORD).allows(all_of(self.tracker.all_recorded(), on_file))

    async def _jobs_reported(self, evicted: Sequence[Pod]) -> None:
        """A Job's failure policy goes by the exit codes, which only kubelet can report."""
        cache = self.cluster.cache
        for job in (pod for pod in evicted if pod.controller == "Job" and not self.tracker[pod].running):
            while (latest := cache.latest(job)) and latest.terminating and not latest.finished:
                await cache.pods.changed().wait()
