"""This module removes the objects of the pods that leave this node, once nothing of them can write."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, ApiRefusedError
from k3s_shutdownd.core.mounts import owner_of
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.report import Outcome
from k3s_shutdownd.host.waiting import all_of, in_thread, now
from k3s_shutdownd.node.interfaces import Mounts, Processes
from k3s_shutdownd.plan.pod_plan import Action
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.tracked_pod import PodState, TrackedPod
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.traffic.hand_overs import HandOvers

_BESIDE_EVICTIONS = 4
"""With more deletions than this under way, the next tier's evictions would queue behind them at a busy API."""


class Deletions:
    def __init__(
        self,
        processes: Processes,
        mounts: Mounts,
        kubelet_root: Path,
        tracker: PodTracker,
        cluster: Cluster,
        planner: Planner,
        hand_overs: HandOvers,
        recorder: Recorder,
    ) -> None:
        self._planner, self._hand_overs, self._recorder = planner, hand_overs, recorder
        self._processes, self._mounts, self._kubelet_root = processes, mounts, kubelet_root
        self._tracker, self._cluster = tracker, cluster
        self._done: set[str] = set()
        self._troubles: dict[str, tuple[Pod, str]] = {}
        self._limit = asyncio.Lock()

    @property
    def is_held_up(self) -> bool:
        return not self._troubles.keys() <= self._done

    async def complete(self, chosen: Callable[[TrackedPod], bool] = lambda _: True) -> None:
        """A StatefulSet starts no replacement while the old object stands."""
        async with self._limit:
            await all_of(*map(self._complete, await self._due(chosen)))

    async def complete_evictions(self) -> None:
        """Use it while kubelet runs, and could start any pod again that isn't terminating."""
        await self.complete(lambda each: self._cluster.view.shows_deletion(each.description))

    async def keep_up_with_evictions(self, last_eviction: Callable[[], float]) -> None:
        """kubelet takes seconds over each, and the API is at its slowest later, when the replacements start."""
        has_caught_up = True
        while True:
            await asyncio.sleep(timeouts.MOMENT if has_caught_up else timeouts.PAUSE)
            has_caught_up = await self._catch_up(last_eviction)

    def record_the_rest(self) -> bool:
        """Records the pods that couldn't be deleted, and returns whether there are any.

        kubelet removes them after boot, if it is let.
        """
        left = [(pod, trouble) for pod, trouble in self._troubles.values() if self._cluster.view.latest(pod)]
        for pod, trouble in left:
            state = "is left Terminating" if pod.terminating else "starts again here"
            self._recorder.remark(str(pod), f"{state}, since {trouble}", Outcome.DEGRADED)
        return bool(left)

    async def _catch_up(self, last_eviction: Callable[[], float]) -> bool:
        """A ReplicaSet has replaced its pods already, so they come last, and give way to a fresh eviction.

        Each deletion is work for the API and kubelet, which would hold up the evicted pod's hook.
        """

        def is_over(each: TrackedPod) -> bool:
            # Only kubelet can tell a Job's controller the exit codes.
            return each.state is PodState.RECORDED and each.description.controller != "Job"

        def can_wait(pod: Pod) -> bool:
            return pod.controller == "ReplicaSet"

        due = sorted(await self._due(is_over), key=can_wait)
        for start in range(0, len(due), _BESIDE_EVICTIONS):
            batch = due[start : start + _BESIDE_EVICTIONS]
            if all(map(can_wait, batch)) and now() < last_eviction() + timeouts.PAUSE:
                return False
            await asyncio.wait([self._cluster.tell(self._complete_batch(batch))])
        return True

    async def _complete_batch(self, pods: Sequence[Pod]) -> None:
        async with self._limit:
            await all_of(*(self._complete(pod) for pod in pods if pod.uid not in self._done))

    async def _complete(self, pod: Pod) -> None:
        self._troubles[pod.uid] = pod, "its deletion wasn't answered, as when an admission webhook hangs"
        try:
            await self._cluster.remove_object(pod)
            del self._troubles[pod.uid]
            self._done.add(pod.uid)
            if not (pod.terminating or pod.is_orphan):
                self._recorder.remark(str(pod), "deleted now that it has exited, so that another node runs it")
        except ApiRefusedError as error:  # A dead webhook would take as long again at each try.
            self._troubles[pod.uid] = pod, f"its deletion was refused: {error}"
            self._done.add(pod.uid)
        except ApiError:
            if not self._cluster.is_reachable:  # Its loss is on the record already.
                del self._troubles[pod.uid]

    def _leaves(self, pod: Pod) -> bool:
        if pod.terminating:
            return True
        if pod.is_orphan:
            return self._hand_overs.is_replaced(pod)
        return self._planner.plan[pod].action is Action.STOP_THEN_REPLACE and not pod.finished

    async def _due(self, chosen: Callable[[TrackedPod], bool]) -> list[Pod]:
        tracked, inventory = self._tracker.tracked, self._tracker.inventory
        stopped = {each.description.uid for each in tracked if chosen(each) and not each.running} - self._done
        ended = (pod for pod in self._cluster.view.pods.items.values() if pod.uid in stopped)
        pods = [pod for pod in ended if self._leaves(pod)]
        if not (pods and self._cluster.is_reachable and inventory.is_complete):
            return []
        # kubelet may have started a container since the inventory. Under runc, a sandbox alone does no work.
        idle = {sandbox for each in tracked for sandbox in each.description.sandboxes} & set(inventory.under_runc)
        alive = {owner for p in await self._processes.scan() if not p.owners & idle for owner in p.owners}
        writers = alive | await self._with_mounted_volumes(pods)
        pods = [pod for pod in pods if pod.uid not in writers]
        # A program may write its first file as it stops.
        await self._planner.look_into_empty_dirs(pod for pod in pods if not pod.terminating)
        return [pod for pod in pods if self._leaves(pod)]

    async def _with_mounted_volumes(self, pods: Sequence[Pod]) -> set[str]:
        """Reading the mount table can block for seconds while many pods are being torn down."""
        if not (uids := {pod.uid for pod in pods if pod.has_external_volumes}):
            return set()
        return uids & {owner_of(mount, self._kubelet_root) for mount in await in_thread(self._mounts.table)}
