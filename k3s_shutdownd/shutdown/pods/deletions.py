"""Removing the objects of evicted pods, once nothing of them can write."""

import asyncio
from collections.abc import Collection

from k3s_shutdownd.host.waiting import all_of
from k3s_shutdownd.model.pod_mounts import owner_of
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.machine import Machine
from k3s_shutdownd.shutdown.pods.tracker import PodTracker


class Deletions:
    def __init__(self, machine: Machine, tracker: PodTracker, cluster: Cluster, replaced: Collection[str]) -> None:
        """`replaced` are the uids of the orphans that nobody needs any more, as they become known."""
        self._replaced = replaced
        self._machine, self._tracker, self._cluster = machine, tracker, cluster
        self._done: set[str] = set()
        self._turn = asyncio.Lock()

    async def complete(self) -> None:
        """A StatefulSet starts no replacement while the old object stands."""
        async with self._turn:
            await all_of(*map(self._complete, await self._due()))

    async def _complete(self, pod: Pod) -> None:
        with self._cluster.despite_failure():
            await self._cluster.remove_object(pod)
            self._done.add(pod.uid)

    async def _due(self) -> list[Pod]:
        machine, tracked, inventory = self._machine, self._tracker.tracked, self._tracker.inventory
        stopped = {each.description.uid for each in tracked if not each.running} - self._done
        ended = (pod for pod in self._cluster.cache.pods.items.values() if pod.uid in stopped)
        pods = [pod for pod in ended if pod.terminating or (pod.is_orphan and pod.uid in self._replaced)]
        if not (pods and self._cluster.is_reachable and inventory.is_complete):
            return []
        # kubelet may have started a container since the inventory. Under runc, a sandbox alone does no work.
        idle = {sandbox for each in tracked for sandbox in each.description.sandboxes} & set(inventory.under_runc)
        alive = {owner for p in await machine.processes.scan() if not p.owners & idle for owner in p.owners}
        mounted = {owner_of(mount, machine.installation.kubelet_root) for mount in machine.mounts.table()}
        return [pod for pod in pods if pod.uid not in alive and not (pod.has_external_volumes and pod.uid in mounted)]
