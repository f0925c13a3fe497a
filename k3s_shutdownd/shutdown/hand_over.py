"""Telling the cluster what kubelet no longer can."""

from collections.abc import Iterable

from k3s_shutdownd.host.waiting import all_of
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.shutdown.context import Shutdown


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
