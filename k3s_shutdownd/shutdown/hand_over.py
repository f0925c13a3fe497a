"""Telling the cluster what kubelet no longer can."""

import asyncio
from collections.abc import Collection, Iterable

from k3s_shutdownd.adapters.waiting import all_of
from k3s_shutdownd.model.pod_mounts import owner_of
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.shutdown.context import Shutdown

_DELETIONS_AT_ONCE = 16
"""Fewer than the API session allows, so that no eviction queues behind them."""


async def ensure_not_ready(shutdown: Shutdown) -> None:
    """Leaves a Ready=False that stands as it is, with its transition time."""
    if (await shutdown.machine.api.node()).ready:
        await shutdown.machine.api.set_not_ready()


async def announce_not_ready(shutdown: Shutdown) -> None:
    with shutdown.despite_failure():
        await shutdown.api.call(lambda: ensure_not_ready(shutdown))


async def withdraw_endpoints(shutdown: Shutdown, pods: Iterable[Pod]) -> None:
    """Once Ready=False has come from outside, the control plane never marks the node's pods unready by itself."""

    async def withdraw(pod: Pod) -> None:
        with shutdown.despite_failure():
            await shutdown.api.call_for_pod(lambda: shutdown.machine.api.mark_unready(pod))
            shutdown.unready.add(pod.uid)

    current = filter(None, map(shutdown.mirror.latest, pods))
    await all_of(*(withdraw(p) for p in current if not (p.terminating or p.finished or p.uid in shutdown.unready)))


async def excuse_jobs(shutdown: Shutdown, pods: Iterable[Pod]) -> None:
    """So that a Job's failure policy can tell a shutdown from a fault, as it can after an eviction."""

    async def excuse(pod: Pod) -> None:
        with shutdown.despite_failure():
            await shutdown.api.call_for_pod(lambda: shutdown.machine.api.mark_disrupted(pod))

    await all_of(*(excuse(pod) for pod in pods if pod.controller == "Job" and not pod.terminating))


async def complete_deletions(shutdown: Shutdown, among: Collection[str] | None = None) -> None:
    """A StatefulSet starts no replacement while the old object stands. It may go once nothing of the pod can write."""
    api, turn = shutdown.machine.api, asyncio.Semaphore(_DELETIONS_AT_ONCE)

    async def complete(pod: Pod) -> None:
        async with turn:
            with shutdown.despite_failure():
                if pod.controller == "Job" and not pod.finished:  # Its controller waits for a final phase.
                    await shutdown.api.call_for_pod(lambda: api.mark_failed(pod))
                await shutdown.api.call_for_pod(lambda: api.delete(pod, grace=0))
                shutdown.deleted.add(pod.uid)

    async with shutdown.deleting:
        stopped = {uid for uid, pod in shutdown.stock.pods.items() if not pod.containers} - shutdown.deleted
        if among is not None:
            stopped.intersection_update(among)
        due = [pod for pod in shutdown.mirror.pods.items.values() if pod.terminating and pod.uid in stopped]
        if due and shutdown.api.is_open and shutdown.stock.is_complete:
            may_write = await _with_processes(shutdown) | _with_volumes(shutdown, due)
            await all_of(*(complete(pod) for pod in due if pod.uid not in may_write))


async def _with_processes(shutdown: Shutdown) -> set[str]:
    """kubelet may have started a container since we took stock. Under runc, a sandbox alone does no work."""
    processes = await shutdown.machine.processes.scan()
    shims = {process.pid for process in processes if shutdown.machine.processes.runs_runc(process)}
    under_runc = {owner for process in processes if process.parent in shims for owner in process.owners}
    idle = under_runc & {sandbox for pod in shutdown.stock.pods.values() for sandbox in pod.sandboxes}
    return {owner for process in processes if not process.owners & idle for owner in process.owners}


def _with_volumes(shutdown: Shutdown, pods: Iterable[Pod]) -> set[str]:
    machine = shutdown.machine
    mounted = {owner_of(mount, machine.installation.kubelet_root) for mount in machine.mounts.table()}
    return {pod.uid for pod in pods if pod.has_external_volumes and pod.uid in mounted}
