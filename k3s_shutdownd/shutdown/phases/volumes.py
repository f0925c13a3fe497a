"""Handing evicted pods' volumes back, and unmounting the rest."""

import asyncio

from k3s_shutdownd.host.waiting import all_of, first_of, now
from k3s_shutdownd.k3s.volumes import Volume
from k3s_shutdownd.model.pod_mounts import volume_mounts
from k3s_shutdownd.model.report import Outcome, Topic
from k3s_shutdownd.shutdown.context import Shutdown, Skipped
from k3s_shutdownd.shutdown.hand_over import announce_not_ready
from k3s_shutdownd.shutdown.unmounting import Unmounting
from k3s_shutdownd.store.checkpoint import Step

_POLL = 0.1
_STATUS_CYCLE = 10.0


async def release_volumes(shutdown: Shutdown) -> Skipped:
    machine, checkpoint = shutdown.machine, shutdown.checkpoint
    noted = checkpoint.values(Step.VOLUME)
    evicted = {
        uid for uid in checkpoint.values(Step.LEFT_TO_KUBELET) if not checkpoint.has(Step.MISSED_BY_KUBELET, uid)
    }
    volumes = {fields["name"]: Volume(**fields) for key, fields in noted.items() if key.split()[0] in evicted}
    if not volumes:
        return "no evicted pod had a CSI or attachable volume"
    if not (await machine.systemd.unit_state(machine.installation.unit)).active:
        return "k3s isn't running"
    staying = [pod.uid for pod in shutdown.stock.pods.values() if pod.uid not in evicted or pod.containers]
    for shared in await machine.volumes.of_pods(staying):
        volumes.pop(shared.name, None)
    await all_of(*(_await_release(shutdown, volume) for volume in volumes.values()))
    return None


async def _await_release(shutdown: Shutdown, volume: Volume) -> None:
    mirror, began = shutdown.mirror, now()
    end = began + min(0.95 * shutdown.phase_time_left, shutdown.config.cleanup_grace_period + _STATUS_CYCLE)
    while await shutdown.machine.volumes.is_set_up(volume):
        if now() >= end:
            detail = "its driver hasn't unpublished and unstaged it"
            return shutdown.record(Topic.VOLUME, volume.name, Outcome.TIMED_OUT, detail, now() - began)
        await asyncio.sleep(_POLL)
    reported = mirror.nodes.until(lambda: mirror.node and not volume.is_among(mirror.node.volumes_in_use))
    if await first_of(reported, shutdown.api.ended.wait(), timeout=end - now()) == 0:
        return shutdown.record(Topic.VOLUME, volume.name, Outcome.RELEASED, "", now() - began)
    detail = "unstaged, but still in the node's volumesInUse, so it may stay attached for 6 minutes"
    return shutdown.record(Topic.VOLUME, volume.name, Outcome.TIMED_OUT, detail, now() - began)


async def unmount_volumes(shutdown: Shutdown) -> Skipped:
    await unmount_stopped_pods(shutdown, 0.7 * shutdown.phase_time_left)
    if shutdown.not_ready_deferred:
        shutdown.errands.start(announce_not_ready(shutdown))
    return None


async def unmount_stopped_pods(shutdown: Shutdown, patience: float) -> None:
    table = shutdown.machine.mounts.table()
    running = {pod.uid for pod in shutdown.stock.running}
    await Unmounting(shutdown, patience).run(
        table, volume_mounts(table, shutdown.machine.installation.kubelet_root, running)
    )
