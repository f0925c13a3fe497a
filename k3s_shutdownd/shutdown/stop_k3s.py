"""Going on without k3s: the cluster hears what kubelet can no longer say, and containerd runs alone."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import Error
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import all_of, now
from k3s_shutdownd.node.interfaces import Mounts
from k3s_shutdownd.plan import timing
from k3s_shutdownd.plan.infrastructure import Layer
from k3s_shutdownd.plan.pod_plan import PodPlan, ServiceExit
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.k3s_process import K3sProcess
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.deletions import Deletions
from k3s_shutdownd.shutdown.pods.kubelet import Kubelet
from k3s_shutdownd.shutdown.pods.schedule import Schedule
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.traffic.endpoints import Traffic
from k3s_shutdownd.shutdown.traffic.hand_overs import HandOvers


@dataclass(frozen=True)
class StopK3s:
    mounts: Mounts
    k3s: K3sProcess
    kubelet: Kubelet
    cluster: Cluster
    deletions: Deletions
    tracker: PodTracker
    planner: Planner
    traffic: Traffic
    hand_overs: HandOvers
    schedule: Schedule
    recorder: Recorder
    background: Tasks

    async def run(self, deadline: Deadline) -> None:
        """What can't be waited for goes on in the background, so a late containerd serves the later tiers."""
        deadline, cluster = deadline.until(Timetable.pods_end), self.cluster
        self.planner.end_evictions("k3s has stopped")
        if cluster.is_reachable and self.planner.facts.leads_controllers:
            await self._patience_for_api(deadline).allows(self._last_words())
        if self.planner.facts.is_only_server:
            cluster.end()
        cluster.keep_lease()
        spare, began = self.schedule.spare(), now()
        for_runtime = deadline.portion(lambda left: timing.for_the_runtime(left, spare.at - began))
        self.background.start(self.mounts.prepare())
        stopping = self.background.start(self.k3s.stop(deadline, self._last_look))
        starting = self.background.start(self._start_runtime_after(stopping))
        await for_runtime.allows(asyncio.wait([stopping]))
        announcing, for_api = cluster.tell(self._announce_and_leave_services()), self._patience_for_api(deadline)
        cluster.tell(self._complete_deletions_after(announcing))
        if not await for_runtime.allows(asyncio.wait([starting])):
            self.recorder.remark("containerd", "it isn't up yet; the pods can't wait any longer")
            self.background.start(self.tracker.refresh())
        # Traffic should leave the residents before they stop, but not at the price of their grace.
        await for_api.allows(asyncio.wait([announcing]))

    def _last_look(self, processes: Sequence[Process]) -> None:
        self.kubelet.adopt_deleted_pods()
        for pod in self.tracker.running:
            self.kubelet.take_over(pod, processes)

    def _patience_for_api(self, deadline: Deadline) -> Deadline:
        is_over = self.cluster.is_going_down and not self.planner.facts.is_only_server
        spare = self.schedule.spare(timeouts.PAUSE if is_over else timeouts.API_PATIENCE)
        return deadline.portion(timing.for_others).until(lambda _: spare.at)

    async def _last_words(self) -> None:
        """The controllers that pass news on to the other nodes stop with us, and on the only server so does the API."""
        cluster = self.cluster
        if self.planner.facts.is_only_server:
            await all_of(self._announce(), self.deletions.complete(), self.hand_overs.conclude(self.tracker.running))
            await cluster.all_told()
        # Last, since kubelet would undo it within 10 s.
        pods = self._leaving_services(ServiceExit.BEFORE_K3S_STOPS)
        await self.traffic.mark_not_ready(
            [pod for pod in pods if pod.object_uid and not cluster.view.shows_deletion(pod)]
        )

    async def _announce(self) -> None:
        cluster = self.cluster
        if not self.planner.plan.defer_not_ready.applies:
            await cluster.announce_not_ready()
        jobs = [pod for pod in self._workloads() if pod.controller == "Job" and not cluster.view.shows_deletion(pod)]
        await all_of(cluster.exclude_from_load_balancers(), *map(cluster.mark_disrupted, jobs))

    async def _announce_and_leave_services(self) -> None:
        await self._announce()
        await self.cluster.mark_all_not_ready(self._leaving_services(ServiceExit.AFTER_K3S_STOPS))

    def _leaving_services(self, moment: ServiceExit) -> list[Pod]:
        return [planned.pod for planned in self._pod_plans() if moment in planned.leaves_services]

    def _pod_plans(self) -> list[PodPlan]:
        return [self.planner.plan[pod] for pod in self.tracker.running]

    def _workloads(self) -> list[Pod]:
        return [planned.pod for planned in self._pod_plans() if planned.layer is Layer.WORKLOAD]

    async def _complete_deletions_after(self, announcing: "asyncio.Task[None]") -> None:
        """While containerd loads. The residents wait for the announcement, so that goes first."""
        await asyncio.wait([announcing])
        await self.deletions.complete()

    async def _start_runtime_after(self, stopping: "asyncio.Task[None]") -> None:
        await asyncio.wait([stopping])
        if self.planner.facts.has_embedded_runtime:
            self.tracker.lose_runtime("containerd is still starting")
            with self.recorder.despite_failure():
                try:
                    await self.k3s.start_runtime_alone()
                except Error as error:
                    self.recorder.remark("containerd", f"can't be started alone: {error}")
        await self.tracker.refresh()  # Only this one is final: kubelet can start nothing more.
        self.tracker.finish_all_that_exited()
