"""Moving pods away through the API, tier after tier, while kubelet does the stopping."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.waiting import all_of
from k3s_shutdownd.node.machine import Machine
from k3s_shutdownd.plan.pod_plan import Action
from k3s_shutdownd.plan.tiers import Tier, order
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.cluster_shutdown import ClusterShutdown
from k3s_shutdownd.shutdown.k3s_process import K3sProcess
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.eviction import PodMover
from k3s_shutdownd.shutdown.pods.sandboxes import exits_on_file
from k3s_shutdownd.shutdown.pods.schedule import Schedule, StopWindow
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.traffic.hand_overs import HandOvers


@dataclass
class Evict:
    machine: Machine
    k3s: K3sProcess
    cluster: Cluster
    tracker: PodTracker
    planner: Planner
    schedule: Schedule
    hand_overs: HandOvers
    cluster_shutdown: ClusterShutdown
    mover: PodMover
    recorder: Recorder
    deadline: Deadline
    _kubelet: Process | None = None
    _untried: set[str] = field(default_factory=set)

    async def nothing_to_evict(self) -> str | None:
        """Pods that kubelet is stopping already are waited for in any case."""
        self._kubelet = await self.k3s.with_kubelet()
        plan, obstacle = self.planner.plan, self._obstacle()
        if not obstacle:
            self.recorder.note_if_it_applies(plan.stop_in_place)
        if self._kubelet and any(self._is_leaving(pod) or not obstacle for pod in self._to_evict()):
            return None
        reason = obstacle or (plan.stop_in_place.reason if plan.stop_in_place.applies else "no pod is to be evicted")
        self.planner.end_evictions(reason)
        return reason

    async def run(self, deadline: Deadline) -> None:
        assert self._kubelet
        deadline, pods = deadline.until(self._end), self._to_evict()
        # The list is made once, so no controller can keep us evicting.
        self._untried = {pod.uid for pod in pods}
        try:
            k3s_exits = self.machine.processes.exited([self._kubelet])
            if await deadline.first_of(self._evict_all(pods, deadline), k3s_exits) == 1:
                self.recorder.remark("k3s", "it exited during the evictions; the remaining pods stop in place")
        finally:
            self.planner.end_evictions(self._obstacle() or "the evictions ended without it")
            self.schedule.close()
            self.mover.close()

    def _end(self, timetable: Timetable) -> float:
        """Once a pod is evicted, only kubelet can give it its hook, even if the deadline is shortened then."""
        return max(timetable.api_end(), min(self._kubelet_has_acted(timetable), timetable.pods_end_with_k3s()))

    def _kubelet_has_acted(self, timetable: Timetable) -> float:
        return self.mover.last_request + timetable.kubelet_lag

    def _obstacle(self) -> str | None:
        for applies, reason in (
            (self._kubelet is None, "k3s isn't running, so kubelet would stop nothing"),
            (self.cluster.was_lost, "the API is out of reach"),
            (not self.cluster.is_cordoned, "the node isn't cordoned, so the pods could come straight back"),
            (self.deadline.until(Timetable.last_eviction).has_passed, "the time is needed to stop the pods in place"),
            (not self.tracker.inventory.is_complete, "the runtime doesn't say what runs"),
        ):
            if applies:
                return reason
        return None

    def _to_evict(self) -> list[Pod]:
        present = (each for each in self.tracker.tracked if each.running or self.cluster.view.latest(each.description))
        return [pod for each in present if not (pod := each.pod).finished and self._is_to_be_evicted(pod)]

    def _is_to_be_evicted(self, pod: Pod) -> bool:
        return self.planner.plan.pod_plans[pod.uid].is_evicted

    def _is_leaving(self, pod: Pod) -> bool:
        return pod.terminating or self.tracker.was_evicted(pod)

    def _is_due(self, pod: Pod) -> bool:
        if pod.uid not in self._untried:
            return False
        return self._is_leaving(self.tracker[pod].description) or (self._is_to_be_evicted(pod) and not self._obstacle())

    def _idle(self, pods: Sequence[Pod]) -> list[Pod]:
        return [self.tracker[pod].pod for pod in pods if self._is_due(pod) and not self.tracker[pod].running]

    def _queue(self) -> list[Tier]:
        return [*self.schedule.waiting(self._is_due), *self.schedule.waiting(lambda pod: not self._is_due(pod))]

    def _begin(self, queue: Sequence[Tier], budget_timeout: float, *, holds_order: bool = True) -> None:
        self._untried -= {planned.pod.uid for planned in queue[0].pod_plans}
        move = partial(self._move, budget_timeout=budget_timeout)
        self.schedule.begin(queue, move, Timetable.pods_end, holds_order=holds_order)

    async def _move(self, window: StopWindow, budget_timeout: float) -> None:
        pod = window.planned.pod
        if not self._is_leaving(pod):
            await self.hand_overs.see_through(pod, window.wait_for_traffic().until(Timetable.last_hand_over))
        if (
            pod in self.hand_overs
            and not self._is_leaving(pod)
            and (reason := self._obstacle() or self._why_it_stays(pod))
        ):
            return self.planner.keep(pod, reason)
        await self.cluster_shutdown.outlive_clients(window)
        await self.mover.move(window, budget_timeout, is_called_off=partial(self._stays_after_all, pod))
        if not self._is_leaving(pod) and self.cluster.is_reachable:
            self.planner.keep(pod, self._why_it_stays(pod) or "the API won't delete it")
        return None

    async def _stays_after_all(self, pod: Pod) -> bool:
        await self.planner.look_into_empty_dirs([pod])
        return self._why_it_stays(pod) is not None

    def _why_it_stays(self, pod: Pod) -> str | None:
        """By the plan as it is now, since the other nodes may have changed while the pod waited."""
        planned = self.planner.plan[pod]
        if self.cluster.view.shows_deletion(pod):
            return None
        if planned.action is Action.HAND_OVER and pod not in self.hand_overs:
            return "it is too late to begin its hand-over"
        return None if planned.is_evicted else planned.classification.reason

    async def _evict_all(self, pods: Sequence[Pod], deadline: Deadline) -> None:
        schedule = self.schedule
        await self.mover.note_volumes([pod for pod in pods if self._is_due(pod)])
        while any(map(self._is_due, pods)):
            # A pod with nothing running has no turn to wait for, and must not start in the meantime.
            for tier in order(self.planner.plan[pod] for pod in self._idle(pods)):
                self._begin([tier, *self._queue()], 0, holds_order=False)
            if schedule.waiting(self._is_due):
                self._begin(self._queue(), deadline.timetable.config.disruption_budget_timeout)
            if any(map(self._is_due, pods)):
                await schedule.await_turn(self._queue)
            if self._idle(pods):  # kubelet may have restarted it since.
                await self.tracker.refresh()
        await schedule.await_latest_start(self._queue)
        await deadline.until(self._kubelet_has_acted).allows(schedule.finish())
        await schedule.spare(timeouts.CALL).first_of(self._jobs_reported(pods), self.cluster.lost())
        exited = [run.container for pod in pods for run in self.tracker[pod].stopped_runs if not run.is_running]
        on_file = exits_on_file(self.machine.cri, exited)
        await deadline.within(timeouts.PAUSE).allows(all_of(self.tracker.all_recorded(), on_file))

    async def _jobs_reported(self, evicted: Sequence[Pod]) -> None:
        """A Job's failure policy goes by the exit codes, which only kubelet can report."""
        view = self.cluster.view
        for job in (pod for pod in evicted if pod.controller == "Job" and not self.tracker[pod].running):
            while (latest := view.latest(job)) and latest.terminating and not latest.finished:
                await view.pods.changed().wait()
