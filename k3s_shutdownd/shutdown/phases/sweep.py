"""Ending whatever is left, then checking against /proc that nothing is."""

import signal

from k3s_shutdownd.host.waiting import within
from k3s_shutdownd.model.mountinfo import Mount
from k3s_shutdownd.model.pod_mounts import runtime_mounts, volume_mounts
from k3s_shutdownd.model.processes import Process
from k3s_shutdownd.model.report import Outcome, Topic
from k3s_shutdownd.shutdown.context import Shutdown, Skipped
from k3s_shutdownd.shutdown.recovery import stop_our_containerd
from k3s_shutdownd.shutdown.stock import identifiers
from k3s_shutdownd.shutdown.unmounting import UNANSWERED, Unmounting

_EXIT_TIMEOUT = 2.0


async def sweep(shutdown: Shutdown) -> Skipped:
    machine = shutdown.machine
    on_file = await machine.containerd.pods_on_file()
    shutdown.owned |= identifiers(on_file)
    sandboxes = {sandbox for pod in (*on_file, *shutdown.stock.pods.values()) for sandbox in pod.sandboxes}
    await within(_moment(shutdown), shutdown.endings.finish())  # They need the runtime, for the exit codes.
    ending = stop_our_containerd(machine, shutdown.checkpoint)

    for pod in shutdown.stock.running:
        shutdown.record(Topic.POD, str(pod), Outcome.KILLED, "time ran out before it had stopped")
        shutdown.note_stopped(pod)
    for process in await _leftover_processes(shutdown):
        machine.processes.signal(process, signal.SIGKILL)
        ending.append(process)
        # Shims and sandboxes hold no work, so ending them loses nothing.
        if process.owners & shutdown.owned and not process.owners & sandboxes:
            shutdown.record(Topic.PROCESS, str(process), Outcome.KILLED, "left by a pod")
    await within(_moment(shutdown), machine.processes.exited(ending))

    table = machine.mounts.table()
    await Unmounting(shutdown, shutdown.phase_time_left / 2).run(table, await _leftover_mounts(shutdown, table))
    await _verify(shutdown)
    return None


async def _verify(shutdown: Shutdown) -> None:
    machine = shutdown.machine
    # Aborting a frozen mount has just freed the processes that were stuck in it.
    if processes := await _leftover_processes(shutdown):
        await within(_moment(shutdown), machine.processes.exited(processes))
        for process in await _leftover_processes(shutdown):
            shutdown.record(Topic.PROCESS, str(process), Outcome.LEFT, "it still runs")
    troubles = dict(shutdown.mount_troubles)
    for mount in await _leftover_mounts(shutdown, machine.mounts.table()):
        shutdown.record(Topic.MOUNT, mount.path, Outcome.LEFT, troubles.pop(mount.path, "still mounted"))
    for path in (path for path, trouble in troubles.items() if trouble == UNANSWERED):
        shutdown.record(Topic.MOUNT, path, Outcome.DETACHED, UNANSWERED)
    if not machine.mounts.are_the_hosts():
        detail = "we run in one of our own, so the host's mounts are untouched; remove Protect*= and Private*= settings"
        shutdown.remark("Mount namespace", detail, Outcome.LEFT)


def _moment(shutdown: Shutdown) -> float:
    return min(_EXIT_TIMEOUT, shutdown.phase_time_left / 5)


async def _leftover_processes(shutdown: Shutdown) -> list[Process]:
    processes = shutdown.machine.processes
    of_pods = [process for process in await processes.scan() if process.owners & shutdown.owned]
    return [*of_pods, *await processes.shims(shutdown.machine.installation.cri_socket)]


async def _leftover_mounts(shutdown: Shutdown, table: list[Mount]) -> list[Mount]:
    installation, processes = shutdown.machine.installation, shutdown.machine.processes
    foreign = await processes.networks_of([p for p in await processes.scan() if not p.owners & shutdown.owned])
    return [
        *volume_mounts(table, installation.kubelet_root),
        *runtime_mounts(table, installation.runtime_state, foreign),
    ]
