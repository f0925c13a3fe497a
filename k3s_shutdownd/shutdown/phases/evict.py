"""Moving pods away through the API, tier after tier, while kubelet does the stopping."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict

from k3s_shutdownd.host.waiting import all_of, first_of, now, within
from k3s_shutdownd.model.classes import PodClass, classify
from k3s_shutdownd.model.plan import Stop
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.shutdown.back_seat import BackSeat
from k3s_shutdownd.shutdown.containers import exits_on_file
from k3s_shutdownd.shutdown.context import Shutdown, Skipped
from k3s_shutdownd.shutdown.decisions import stop_in_place
from k3s_shutdownd.shutdown.deletions import delete_as_they_exit
from k3s_shutdownd.shutdown.eviction import Eviction
from k3s_shutdownd.store.checkpoint import Step

_EXIT_CODE_TIMEOUT = 0.5
_JOB_STATUS_TIMEOUT = 5.0


async def evict(shutdown: Shutdown) -> Skipped:
    machine = shutdown.machine
    unit = await machine.systemd.unit_state(machine.installation.unit)
    kubelet = machine.processes.find(unit.main_pid) if unit.active else None
    if kubelet is None:
        return "k3s isn't running, so kubelet would stop nothing"
    # The list is made once, so no controller can keep us evicting.
    movable = [pod for pod in shutdown.stock.pods.values() if _is_movable(shutdown, pod)]
    skipped = await _reason_to_stay(shutdown)
    if skipped:  # Those that kubelet is stopping already are still waited for.
        movable = [p for p in movable if p.terminating or shutdown.checkpoint.has(Step.LEFT_TO_KUBELET, p.uid)]
    await _note_volumes(shutdown, movable)
    if await first_of(_evict_all(shutdown, movable), machine.processes.exited([kubelet])) == 1:
        shutdown.remark("k3s", "it exited during the evictions; the remaining pods stop in place")
    return skipped


def _is_movable(shutdown: Shutdown, pod: Pod) -> bool:
    return not pod.finished and classify(pod, shutdown.config.infrastructure).pod_class is PodClass.MOVABLE


async def _reason_to_stay(shutdown: Shutdown) -> Skipped:
    if shutdown.urgency.cluster:
        return "the whole cluster is going down"
    if not shutdown.api.is_open:
        return "the API is out of reach"
    if not shutdown.stock.is_complete:
        return "the runtime doesn't say what runs"
    decision = await stop_in_place(shutdown.config, shutdown.machine)
    if decision.applies:
        shutdown.remark(decision.setting, decision.reason)
    return decision.reason if decision.applies else None


async def _note_volumes(shutdown: Shutdown, movable: Sequence[Pod]) -> None:
    """Now, because kubelet removes its notes on a volume as it lets go of it."""
    for pod in movable:
        for volume in await shutdown.machine.volumes.of_pods([pod.uid]) if pod.has_external_volumes else ():
            shutdown.checkpoint.note(Step.VOLUME, now(), f"{pod.uid} {volume.name}", asdict(volume))


async def _evict_all(shutdown: Shutdown, movable: Sequence[Pod]) -> None:
    # A pod with nothing running has no turn to wait for, and must not start in the meantime.
    idle = [stop for tier in shutdown.plan(p for p in movable if not p.containers) for stop in tier.stops]
    running = {pod.uid for pod in movable if pod.containers}
    deleting = shutdown.duties.start(delete_as_they_exit(shutdown, movable))
    try:
        with closing(BackSeat(shutdown.machine.processes)) as back_seat:
            await all_of(_evict_tier(shutdown, idle, 0, back_seat), _evict_in_order(shutdown, running, back_seat))
    finally:
        deleting.cancel()
    await first_of(_jobs_reported(shutdown, movable), shutdown.api.ended.wait(), timeout=_JOB_STATUS_TIMEOUT)
    patience = min(_EXIT_CODE_TIMEOUT, shutdown.phase_time_left / 2)
    ended = [each for pod in movable if not shutdown.stock.pods[pod.uid].containers for each in pod.containers]
    await all_of(within(patience, shutdown.endings.finish()), exits_on_file(shutdown, ended, patience))
    shutdown.endings.cancel()  # From here on, the runtime's answer could be one that it has made up.


async def _evict_in_order(shutdown: Shutdown, waiting: set[str], back_seat: BackSeat) -> None:
    while waiting:
        tier = next(t for t in shutdown.plan(shutdown.stock.running) if any(s.pod.uid in waiting for s in t.stops))
        stops = [stop for stop in tier.stops if stop.pod.uid in waiting]
        waiting -= {stop.pod.uid for stop in stops}
        await _evict_tier(shutdown, stops, tier.window, back_seat)
        # The later tiers keep their place behind a pod that has to be stopped in place.
        if any(shutdown.stock.pods[stop.pod.uid].containers for stop in stops):
            return


async def _evict_tier(shutdown: Shutdown, stops: Sequence[Stop], window: float, back_seat: BackSeat) -> None:
    def patience(stop: Stop) -> float:
        return max(0, min(shutdown.config.disruption_budget_timeout, math.floor(window - stop.grace)))

    await all_of(*(Eviction(shutdown, stop, back_seat).run(patience(stop)) for stop in stops))


async def _jobs_reported(shutdown: Shutdown, evicted: Sequence[Pod]) -> None:
    """A Job's failure policy goes by the exit codes, which only kubelet can report."""
    mirror = shutdown.mirror
    for job in (pod for pod in evicted if pod.controller == "Job"):
        while (latest := mirror.latest(job)) and latest.terminating and not latest.finished:
            await mirror.pods.changed().wait()
