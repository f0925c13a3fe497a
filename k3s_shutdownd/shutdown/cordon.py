"""Keeping new work and traffic away from the node as a shutdown begins, and telling the cluster the rest as it ends."""

import asyncio
from dataclasses import dataclass, replace

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.messages import LastShutdown
from k3s_shutdownd.core.nodes import absences
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.waiting import all_of, within
from k3s_shutdownd.kube.nodes import DAEMON_STATUS
from k3s_shutdownd.node.machine import Machine
from k3s_shutdownd.plan import timing
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.plan.traffic import announced_only_here
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.cluster_shutdown import ClusterShutdown
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.deletions import Deletions
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.traffic.endpoints import Outages
from k3s_shutdownd.shutdown.traffic.hand_overs import HandOvers
from k3s_shutdownd.shutdown.veto import Veto


@dataclass(frozen=True)
class Cordon:
    machine: Machine
    cluster: Cluster
    tracker: PodTracker
    planner: Planner
    cluster_shutdown: ClusterShutdown
    veto: Veto
    recorder: Recorder

    async def run(self, deadline: Deadline) -> None:
        """If the API can't be waited for, the fence goes up whenever it answers."""
        cluster = self.cluster
        patience = deadline.until(Timetable.pods_end).portion(timing.for_others).until(Timetable.api_end)
        self.cluster_shutdown.heed(())
        if await self._api_may_answer():
            cluster.open()
            cordoning = cluster.tell(self._cordon(patience))
            if await patience.first_of(asyncio.wait([cordoning]), cluster.lost()) is None:
                cluster.give_up("no answer in the time that the pods could spare")
        await deadline.until(Timetable.api_end).allows(self.tracker.refresh())
        await self.planner.read_connections(deadline.until(Timetable.pods_end))
        await self.planner.read_images(deadline.until(Timetable.pods_end))
        self.recorder.note_if_it_applies(self.planner.plan.defer_not_ready)
        self.cluster_shutdown.join_when_told()
        if objection := self._objection():
            await self.veto.cast(objection)

    def _objection(self) -> str | None:
        others = self.planner.facts.other_nodes
        if not self.cluster.is_cordoned or others is None:
            return "the other nodes can't be listed" if self.cluster.is_cordoned else "the node can't be cordoned"
        return next(iter(absences(others)), None)

    async def _api_may_answer(self) -> bool:
        machine = self.machine
        if not machine.installation.has_agent:
            self.recorder.remark("API", "k3s runs with --disable-agent, so there is no Node to fence")
        elif machine.installation.node_name is None:
            self.cluster.give_up("k3s has never joined a cluster")
        elif await self._only_server_is_down():
            self.recorder.remark("API", "k3s isn't running, and this is the only server")
        else:
            return True
        self.cluster.end()
        return False

    async def _only_server_is_down(self) -> bool:
        if self.machine.is_only_server:
            with self.recorder.despite_failure():
                return not (await self.machine.systemd.unit_state(self.machine.installation.unit)).main_pid
        return False

    async def _cordon(self, patience: Deadline) -> None:
        cluster, report = self.cluster, self.recorder.report
        await cluster.insist(lambda: cluster.cordon(self.machine.boot_id))
        await all_of(cluster.insist(cluster.list_pods), cluster.learn_servers())
        # After the cordon, so that of two nodes that go down together, one at least sees the other's.
        if not patience.has_passed:
            await self.planner.ask_cluster(patience)
            self.cluster_shutdown.heed(self.planner.facts.other_nodes or ())
        if not self.planner.plan.defer_not_ready.applies:
            await cluster.hold_not_ready()
        if not announced_only_here(self.planner.facts):
            await cluster.exclude_from_load_balancers()
        cluster.view.own_node.restart()
        cluster.post_event("ShutdownStarted", f"Draining for {report.action}; shutdown {report.id}")


@dataclass(frozen=True)
class Finalize:
    cluster: Cluster
    deletions: Deletions
    hand_overs: HandOvers
    outages: Outages
    tracker: PodTracker
    recorder: Recorder

    async def run(self, deadline: Deadline) -> None:
        cluster, deadline = self.cluster, deadline.until(Timetable.finalize_end)
        self.tracker.record_the_rest()  # In case the sweep didn't get that far.
        self.outages.record()
        deadline = deadline.within(timeouts.MOMENT) if cluster.is_going_down else deadline
        # It may be back, and nobody else would withdraw our endpoints.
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
        """Last, so that nothing can make it untrue. The daemon does it after boot, if the API has gone by now."""
        node, report = self.cluster.view.node, self.recorder.report
        if node and node.daemon_status:
            last = LastShutdown.of(replace(report, result=report.result_so_far))
            await self.cluster.annotate(DAEMON_STATUS.patch(replace(node.daemon_status, last=last)))
