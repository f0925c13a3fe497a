"""Stopping pods over CRI, tier after tier. Their objects stay, so they start again at boot."""

import asyncio
from contextlib import closing

from k3s_shutdownd.host.waiting import all_of, within
from k3s_shutdownd.model.classes import PodClass
from k3s_shutdownd.model.infrastructure import Role
from k3s_shutdownd.model.plan import Stop, Tier
from k3s_shutdownd.model.report import Outcome, Topic
from k3s_shutdownd.shutdown.context import Shutdown, Skipped
from k3s_shutdownd.shutdown.deletions import complete_deletions
from k3s_shutdownd.shutdown.hand_over import withdraw_endpoints
from k3s_shutdownd.shutdown.phases.volumes import unmount_stopped_pods
from k3s_shutdownd.shutdown.pod_stopper import PodStopper
from k3s_shutdownd.shutdown.sandboxes import Sandboxes

_WITHDRAWAL_TIMEOUT = 0.5


async def stop_residents(shutdown: Shutdown) -> Skipped:
    await shutdown.take_stock()  # Only now is the list final: kubelet can start nothing more.
    shutdown.errands.start(complete_deletions(shutdown))
    with closing(Sandboxes(shutdown)) as sandboxes:
        sandboxes.stop(pod for pod in shutdown.stock.pods.values() if not pod.containers)
        while (tier := _next_tier(shutdown)) and tier.pod_class is not PodClass.INFRASTRUCTURE:
            await _stop_tier(shutdown, tier, sandboxes)
        await sandboxes.finish(_spare_time(shutdown))
    return None


async def stop_infrastructure(shutdown: Shutdown) -> Skipped:
    if not shutdown.stock.running:
        return "none runs here"
    await _linger_for_other_nodes(shutdown)
    while tier := _next_tier(shutdown):
        withdrawal = shutdown.errands.start(withdraw_endpoints(shutdown, [stop.pod for stop in tier.stops]))
        await within(min(_WITHDRAWAL_TIMEOUT, tier.window / 10), asyncio.shield(withdrawal))
        with closing(Sandboxes(shutdown)) as sandboxes:
            await _stop_tier(shutdown, tier, sandboxes)
            await sandboxes.finish(_spare_time(shutdown))
        if shutdown.stock.running and any(stop.pod.has_external_volumes for stop in tier.stops):
            await unmount_stopped_pods(shutdown, _spare_time(shutdown))
    return None


def _next_tier(shutdown: Shutdown) -> Tier | None:
    return next(iter(shutdown.plan(shutdown.stock.running)), None)


def _spare_time(shutdown: Shutdown) -> float:
    """What can be spent before the pods that still run lose their reserves."""
    reserved = sum(tier.reserve for tier in shutdown.plan(shutdown.stock.running))
    return max(0.8 * shutdown.phase_time_left - reserved, shutdown.phase_time_left / 10)


async def _stop_tier(shutdown: Shutdown, tier: Tier, sandboxes: Sandboxes) -> None:
    async def stop_one(stop: Stop) -> None:
        try:
            await PodStopper(shutdown, stop).run()
        except Exception as error:  # noqa: BLE001 - one pod's trouble must not upset the order of the others
            shutdown.record(Topic.POD, str(stop.pod), Outcome.FAILED, shutdown.explain(error))
            shutdown.note_stopped(stop.pod)  # What is left of it is the sweep's.
        sandboxes.stop([stop.pod])

    await all_of(*map(stop_one, tier.stops))


async def _linger_for_other_nodes(shutdown: Shutdown) -> None:
    """With no API to ask, we can't know when the other nodes' writers are done with our storage."""
    roles = {stop.verdict.role for tier in shutdown.plan(shutdown.stock.running) for stop in tier.stops}
    if shutdown.urgency.cluster and roles & {Role.STORAGE, Role.FILE_SERVER}:
        shutdown.remark("Storage", "stays up for the other nodes as long as time allows")
        await asyncio.sleep(_spare_time(shutdown))
