"""Setting replacements off, and steering traffic away from the node."""

from dataclasses import dataclass

from k3s_shutdownd.host.waiting import Tasks, within
from k3s_shutdownd.model import timing
from k3s_shutdownd.model.infrastructure import is_service_lb
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.model.timing import Timetable
from k3s_shutdownd.model.withdrawals import announced_only_here
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.deadline import Deadline
from k3s_shutdownd.shutdown.hand_overs import HandOvers
from k3s_shutdownd.shutdown.k3s_process import K3sProcess
from k3s_shutdownd.shutdown.outages import Outages
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.schedule import Schedule
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.traffic import Traffic


@dataclass(frozen=True)
class BeginHandOvers:
    k3s: K3sProcess
    cluster: Cluster
    planner: Planner
    traffic: Traffic
    hand_overs: HandOvers
    outages: Outages
    schedule: Schedule
    recorder: Recorder
    background: Tasks

    async def nobody_would_notice(self) -> str | None:
        situation = self.planner.situation
        if situation.is_cluster_going_down:
            return "the whole cluster is going down"
        if self.cluster.was_lost or not self.cluster.is_cordoned:
            return "the node isn't fenced"
        return None if situation.nodes_up else "no other node is known to be up"

    async def run(self, deadline: Deadline) -> None:
        if deadline.until(Timetable.last_eviction).has_passed or not await self.k3s.with_kubelet():
            self.planner.end_evictions("no pod can be evicted now")
        else:
            await self.planner.ask_budgets(self.schedule.spare(timing.LOOKUP).until(Timetable.last_eviction))
        plan = self.planner.plan
        for forecast in (each for each in plan.forecasts if not each.stays_up):
            self.recorder.remark(f"Service {forecast.service}", f"down for a time, since {forecast}")
        for stop in plan.stops.values():
            if is_service_lb(stop.pod):
                self.background.start(self._keep_withdrawn(stop.pod))
        has_services = any(each.selector for each in self.traffic.situation.services)
        if has_services and deadline.timetable.config.hand_over_timeout:
            self.traffic.follow()
            self.background.start(self.outages.watch())
            self.background.start(self._exclude_once_announced_elsewhere())
        patience = self.schedule.spare(timing.API_PATIENCE).until(Timetable.api_end)
        await patience.allows(self.hand_overs.begin(list(plan.stops.values()), deadline))

    async def _keep_withdrawn(self, pod: Pod) -> None:
        """ServiceLB goes by nothing else. The pod forwards all the same, to clients that are slow to hear of it."""
        cache = self.cluster.cache

        def is_ready() -> bool:
            return bool((latest := cache.latest(pod)) and latest.ready)

        while self.cluster.is_reachable:
            await cache.pods.until(is_ready)
            await self.cluster.withdraw(pod)
            await within(timing.LAST_TRY, cache.pods.until(lambda: not is_ready()))

    async def _exclude_once_announced_elsewhere(self) -> None:
        await self.traffic.until(lambda situation: not announced_only_here(situation))
        await self.cluster.exclude_from_load_balancers()
