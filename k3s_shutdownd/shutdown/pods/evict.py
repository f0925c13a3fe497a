"""This module moves pods away through the API, tier after tier, while kubelet does the stopping."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import all_of, now, within
from k3s_shutdownd.node.interfaces import Cri, Mounts
from k3s_shutdownd.plan.tiers import Tier, order
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.budgets import Budgets
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.cluster_shutdown import ClusterShutdown
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.deletions import Deletions
from k3s_shutdownd.shutdown.pods.eviction import PodMover
from k3s_shutdownd.shutdown.pods.in_place import exits_on_file
from k3s_shutdownd.shutdown.pods.schedule import Schedule, StopWindow
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.stop_k3s import K3sProcess
from k3s_shutdownd.shutdown.traffic.hand_overs import HandOvers


class Outage:
    """This follows whether the two things that an eviction needs are there: the API, and kubelet."""

    def __init__(self, cluster: Cluster, k3s: K3sProcess, kubelet: Process) -> None:
        self.began_at, self.ended_at = -math.inf, -math.inf
        self.kubelet_has_exited, self.kubelet_runs = asyncio.Event(), asyncio.Event()
        self.kubelet_runs.set()
        self._cluster, self._k3s, self._kubelet = cluster, k3s, kubelet
        self._is_catching_up = False

    @property
    def cause(self) -> str | None:
        if self.kubelet_has_exited.is_set():
            return "k3s has exited"
        return "the API is out of reach" if self._is_catching_up or not self._cluster.is_reachable else None

    async def over(self) -> None:
        while self.cause:  # noqa: ASYNC110 - it has several sources
            await asyncio.sleep(timeouts.GLANCE)

    async def follow_kubelet(self) -> None:
        while True:
            await self._k3s.processes.exited([self._kubelet])
            self.began_at = self.began_at if self.cause else now()
            self.kubelet_runs.clear()
            self.kubelet_has_exited.set()
            self._kubelet = await _next_kubelet(self._k3s, self._kubelet)
            self.ended_at = now()
            self.kubelet_has_exited.clear()
            self.kubelet_runs.set()

    async def follow_api(self) -> None:
        view = self._cluster.view
        while True:
            await self._cluster.lost()
            self._is_catching_up, self.began_at = True, max(self.began_at, self._cluster.lost_at)
            await self._cluster.regained()
            # The plan must go by what has happened meanwhile.
            view.list_again()
            await within(timeouts.CALL, view.until_fresh())
            self._is_catching_up, self.ended_at = False, now()


@dataclass
class Evict:
    k3s: K3sProcess
    cri: Cri
    mounts: Mounts
    cluster: Cluster
    tracker: PodTracker
    planner: Planner
    schedule: Schedule
    hand_overs: HandOvers
    cluster_shutdown: ClusterShutdown
    budgets: Budgets
    mover: PodMover
    deletions: Deletions
    recorder: Recorder
    _outage: Outage = field(init=False)
    _untried: set[str] = field(default_factory=set)

    async def nothing_to_evict(self) -> str | None:
        """Pods that kubelet is stopping already are waited for in any case."""
        kubelet = await self.k3s.with_kubelet() or await self._await_restart()
        self.planner.note_kubelet(runs=kubelet is not None)
        plan = self.planner.plan
        if plan.obstacle:
            await self.budgets.go_on_unasked(plan.obstacle)
        else:
            self.recorder.note_if_it_applies(plan.stop_in_place)
        if kubelet and any(plan.pod_plans[pod.uid].is_evicted for pod in self._present()):
            self._outage = Outage(self.cluster, self.k3s, kubelet)
            return None
        reason = plan.stop_in_place.reason if plan.stop_in_place.applies else "no pod is to be evicted"
        self.planner.end_evictions(plan.obstacle or reason)
        return plan.obstacle or reason

    async def run(self, deadline: Deadline) -> None:
        # The list is made once, so no controller can keep us evicting.
        deadline, pods, watchers = deadline.until(self._end), self._present(), Tasks(self.recorder.record_failure)
        self._untried = {pod.uid for pod in pods}
        try:
            watchers.keep_running(self._outage.follow_api)
            watchers.keep_running(self._outage.follow_kubelet)
            watchers.keep_running(partial(self.deletions.keep_up_with_evictions, lambda: self.mover.last_request))
            if await deadline.first_of(self._evict_all(pods, deadline), self._k3s_stays_away()) == 1:
                self.planner.note_kubelet(runs=False)
                self.recorder.remark("k3s", "it exited during the evictions; the remaining pods stop in place")
            if obstacle := self.planner.plan.obstacle:
                await self.budgets.go_on_unasked(obstacle)
            self.planner.end_evictions(obstacle or "the evictions ended without it")
        finally:
            watchers.cancel()
            self.schedule.close()
            self.mover.close()

    @property
    def resumed_at(self) -> float:
        return self._outage.ended_at

    async def may_go(self, window: StopWindow) -> bool:
        """Goes by the plan as it is now, since the cluster may have changed while the pod waited."""
        pod = window.planned.pod
        await self._ride_out_outage(window)
        await self.hand_overs.see_through(pod, window.wait_for_traffic().until(Timetable.last_hand_over))
        await self.planner.look_into_empty_dirs([pod])
        await self._ride_out_outage(window)
        return self.cluster.view.shows_deletion(pod) or self.planner.plan.pod_plans[pod.uid].is_evicted

    def note_refusal(self, pod: Pod) -> None:
        self.planner.note_refusal(pod)

    async def _await_restart(self) -> Process | None:
        """Waits for the restart of a k3s that has exited since the facts were gathered."""
        patience = self.budgets.patience(self.schedule.spare(self.planner.plan.outage_wait))
        if patience.has_passed:
            return None
        self.recorder.say_waiting("k3s has exited, and the evictions begin once it is back", patience)
        restart = asyncio.ensure_future(_next_kubelet(self.k3s, None))
        has_restarted = await patience.allows(restart)
        self.recorder.stop_waiting()
        return restart.result() if has_restarted else None

    async def _ride_out_outage(self, window: StopWindow) -> None:
        if self._outage.cause is None or self.planner.plan.obstacle:
            return
        slack = window.wait(lambda allowance: allowance.outage_wait).until(Timetable.last_eviction)
        if not await self._patience_with_outage(slack).allows(self._outage.over()) and (cause := self._outage.cause):
            await self.budgets.go_on_unasked(cause)
            self.planner.end_evictions(cause)
        self.recorder.stop_waiting()

    async def _k3s_stays_away(self) -> None:
        """If k3s stays away, we have to take over the pods that its kubelet was stopping."""
        outage = self._outage
        while await outage.kubelet_has_exited.wait():
            if not await self._patience_with_outage(self.schedule.spare()).allows(outage.kubelet_runs.wait()):
                return await self.budgets.go_on_unasked("k3s has exited")
            self.recorder.stop_waiting()
        return None

    def _patience_with_outage(self, slack: Deadline) -> Deadline:
        ends_at = max(self._outage.began_at, self.cluster.lost_at) + self.planner.plan.outage_wait
        patience = self.budgets.patience(slack.until(lambda _: ends_at))
        if not patience.has_passed:
            self.recorder.say_waiting(f"{self._outage.cause}, and the evictions go on once it is back", patience)
        return patience

    def _end(self, timetable: Timetable) -> float:
        """Once a pod is evicted, only kubelet can give it its hook, even if the deadline is shortened then."""
        return max(timetable.api_end(), min(self._kubelet_has_acted(timetable), timetable.pods_end_with_k3s()))

    def _kubelet_has_acted(self, timetable: Timetable) -> float:
        return self.mover.last_request + timetable.kubelet_lag

    def _present(self) -> list[Pod]:
        present = (each for each in self.tracker.tracked if each.running or self.cluster.view.latest(each.description))
        return [pod for each in present if not (pod := each.pod).finished]

    def _is_leaving(self, pod: Pod) -> bool:
        return pod.terminating or self.tracker.was_evicted(pod)

    def _is_due(self, pod: Pod) -> bool:
        return pod.uid in self._untried and self.planner.plan.pod_plans[pod.uid].is_evicted

    def _idle(self, pods: Sequence[Pod]) -> list[Pod]:
        return [self.tracker[pod].pod for pod in pods if self._is_due(pod) and not self.tracker[pod].running]

    def _queue(self) -> list[Tier]:
        return [*self.schedule.waiting(self._is_due), *self.schedule.waiting(lambda pod: not self._is_due(pod))]

    def _begin(self, queue: Sequence[Tier], *, holds_order: bool = True) -> None:
        self._untried -= {planned.pod.uid for planned in queue[0].pod_plans}
        self.schedule.begin(queue, self._move, Timetable.pods_end, holds_order=holds_order)

    async def _move(self, window: StopWindow) -> None:
        pod = window.planned.pod
        await self.cluster_shutdown.outlive_clients(window)
        if (volume := window.planned.exports) and not await self._is_unmounted_in_time(volume, window):
            self.planner.keep(pod, "its volume is still mounted here")
        await self.mover.move(window, self)
        planned = self.planner.plan.pod_plans[pod.uid]
        if not self._is_leaving(pod) and self.cluster.is_reachable:
            self.planner.keep(pod, "the API won't delete it" if planned.is_evicted else planned.classification.reason)

    async def _is_unmounted_in_time(self, handle: str, window: StopWindow) -> bool:
        """kubelet unmounts a volume some time after its last user has exited, and that needs the volume's server."""
        volumes = [volume for volume in self.planner.facts.volumes.values() if volume.handle == handle]
        patience = window.wait(lambda allowance: allowance.unmount_wait)
        while any(volume.is_meant_by(mount.path) for mount in self.mounts.table() for volume in volumes):
            if patience.has_passed:
                return False
            await patience.within(timeouts.POLL).reached()
        return True

    async def _evict_all(self, pods: Sequence[Pod], deadline: Deadline) -> None:
        schedule = self.schedule
        while any(map(self._is_due, pods)):
            await self.mover.note_volumes([pod for pod in pods if self._is_due(pod)])
            # A pod with nothing running has no turn to wait for, and must not start in the meantime.
            for tier in order(self.planner.plan[pod] for pod in self._idle(pods)):
                self._begin([tier, *self._queue()], holds_order=False)
            if schedule.waiting(self._is_due):
                self._begin(self._queue())
            if any(map(self._is_due, pods)):
                await schedule.await_turn(self._queue)
            if self._idle(pods):  # kubelet may have restarted it since.
                await self.tracker.refresh()
        await schedule.await_latest_start(self._queue)
        await deadline.until(self._kubelet_has_acted).allows(schedule.finish())
        evicted = list(filter(self._is_leaving, pods))
        await schedule.spare(timeouts.CALL).first_of(self._jobs_reported(evicted), self.cluster.lost())
        exited = [run.container for pod in evicted for run in self.tracker[pod].stopped_runs if not run.is_running]
        on_file = exits_on_file(self.cri, exited)
        await deadline.within(timeouts.PAUSE).allows(all_of(self.tracker.all_recorded(), on_file))

    async def _jobs_reported(self, evicted: Sequence[Pod]) -> None:
        """A Job's failure policy goes by the exit codes, which only kubelet can report."""
        view = self.cluster.view
        for job in (pod for pod in evicted if pod.controller == "Job" and not self.tracker[pod].running):
            while (latest := view.latest(job)) and latest.terminating and not latest.finished:
                await view.pods.changed().wait()


async def _next_kubelet(k3s: K3sProcess, last: Process | None) -> Process:
    while (kubelet := await k3s.with_kubelet()) is None or kubelet == last:  # noqa: ASYNC110 - nobody tells us
        await asyncio.sleep(timeouts.PAUSE)
    return kubelet
