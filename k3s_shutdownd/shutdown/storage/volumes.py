"""kubelet takes the evicted pods' volumes down. For the other pods, their drivers do it, or we do."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import CsiError
from k3s_shutdownd.core.mounts import Mount, is_csi_mount, subpath_mounts, volume_mounts
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.report import Outcome, Topic
from k3s_shutdownd.host.deadline import Deadline, Milestone
from k3s_shutdownd.host.waiting import all_of, now
from k3s_shutdownd.node.interfaces import Csi, Mounts, Volumes
from k3s_shutdownd.plan import timing
from k3s_shutdownd.plan.infrastructure import DRIVERS_THAT_NEED_THE_API
from k3s_shutdownd.plan.tiers import storage_reserves
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.runtime.volumes import VOLUME, CsiMount, Volume
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.schedule import Schedule
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.stop_k3s import K3sProcess
from k3s_shutdownd.shutdown.storage.unmounting import Unmounter
from k3s_shutdownd.store.checkpoint import Checkpoint, Step


@dataclass(frozen=True)
class ReleaseVolumes:
    volumes: Volumes
    k3s: K3sProcess
    cluster: Cluster
    tracker: PodTracker
    schedule: Schedule
    checkpoint: Checkpoint
    recorder: Recorder

    async def nothing_to_release(self) -> str | None:
        if not self._of_evicted_pods():
            return "no evicted pod had a CSI or attachable volume"
        return None if await self.k3s.with_kubelet() else "k3s isn't running"

    async def run(self, deadline: Deadline) -> None:
        volumes, tracker = self._of_evicted_pods(), self.tracker
        staying = [pod.uid for each in tracker.tracked if not tracker.was_evicted(pod := each.description)]
        for shared in await self.volumes.of_pods(staying):
            volumes.pop(shared.name, None)
        patience = deadline.timetable.config.cleanup_grace_period + timeouts.KUBELET_CYCLE
        spare = self.schedule.spare(patience).until(Timetable.api_end)
        await all_of(*(self._await_release(volume, spare) for volume in volumes.values()))

    def _of_evicted_pods(self) -> dict[str, Volume]:
        noted = self.checkpoint.values(Step.VOLUME).items()
        evicted = (fields for key, fields in noted if self.checkpoint.has(Step.LEFT_TO_KUBELET, key.split()[0]))
        return {volume.name: volume for volume in map(VOLUME.load, evicted)}

    async def _await_release(self, volume: Volume, deadline: Deadline) -> None:
        view, began = self.cluster.view, now()
        outcome, detail = Outcome.TIMED_OUT, "its driver hasn't unpublished and unstaged it"
        if await deadline.allows(self._unstaged(volume)):
            reported = view.own_node.until(lambda: view.node and not volume.is_among(view.node.volumes_in_use))
            detail = "unstaged, but still in the node's volumesInUse, so it may stay attached for 6 minutes"
            if await deadline.first_of(reported, self.cluster.lost()) == 0:
                outcome, detail = Outcome.RELEASED, ""
        self.recorder.record(Topic.VOLUME, volume.name, outcome, detail, now() - began)

    async def _unstaged(self, volume: Volume) -> None:
        while await self.volumes.is_set_up(volume):  # noqa: ASYNC110 - kubelet tells nobody
            await asyncio.sleep(timeouts.GLANCE)


class Drivers:
    def __init__(
        self,
        csi: Csi,
        volumes: Volumes,
        mounts: Mounts,
        kubelet_root: Path,
        cluster: Cluster,
        tracker: PodTracker,
        unmounter: Unmounter,
        recorder: Recorder,
    ) -> None:
        self._csi, self._volumes, self._mounts, self._kubelet_root = csi, volumes, mounts, kubelet_root
        self._cluster, self._tracker, self._unmounter, self._recorder = cluster, tracker, unmounter, recorder
        self._tried: set[CsiMount] = set()
        self._awaited: dict[str, str] = {}
        """This says, for each volume, what hasn't ended yet."""

    async def release_volumes(self, deadline: Deadline) -> None:
        """What this leaves mounted is for our own unmount."""
        if not any(map(is_csi_mount, self._mounts.table())):
            return
        with self._recorder.despite_failure():
            if not await deadline.allows(self._release_all(deadline)):
                for volume, step in self._awaited.items():
                    self._fall_back(volume, f"{step} took too long")

    async def _release_all(self, deadline: Deadline) -> None:
        self._awaited = {"Any CSI volume": "reading kubelet's notes"}
        notes, table = await self._volumes.csi_mounts(), self._mounts.table()
        due = self._due(notes, {mount.path: mount for mount in table})
        self._tried.update(each for own in due.values() for each in own)
        self._awaited = dict.fromkeys(due, "unmounting its subpaths, or finding its driver,")
        if not due:
            return
        pods = {each.pod for own in due.values() for each in own if each.pod}
        subpaths = subpath_mounts(table, self._kubelet_root, pods)
        sockets, _ = await asyncio.gather(self._csi.drivers(), self._unmounter.unmount(table, subpaths, deadline))
        await all_of(*(self._release(volume, own, sockets, table) for volume, own in due.items()))

    def _due(self, notes: Sequence[CsiMount], mounted: Mapping[str, Mount]) -> dict[str, list[CsiMount]]:
        """Returns the mounts by volume, with the staging path last. Only some drivers mount anything at that."""
        running, due = {pod.uid for pod in self._tracker.running}, defaultdict(list)
        in_use = {each.volume for each in notes if each.pod in running}
        for each in sorted(set(notes) - self._tried, key=lambda each: (each.pod is None, each.path)):
            is_set_up = each.path in mounted or (each.pod is None and each.volume in due)
            if is_set_up and (each.pod not in running if each.pod else each.volume not in in_use):
                due[each.volume].append(each)
        return due

    async def _release(
        self, volume: str, own: Sequence[CsiMount], sockets: Mapping[str, Path], table: Sequence[Mount]
    ) -> None:
        mounts = {mount.path: mount for mount in table}
        if own[0].driver not in sockets:
            self._fall_back(volume, "its driver doesn't answer")
        else:
            if first := mounts.get(own[0].path):
                self._awaited[volume] = "flushing it"
                await self._unmounter.flush(table, first)
            self._awaited[volume] = "its driver"
            try:
                for each in own:
                    await self._call(sockets[each.driver], each, mounts.get(each.path))
            except CsiError as error:
                # Our own unmount is all that those would do, and it is on the record if it isn't safe.
                is_expected = own[0].driver in DRIVERS_THAT_NEED_THE_API and not self._cluster.is_reachable
                self._fall_back(volume, str(error), Outcome.NOTED if is_expected else Outcome.DEGRADED)
        self._awaited.pop(volume, None)

    async def _call(self, socket: Path, each: CsiMount, mount: Mount | None) -> None:
        began = now()
        await self._csi.release(socket, each)
        if mount and all(other.id != mount.id for other in self._mounts.table()):
            detail = f"{'unpublished' if each.pod else 'unstaged'} by {each.driver}"
            self._recorder.record(
                Topic.MOUNT, mount.path, Outcome.UNMOUNTED, detail, now() - began, fstype=mount.fstype
            )

    def _fall_back(self, volume: str, problem: str, outcome: Outcome = Outcome.DEGRADED) -> None:
        self._recorder.remark(volume, f"{problem}, so it is only unmounted", outcome)


