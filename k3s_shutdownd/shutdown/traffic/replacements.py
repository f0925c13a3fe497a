"""Keeping k3s up for as long as the cluster, or the pods that stay, need it to hear of a replacement."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.report import Outcome
from k3s_shutdownd.core.services import Service
from k3s_shutdownd.core.workloads import Replacements
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.waiting import all_of, now
from k3s_shutdownd.node.interfaces import Admin
from k3s_shutdownd.plan import timing
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.infrastructure import is_cluster_dns
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.schedule import Schedule
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.traffic.endpoints import Traffic
from k3s_shutdownd.shutdown.traffic.hand_overs import HandOvers


@dataclass(frozen=True)
class AwaitReplacements:
    admin: Admin | None
    cluster: Cluster
    tracker: PodTracker
    planner: Planner
    traffic: Traffic
    hand_overs: HandOvers
    schedule: Schedule
    recorder: Recorder

    async def none_is_needed(self) -> str | None:
        if self.traffic.is_followed and (self._awaited() or any(p in self.hand_overs for p in self.tracker.running)):
            return None
        return "nothing waits for a replacement"

    async def run(self, deadline: Deadline) -> None:
        plan, awaited = self.planner.plan, self._awaited()
        grace = max((plan[pod].grace for pod in self.tracker.running), default=0)
        spare = deadline.until(Timetable.pods_end_with_k3s).portion(lambda left: timing.for_traffic(left, left, grace))
        patience = self.schedule.spare(deadline.timetable.config.hand_over_timeout).until(Timetable.api_end)
        patience = patience.until(lambda _: spare.at)
        await all_of(
            *(self.hand_overs.see_through(pod, patience) for pod in self.tracker.running),
            *(self._await_service(service, moved, patience) for service, moved in awaited),
        )
        if self.tracker.running and self._is_news(awaited):  # Our own kube-proxy has to hear of the last one too.
            await patience.within(timeouts.PROXY_SYNC).reached()

    def _is_news(self, awaited: Sequence[tuple[Service, list[Pod]]]) -> bool:
        """A pod that left its Services before its eviction has seen to that."""
        return any(not self.traffic.has_seen_off(pod) for _, moved in awaited for pod in moved) or any(
            pod in self.hand_overs for pod in self.tracker.running
        )

    def _awaited(self) -> list[tuple[Service, list[Pod]]]:
        """Each Service, as it was, with those of its endpoints that have been evicted to run elsewhere."""
        planned, found = self.planner.facts, []
        notices = (each.stop_request for each in self.tracker.tracked if each.stop_request)
        moved = [
            each.planned.pod
            for each in notices
            if each.planned.could_move and self.tracker.was_evicted(each.planned.pod)
        ]
        for service in planned.services:
            own = [pod for pod in moved if pod.object_uid in service.ready_pods]
            if own and (planned.leads_controllers or (self.tracker.running and is_cluster_dns(own[0]))):
                found.append((service, own))
        return found

    async def _await_service(self, before: Service, moved: Sequence[Pod], patience: Deadline) -> None:
        planned, timeout = self.planner.facts, patience.timetable.config.hand_over_timeout
        # Where the controllers go on without us, one is enough.
        wanted = _ready_elsewhere(before, planned) + len(moved) if planned.leads_controllers else 1

        def ready(facts: Facts) -> int:
            return sum(_ready_elsewhere(each, facts) for each in facts.services if str(each) == str(before))

        since = max(self.hand_overs.began_at(pod) or self.tracker.stop_requested_at(pod) or now() for pod in moved)
        going = self.cluster.going_down.wait()
        arrival = self.traffic.until(lambda facts: ready(facts) >= wanted)
        none_can_come = asyncio.ensure_future(self._none_can_come(moved[0]))
        ending = await patience.until(lambda _: since + timeout).first_of(arrival, none_can_come, going)
        is_unwanted = ending == 1 and not none_can_come.result().wanted
        if not (ready(self.traffic.facts) or self.cluster.is_going_down or is_unwanted):
            self.recorder.remark(f"Service {before}", "it has no ready endpoint as k3s stops", Outcome.DEGRADED)

    async def _none_can_come(self, pod: Pod) -> Replacements:
        while True:
            await asyncio.sleep(timeouts.MOMENT)
            with contextlib.suppress(ApiError):
                found = await self.admin.replacements(pod) if self.admin else Replacements()
                if found.refusal or not found.wanted:
                    return found


def _ready_elsewhere(service: Service, facts: Facts) -> int:
    return len({each.pod for each in service.endpoints if each.ready and each.node in facts.nodes_in_service})
