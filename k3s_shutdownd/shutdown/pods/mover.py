"""Moving one pod away: the API evicts it, kubelet stops it, and we step in where kubelet doesn't."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from k3s_shutdownd.host.waiting import Tasks, now
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.model.report import Outcome
from k3s_shutdownd.shutdown.budgets import Budgets
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.machine import Machine
from k3s_shutdownd.shutdown.pods.eviction import Eviction
from k3s_shutdownd.shutdown.pods.kubelet import Kubelet
from k3s_shutdownd.shutdown.pods.schedule import Turn
from k3s_shutdownd.shutdown.pods.shim_priority import ShimPriority
from k3s_shutdownd.shutdown.pods.stopper import PodStopper
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.traffic import Traffic
from k3s_shutdownd.store.checkpoint import Checkpoint, Step


class PodMover:
    def __init__(
        self,
        machine: Machine,
        cluster: Cluster,
        traffic: Traffic,
        budgets: Budgets,
        tracker: PodTracker,
        kubelet: Kubelet,
        stopper: PodStopper,
        checkpoint: Checkpoint,
        recorder: Recorder,
    ) -> None:
        self.last_request, self._traffic, self._budgets = 0.0, traffic, budgets
        self._cluster, self._tracker, self._kubelet, self._stopper = cluster, tracker, kubelet, stopper
        self._volumes, self._checkpoint, self._recorder = machine.volumes, checkpoint, recorder
        self._containerd = machine.containerd
        self._shims, self._tasks = ShimPriority(machine.processes), Tasks(recorder.record_failure)

    async def note_volumes(self, pods: Sequence[Pod]) -> None:
        """Beforehand, because kubelet removes its notes on a volume as it lets go of it."""
        for pod in pods:
            for volume in await self._volumes.of_pods([pod.uid]) if pod.has_external_volumes else ():
                self._checkpoint.note(Step.VOLUME, now(), f"{pod.uid} {volume.name}", volume.to_json())

    async def move(self, turn: Turn, budget_timeout: float, is_called_off: Callable[[], Awaitable[bool]]) -> None:
        """A pod that this leaves running is stopped in place later."""
        pod = turn.stop.pod
        if not self._tracker.was_evicted(pod) and not await self._evict(turn, budget_timeout, is_called_off):
            return
        self._note_lost_hooks(pod)
        if await self._kubelet.stops(turn):
            self._tasks.start(self._lower_shim_priority(pod))
        elif self._cluster.cache.shows_deletion(pod):  # Or kubelet would restart it.
            await self._stopper.stop(turn, for_good=False)

    def close(self) -> None:
        self._tasks.cancel()
        self._shims.restore()

    async def _evict(self, turn: Turn, budget_timeout: float, is_called_off: Callable[[], Awaitable[bool]]) -> bool:
        pod = turn.stop.pod
        self.last_request = now()
        if pod.terminating:
            self._tracker.note_evicted(pod, now(), pod.grace)
            return True
        eviction = Eviction(turn, self._cluster, self._traffic, self._budgets, self._recorder, is_called_off)
        if is_terminating := await eviction.request(budget_timeout):
            self.last_request = now()
            self._tracker.note_evicted(pod, eviction.sent_at, eviction.grace)
        return is_terminating

    def _note_lost_hooks(self, pod: Pod) -> None:
        """kubelet tells us nothing of a hook that fails."""
        if any("exec" in (each.pre_stop or ()) for each in pod.containers) and not self._containerd.has_room():
            self._recorder.remark(str(pod), "/run is full, so its preStop hook can't run", Outcome.DEGRADED)

    async def _lower_shim_priority(self, pod: Pod) -> None:
        """Only once the exit codes are known, since an old kernel leaves it to the shim to tell them."""
        if runs := self._tracker[pod].told_runs:
            await asyncio.wait([run.watcher for run in runs])
            self._shims.lower(run.container for run in runs)