@dataclass
class UnmountVolumes:
    mounts: Mounts
    kubelet_root: Path
    cluster: Cluster
    tracker: PodTracker
    planner: Planner
    schedule: Schedule
    drivers: Drivers
    unmounter: Unmounter
    passed_over: list[Pod] = field(default_factory=list)
    """These pods ran as the last round began, so their volumes may be mounted even if they have exited since."""

    async def run(self, deadline: Deadline) -> None:
        try:
            await self.of_stopped_pods(deadline)
        finally:
            if self.planner.plan.defer_not_ready.applies:
                self.cluster.tell(self.cluster.announce_not_ready())

    async def of_stopped_pods(self, deadline: Deadline) -> None:
        if not self.tracker.has_inventory:
            return
        self.passed_over = self.tracker.running
        deadline = deadline.until(self.end())
        patience = deadline.portion(timing.for_a_driver).within(deadline.timetable.config.cleanup_grace_period)
        await self.drivers.release_volumes(patience)
        table, running = self.mounts.table(), {pod.uid for pod in self.tracker.running}
        chosen = volume_mounts(table, self.kubelet_root, running)
        await self.unmounter.unmount(table, chosen, deadline)

    def end(self) -> Milestone:
        """The infrastructure that waits now keeps its reserve."""
        waiting = [tier.demand for tier in self.schedule.waiting()]
        return lambda timetable: timetable.infrastructure_end() - storage_reserves(waiting, timetable)
