"""Waiting for kubelet to hand the evicted pods' volumes back."""

import asyncio
from dataclasses import dataclass

from k3s_shutdownd.host.waiting import all_of, now
from k3s_shutdownd.k3s.volumes import Volume
from k3s_shutdownd.model.report import Outcome, Topic
from k3s_shutdownd.model.timing import KUBELET_STATUS_CYCLE, Timetable
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.deadline import Deadline
from k3s_shutdownd.shutdown.k3s_process import K3sProcess
from k3s_shutdownd.shutdown.pods.schedule import Schedule
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.seams import Volumes
from k3s_shutdownd.store.checkpoint import Checkpoint, Step

_POLL = 0.1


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
        patience = deadline.timetable.config.cleanup_grace_period + KUBELET_STATUS_CYCLE
        spare = self.schedule.spare(patience).until(Timetable.api_end)
        await all_of(*(self._await_release(volume, spare) for volume in volumes.values()))

    def _of_evicted_pods(self) -> dict[str, Volume]:
        noted = self.checkpoint.values(Step.VOLUME).items()
        evicted = (fields for key, fields in noted if self.checkpoint.has(Step.LEFT_TO_KUBELET, key.split()[0]))
        return {volume.name: volume for volume in map(Volume.from_json, evicted)}

    async def _await_release(self, volume: Volume, deadline: Deadline) -> None:
        cache, began = self.cluster.cache, now()
        outcome, detail = Outcome.TIMED_OUT, "its driver hasn't unpublished and unstaged it"
        if await deadline.allows(self._unstaged(volume)):
            reported = cache.nodes.until(lambda: cache.node and not volume.is_among(cache.node.volumes_in_use))
            detail = "unstaged, but still in the node's volumesInUse, so it may stay attached for 6 minutes"
            if await deadline.first_of(reported, self.cluster.lost()) == 0:
                outcome, detail = Outcome.RELEASED, ""
        self.recorder.record(Topic.VOLUME, volume.name, outcome, detail, now() - began)

    async def _unstaged(self, volume: Volume) -> None:
        while await self.volumes.is_set_up(volume):  # noqa: ASYNC110 - kubelet tells nobody
            await asyncio.sleep(_POLL)
