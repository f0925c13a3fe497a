"""A shutdown begins by keeping new work and traffic away from the node, and ends by telling the cluster the rest."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.installation import Installation
from k3s_shutdownd.core.messages import LastShutdown
from k3s_shutdownd.core.report import Outcome
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.waiting import all_of, within
from k3s_shutdownd.kube.nodes import DAEMON_STATUS
from k3s_shutdownd.plan import timing
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.cluster_shutdown import ClusterShutdown
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.deletions import Deletions
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.ready_pods import ReadyPods
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.stop_k3s import K3sProcess
from k3s_shutdownd.shutdown.sweep import Sweep
from k3s_shutdownd.shutdown.traffic.endpoints import Outages
from k3s_shutdownd.shutdown.traffic.hand_overs import HandOvers


@dataclass(frozen=True)
class Cordon:
    installation: Installation
    boot_id: str
    k3s: K3sProcess
    cluster: Cluster
    tracker: PodTracker
    planner: Planner
    cluster_shutdown: ClusterShutdown
    ready_pods: ReadyPods
    recorder: Recorder

    async def run(self, deadline: Deadline) -> None:
        await self._cordon_and_plan(deadline, then=self._hold_not_ready)
        self.recorder.note_if_it_applies(self.planner.plan.defer_not_ready)

    async def leaving_it_ready(self, deadline: Deadline) -> None:
        """Use it for a drain that may last long, or be refused.

        Ready=False starts the clock after which pods are deleted.
        """
        await self._cordon_and_plan(deadline, then=None)

    async def mark_not_ready(self, deadline: Deadline) -> None:
        await self._wait_for(self.cluster.tell(self._hold_not_ready()), _patience(deadline))
        self.recorder.note_if_it_applies(self.planner.plan.defer_not_ready)

    async def _cordon_and_plan(self, deadline: Deadline, then: Callable[[], Awaitable[None]] | None) -> None:
        """If the API can't be waited for, it is told all this whenever it answers."""
        cluster, patience, cordoning = self.cluster, _patience(deadline), None
        # No pod can be stopped without the inventory, so it doesn't wait for the API.
        self.tracker.take_head_start()
        self.cluster_shutdown.heed_announcement()
        if await self._api_may_answer():
            cluster.open()
            cordoning = cluster.tell(self._cordon())
            await self._wait_for(cordoning, patience)
        self.ready_pods.note()
        # This follows the cordon, so that of two nodes that go down together, one at least sees the other's.
        await self.planner.gather(patience, deadline)
        self.cluster_shutdown.heed_announcement()
        if cordoning:
            await self._wait_for(cluster.tell(self._announce(cordoning, then)), _patience(deadline))
        self.cluster_shutdown.join_when_told()

    async def _wait_for(self, telling: "asyncio.Task[None]", patience: Deadline) -> None:
        if not patience.has_passed and await patience.first_of(asyncio.wait([telling]), self.cluster.lost()) is None:
            self.cluster.give_up("no answer in the time that the pods could spare")

    async def _api_may_answer(self) -> bool:
        if not self.installation.has_agent:
            self.recorder.remark("API", "k3s runs with --disable-agent, so there is no Node to cordon")
        elif self.installation.node_name is None:
            self.cluster.give_up("k3s has never joined a cluster")
        elif await self._only_server_is_down():
            self.recorder.remark("API", "k3s isn't running, and this is the only server")
        else:
            return True
        self.cluster.end()
        return False

    async def _only_server_is_down(self) -> bool:
        if self.planner.facts.is_only_server:
            with self.recorder.despite_failure():
                return not (await self.k3s.state()).main_pid
        return False

    async def _cordon(self) -> None:
        await self.cluster.insist(lambda: self.cluster.cordon(self.boot_id))
        await self.cluster.insist(self.cluster.list_pods)

    async def _announce(self, cordoning: "asyncio.Task[None]", first: Callable[[], Awaitable[None]] | None) -> None:
        cluster, report = self.cluster, self.recorder.report
        await asyncio.wait([cordoning])
        if first:
            await first()
        if self.planner.plan.leaves_load_balancers:
            await cluster.exclude_from_load_balancers()
        cluster.post_event("ShutdownStarted", f"{report.opening}; report {report.id}")

    async def _hold_not_ready(self) -> None:
        if not self.planner.plan.defer_not_ready.applies:
            await self.cluster.hold_not_ready()


def _patience(deadline: Deadline) -> Deadline:
    return deadline.until(Timetable.pods_end).portion(timing.for_others).until(Timetable.api_end)


@dataclass(frozen=True)
class Finalize:
    cluster: Cluster
    deletions: Deletions
    hand_overs: HandOvers
    outages: Outages
    tracker: PodTracker
    sweep: Sweep
    recorder: Recorder

    async def run(self, deadline: Deadline) -> None:
        cluster, deadline = self.cluster, deadline.until(Timetable.finalize_end)
        # The clean-up may not have got that far.
        self.tracker.record_the_rest(if_running=Outcome.FAILED)
        self.sweep.record_the_rest()
        self.outages.record()
        deadline = deadline.within(timeouts.MOMENT) if cluster.is_going_down else deadline
        # It may be back, and nobody else would mark our pods not ready.
        await deadline.portion(timing.for_others).within(timeouts.MOMENT).allows(cluster.try_again())
        in_time = not cluster.is_reachable or await deadline.allows(self._tell_the_rest())
        # An API that holds up only some deletions is not out of reach.
        if not (self.deletions.record_the_rest() or in_time):
            cluster.give_up("time ran out before it had heard everything")
        if cluster.is_reachable:
            await deadline.allows(self._publish_result())

    async def _tell_the_rest(self) -> None:
        cluster = self.cluster
        if not await within(timeouts.API_PATIENCE, cluster.all_told()) and not self.deletions.is_held_up:
            cluster.give_up("it didn't take what it was told")
        await cluster.announce_not_ready()
        deletions = [] if self.deletions.is_held_up else [self.deletions.complete()]
        await all_of(cluster.mark_all_not_ready(list(cluster.view.pods.items.values())), *deletions)
        await all_of(cluster.exclude_from_load_balancers(), self.hand_overs.conclude())

    async def _publish_result(self) -> None:
        """This comes last, so that nothing can make it untrue.

        The daemon does it after boot, if the API has gone by now.
        """
        node, report = self.cluster.view.node, self.recorder.report
        if node and node.daemon_status:
            last = LastShutdown.of(replace(report, result=report.result_so_far))
            await self.cluster.annotate(DAEMON_STATUS.patch(replace(node.daemon_status, last=last)))
