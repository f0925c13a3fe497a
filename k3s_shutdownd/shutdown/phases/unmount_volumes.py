"""Unmounting the volumes of the pods that have stopped."""

from dataclasses import dataclass

from k3s_shutdownd.model import timing
from k3s_shutdownd.model.pod_mounts import volume_mounts
from k3s_shutdownd.model.turns import storage_reserves
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.deadline import Deadline, Milestone
from k3s_shutdownd.shutdown.drivers import Drivers
from k3s_shutdownd.shutdown.machine import Machine
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.schedule import Schedule
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.unmounting import Unmounter


@dataclass(frozen=True)
class UnmountVolumes:
    machine: Machine
    cluster: Cluster
    tracker: PodTracker
    planner: Planner
    schedule: Schedule
    drivers: Drivers
    unmounter: Unmounter

    async def run(self, deadline: Deadline) -> None:
        try:
            await self.of_stopped_pods(deadline)
        finally:
            if self.planner.plan.defer_not_ready.applies:
                self.cluster.tell(self.cluster.announce_not_ready())

    async def of_stopped_pods(self, deadline: Deadline) -> None:
        deadline = deadline.until(self.end())
        patience = deadline.portion(timing.for_a_driver).within(deadline.timetable.config.cleanup_grace_period)
        await self.drivers.release_volumes(patience)
        table, running = self.machine.mounts.table(), {pod.uid for pod in self.tracker.running}
        chosen = volume_mounts(table, self.machine.installation.kubelet_root, running)
        await self.unmounter.unmount(table, chosen, deadline)

    def end(self) -> Milestone:
        """The infrastructure that waits now keeps its reserve."""
        waiting = [tier.demand for tier in self.schedule.waiting()]
        return lambda timetable: timetable.infrastructure_end() - storage_reserves(waiting, timetable)
