"""When the whole cluster goes down, this node tells the others, and its pods outlive their clients there."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import Error
from k3s_shutdownd.core.messages import ClusterShutdownStatus
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import all_of, forever, now
from k3s_shutdownd.kube.nodes import CLUSTER_SHUTDOWN
from k3s_shutdownd.node.interfaces import Processes
from k3s_shutdownd.plan.cluster_shutdown import OtherNodes, Sockets, peers_of, status_of
from k3s_shutdownd.plan.infrastructure import Layer
from k3s_shutdownd.plan.pod_plan import PodPlan
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.schedule import Schedule, StopWindow
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder


class ClusterShutdown:
    def __init__(
        self, processes: Processes, cluster: Cluster, tracker: PodTracker, planner: Planner, recorder: Recorder
    ) -> None:
        self._processes, self._cluster, self._tracker, self._planner = processes, cluster, tracker, planner
        self._recorder, self._tasks = recorder, Tasks(recorder.record_failure)
        self._joining: asyncio.Task[None] | None = None
        self._own, self._has_published = ClusterShutdownStatus(), asyncio.Event()
        self._reading: tuple[float, asyncio.Task[Sockets | None]] | None = None
        self._known: tuple[object, OtherNodes] | None = None

    @property
    def others(self) -> Sequence[Node] | None:
        return self._planner.facts.other_nodes

    @property
    def uncordoned(self) -> list[str]:
        """A node publishes its status once it is cordoned. One that isn't ready and has no record was down before."""
        up = (node for node in self.others or () if node.ready or (node.is_going_down and not node.is_unreachable))
        return sorted(node.name for node in up if not node.cluster_shutdown)

    def heed_announcement(self) -> None:
        facts = self._planner.facts
        if facts.announced_by:
            self._cluster.expect_every_node_to_go(told_by=facts.announced_by)
        if self._cluster.was_told_by and not facts.is_only_server:
            self._cluster.expect_api_to_go()

    def join_when_told(self) -> None:
        """Call it once the node is cordoned, and the pods are known."""
        self._joining = self._joining or self._tasks.start(self._join())

    async def all_cordoned(self) -> None:
        await self._has_published.wait()
        await self._cluster.view.until(lambda: not self.uncordoned, of_pods=False)

    async def outlive_clients(self, window: StopWindow) -> None:
        planned = window.planned
        is_waiting = planned.layer is Layer.WORKLOAD and not self._tracker.stop_requested_at(planned.pod)
        if is_waiting and self._planner.plan[planned.pod].outlives_remote_clients:
            await self._outlive(planned, window.wait(lambda each: each.remote_clients_wait), if_in_doubt=False)

    async def outlive_clients_of_storage(self, pod_plans: Iterable[PodPlan], patience: Deadline) -> None:
        storage = (planned for planned in pod_plans if planned.outlives_remote_clients)
        await all_of(*(self._outlive(planned, patience, if_in_doubt=True) for planned in storage))

    def close(self) -> None:
        self._tasks.cancel()

    async def _join(self) -> None:
        cluster = self._cluster
        await cluster.going_down.wait()
        pod_plans = [self._planner.plan[pod] for pod in self._tracker.running]
        self._own = status_of(pod_plans, await self._sockets() or {}, None)
        if cluster.is_cordoned:
            announced_at = time.time() if cluster.is_announcer else None
            await cluster.annotate(CLUSTER_SHUTDOWN.patch(replace(self._own, announced_at=announced_at)))
            if not self._planner.facts.is_only_server:
                cluster.expect_api_to_go()
        self._has_published.set()

    async def _outlive(self, planned: PodPlan, patience: Deadline, *, if_in_doubt: bool) -> None:
        trusts_sockets = patience.timetable.config.order_by_connections
        clients: set[str] = set()

        async def until_alone() -> None:
            nonlocal clients
            last_seen = None
            while (sockets := await self._sockets()) is not None and trusts_sockets:
                if clients := self._neighbours().awaited(planned, peers_of(planned.pod, sockets)):
                    last_seen = now()
                    self._recorder.say_waiting(f"{planned.pod} has clients on other nodes", patience, planned.pod)
                # A client that has hung up may call once more.
                elif last_seen is None or now() >= last_seen + timeouts.PAUSE:
                    return
                await asyncio.sleep(timeouts.POLL)
            if if_in_doubt:
                self._recorder.remark("Storage", "stays up for the other nodes as long as time allows")
                await forever()

        if not await patience.allows(until_alone()) and clients:
            self._recorder.remark(
                str(planned.pod), f"can't wait any longer for its clients at {', '.join(sorted(clients))}"
            )

    def _neighbours(self) -> OtherNodes:
        version = self._cluster.view.nodes.changed(), self._own
        if self._known is None or self._known[0] != version:
            self._known = version, OtherNodes(self.others, self._own)
        return self._known[1]

    async def _sockets(self) -> Sockets | None:
        """One reading serves all who ask at about the same time."""
        if self._reading is None or (self._reading[1].done() and now() >= self._reading[0] + timeouts.POLL):
            self._reading = now(), self._tasks.start(self._read_sockets())
        return await asyncio.shield(self._reading[1])

    async def _read_sockets(self) -> Sockets | None:
        try:
            return await self._processes.sockets(
                {pod.uid for pod in self._tracker.running}, await self._processes.scan()
            )
        except (Error, OSError) as error:
            self._recorder.remark("Plan", f"the pods' connections are unknown ({error})")
            return None


@dataclass(frozen=True)
class AwaitCordons:
    planner: Planner
    cluster: Cluster
    cluster_shutdown: ClusterShutdown
    schedule: Schedule
    recorder: Recorder

    async def nobody_needs_us(self) -> str | None:
        if not self.planner.plan.awaits_other_cordons:
            return "only a server waits, and only when the whole cluster goes down"
        return None if self.cluster.is_reachable and self.cluster_shutdown.others else "no other node can be heard"

    async def run(self, deadline: Deadline) -> None:
        # NUT polls every 5 s, and waits 15 s for its other machines.
        patience = self.schedule.spare(timeouts.SLOW_CALL).until(Timetable.api_end)
        if uncordoned := self.cluster_shutdown.uncordoned:
            self.recorder.say_waiting(f"not cordoned yet: {', '.join(uncordoned)}", patience)
        await patience.first_of(self.cluster_shutdown.all_cordoned(), self.cluster.lost())
        if uncordoned := self.cluster_shutdown.uncordoned:
            self.recorder.remark("Cluster", f"going on without the cordon of {', '.join(uncordoned)}")
        else:  # The others have to hear of the last one too.
            await patience.within(timeouts.PROPAGATION).reached()
