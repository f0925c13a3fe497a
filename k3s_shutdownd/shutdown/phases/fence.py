"""Keeping new work and traffic away from the node."""

import asyncio
from dataclasses import dataclass

from k3s_shutdownd.host.waiting import all_of
from k3s_shutdownd.model import timing
from k3s_shutdownd.model.absences import absences
from k3s_shutdownd.model.timing import Timetable
from k3s_shutdownd.model.withdrawals import announced_only_here
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.convoy import Convoy
from k3s_shutdownd.shutdown.deadline import Deadline
from k3s_shutdownd.shutdown.machine import Machine
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.veto import Veto


@dataclass(frozen=True)
class Fence:
    machine: Machine
    cluster: Cluster
    tracker: PodTracker
    planner: Planner
    convoy: Convoy
    veto: Veto
    recorder: Recorder

    async def run(self, deadline: Deadline) -> None:
        """If the API can't be waited for, the fence goes up whenever it answers."""
        cluster = self.cluster
        patience = deadline.until(Timetable.pods_end).portion(timing.for_others).until(Timetable.api_end)
        self.convoy.heed(())
        if await self._api_may_answer():
            cluster.open()
            fencing = cluster.tell(self._fence(patience))
            if await patience.first_of(asyncio.wait([fencing]), cluster.lost()) is None:
                cluster.give_up("no answer in the time that the pods could spare")
        await deadline.until(Timetable.api_end).allows(self.tracker.refresh())
        await self.planner.read_connections(deadline.until(Timetable.pods_end))
        await self.planner.read_images(deadline.until(Timetable.pods_end))
        self.recorder.note_if_it_applies(self.planner.plan.defer_not_ready)
        self.convoy.join_when_told()
        if objection := self._objection():
            await self.veto.cast(objection)

    def _objection(self) -> str | None:
        others = self.planner.situation.other_nodes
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

    async def _fence(self, patience: Deadline) -> None:
        cluster, report = self.cluster, self.recorder.report
        await cluster.insist(lambda: cluster.cordon(self.machine.boot_id))
        await all_of(cluster.insist(cluster.list_pods), cluster.learn_servers())
        # After the cordon, so that of two nodes that go down together, one at least sees the other's.
        if not patience.has_passed:
            await self.planner.ask_cluster(patience)
            self.convoy.heed(self.planner.situation.other_nodes or ())
        if not self.planner.plan.defer_not_ready.applies:
            await cluster.hold_not_ready()
        if not announced_only_here(self.planner.situation):
            await cluster.exclude_from_load_balancers()
        cluster.cache.nodes.restart()
        cluster.post_event("ShutdownStarted", f"Draining for {report.action}; shutdown {report.id}")
