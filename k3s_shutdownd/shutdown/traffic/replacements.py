"""k3s is kept up for as long as the cluster, or the pods that stay, need it to hear of a replacement."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.report import Outcome
from k3s_shutdownd.core.workloads import Replacements
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.waiting import all_of, now
from k3s_shutdownd.node.interfaces import Admin
from k3s_shutdownd.plan.traffic import AwaitedService, ready_elsewhere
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
        is_needed = self.planner.plan.awaited_services or any(pod in self.hand_overs for pod in self.tracker.running)
        return None if is_needed else "nothing waits for a replacement"

    async def run(self, _deadline: Deadline) -> None:
        plan, running = self.planner.plan, self.tracker.running
        awaited, patience = plan.awaited_services, self.schedule.slack_with_k3s([plan[pod] for pod in running])
        await all_of(
            *(self.hand_overs.see_through(pod, patience) for pod in running),
            *(self._await_service(each, patience) for each in awaited),
        )
        # Our own kube-proxy has to hear of the last one too.
        if plan.waits_for_traffic and self.tracker.running and self._is_news(awaited):
            await patience.within(timeouts.PROXY_SYNC).reached()

    def _is_news(self, awaited: Sequence[AwaitedService]) -> bool:
        """If a pod left its Services before its eviction, our kube-proxy has heard already."""
        has_left_unseen = any(not self.traffic.has_seen_off(pod) for each in awaited for pod in each.moved)
        return has_left_unseen or any(pod in self.hand_overs for pod in self.tracker.running)

    async def _await_service(self, awaited: AwaitedService, patience: Deadline) -> None:
        def ready() -> int:
            facts = self.planner.facts
            return sum(ready_elsewhere(each, facts) for each in facts.services if str(each) == awaited.name)

        began = (self.hand_overs.began_at(pod) or self.tracker.stop_requested_at(pod) or now() for pod in awaited.moved)
        ends_at = max(began) + patience.timetable.config.hand_over_timeout
        arrival = self.cluster.view.until(lambda: ready() >= awaited.wanted, of_pods=False)
        none_can_come = asyncio.ensure_future(self._none_can_come(awaited.moved[0]))
        endings = arrival, none_can_come, self.cluster.going_down.wait(), self.cluster.lost()
        ending = await patience.until(lambda _: ends_at).first_of(*endings)
        is_unwanted = ending == 1 and not none_can_come.result().wanted
        if not (ready() or self.cluster.is_going_down or is_unwanted):
            self.recorder.remark(f"Service {awaited.name}", "it has no ready endpoint as k3s stops", Outcome.DEGRADED)

    async def _none_can_come(self, pod: Pod) -> Replacements:
        while True:
            await asyncio.sleep(timeouts.MOMENT)
            with contextlib.suppress(ApiError):
                found = await self.admin.replacements(pod) if self.admin else Replacements()
                if found.refusal or not found.wanted:
                    return found
