"""The clean-up ends whatever is left, and then checks against /proc that nothing is."""

import signal
from collections.abc import Callable
from dataclasses import dataclass

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.installation import Installation
from k3s_shutdownd.core.mounts import Mount, runtime_mounts, volume_mounts
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.core.report import Outcome, Topic
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.node.interfaces import Containerd, Mounts, Processes
from k3s_shutdownd.node.inventory import identifiers
from k3s_shutdownd.node.recovery import stop_our_containerd
from k3s_shutdownd.plan import timing
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.storage.unmounting import UNANSWERED, Unmounter
from k3s_shutdownd.store.checkpoint import Checkpoint


@dataclass(frozen=True)
class Sweep:
    installation: Installation
    containerd: Containerd
    processes: Processes
    mounts: Mounts
    tracker: PodTracker
    unmounter: Unmounter
    checkpoint: Checkpoint
    recorder: Recorder
    stop_using_runtime: Callable[[], object]

    async def run(self, deadline: Deadline) -> None:
        tracker, deadline = self.tracker, deadline.until(Timetable.sweep_end)
        self.stop_using_runtime()
        on_file = await self.containerd.pods_on_file()
        tracker.owned |= identifiers(on_file)
        sandboxes = {sandbox for pod in (*on_file, *tracker.known) for sandbox in pod.sandboxes}
        await _briefly(deadline).allows(tracker.all_recorded())  # That needs the runtime, for the exit codes.
        ending = stop_our_containerd(self.processes, self.checkpoint)

        tracker.record_the_rest()
        for process in await self._leftover_processes():
            self.processes.signal(process, signal.SIGKILL)
            ending.append(process)
            # Shims and sandboxes hold no work, so ending them loses nothing.
            if process.owners & tracker.owned and not process.owners & sandboxes:
                self.recorder.record(Topic.PROCESS, str(process), Outcome.KILLED, "left by a pod")
        await _briefly(deadline).allows(self.processes.exited(ending))

        table = self.mounts.table()
        await self.unmounter.unmount(table, await self._leftover_mounts(table), deadline)
        await self._verify(deadline)

    async def _verify(self, deadline: Deadline) -> None:
        recorder = self.recorder
        # Aborting a frozen mount has just freed the processes that were stuck in it.
        if processes := await self._leftover_processes():
            await _briefly(deadline).allows(self.processes.exited(processes))
            for process in await self._leftover_processes():
                recorder.record(Topic.PROCESS, str(process), Outcome.LEFT, "it still runs")
        troubles = dict(self.unmounter.troubles)
        for mount in await self._leftover_mounts(self.mounts.table()):
            recorder.record(Topic.MOUNT, mount.path, Outcome.LEFT, troubles.pop(mount.path, "still mounted"))
        for path in (path for path, trouble in troubles.items() if trouble == UNANSWERED):
            recorder.record(Topic.MOUNT, path, Outcome.DETACHED, UNANSWERED)
        if not self.mounts.are_the_hosts():
            detail = (
                "the daemon has its own, so the host's mounts are untouched; remove Protect*= and Private*= settings"
            )
            recorder.remark("Mount namespace", detail, Outcome.LEFT)

    async def _leftover_processes(self) -> list[Process]:
        processes = self.processes
        of_pods = [process for process in await processes.scan() if process.owners & self.tracker.owned]
        return [*of_pods, *await processes.shims(self.installation.cri_socket)]

    async def _leftover_mounts(self, table: list[Mount]) -> list[Mount]:
        installation, processes = self.installation, self.processes
        foreign = await processes.networks_of([p for p in await processes.scan() if not p.owners & self.tracker.owned])
        return [
            *volume_mounts(table, installation.kubelet_root),
            *runtime_mounts(table, installation.runtime_state, foreign),
        ]


def _briefly(deadline: Deadline) -> Deadline:
    return deadline.portion(timing.for_others).within(timeouts.SETTLE)
