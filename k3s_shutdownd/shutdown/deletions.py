"""Removing the objects of evicted pods, once nothing of them can write."""

import asyncio
from collections.abc import Collection, Sequence

from k3s_shutdownd.host.waiting import all_of
from k3s_shutdownd.model.errors import ApiError
from k3s_shutdownd.model.pod_mounts import owner_of
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.shutdown.context import Shutdown

_EARLY_PAUSE = 2.0
_EARLY_AT_ONCE = 16


async def complete_deletions(shutdown: Shutdown) -> None:
    """A StatefulSet starts no replacement while the old object stands."""
    api = shutdown.machine.api

    async def complete(pod: Pod) -> None:
        with shutdown.despite_failure():
            if pod.controller == "Job" and not pod.finished:  # Its controller waits for a final phase.
                await shutdown.api.call_for_pod(lambda: api.mark_failed(pod))
            await shutdown.api.call_for_pod(lambda: api.delete(pod, grace=0))
            shutdown.deleted.add(pod.uid)

    async with shutdown.deleting:
        await all_of(*map(complete, await _due(shutdown, shutdown.stock.pods)))


async def delete_as_they_exit(shutdown: Shutdown, evicted: Sequence[Pod]) -> None:
    """A head start, since a busy server takes seconds over a hundred. No trouble with it may end the API's part."""
    # Any other owner may rely on kubelet's last status, or on there never being two of a pod.
    interchangeable = {pod.uid for pod in evicted if pod.controller == "ReplicaSet" and not pod.has_external_volumes}
    turn = asyncio.Semaphore(_EARLY_AT_ONCE)

    async def delete(pod: Pod) -> None:
        async with turn:
            try:
                if pod.uid in interchangeable:
                    await shutdown.machine.api.delete(pod, grace=0, patiently=True)
                    shutdown.deleted.add(pod.uid)
            except ApiError:
                interchangeable.clear()  # The rest are completed later.

    while interchangeable := interchangeable - shutdown.deleted:
        await asyncio.sleep(_EARLY_PAUSE)
        await all_of(*map(delete, await _due(shutdown, interchangeable)))


async def _due(shutdown: Shutdown, among: Collection[str]) -> list[Pod]:
    machine, stock = shutdown.machine, shutdown.stock
    stopped = {uid for uid, pod in stock.pods.items() if uid in among and not pod.containers} - shutdown.deleted
    pods = [pod for pod in shutdown.mirror.pods.items.values() if pod.terminating and pod.uid in stopped]
    if not (pods and shutdown.api.is_open and stock.is_complete):
        return []
    # kubelet may have started a container since we took stock. Under runc, a sandbox alone does no work.
    idle = {sandbox for pod in stock.pods.values() for sandbox in pod.sandboxes if sandbox in stock.under_runc}
    alive = {owner for p in await machine.processes.scan() if not p.owners & idle for owner in p.owners}
    mounted = {owner_of(mount, machine.installation.kubelet_root) for mount in machine.mounts.table()}
    return [pod for pod in pods if pod.uid not in alive and not (pod.has_external_volumes and pod.uid in mounted)]
