"""The clean-up ends whatever is left, and then checks against /proc that nothing is."""

import contextlib
import signal
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import SystemdError
from k3s_shutdownd.core.installation import Installation
from k3s_shutdownd.core.mounts import Mount, runtime_mounts, volume_mounts
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.core.report import Outcome, Topic
from k3s_shutdownd.core.text import a_few
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.node.interfaces import Containerd, Mounts, Processes, Systemd
from k3s_shutdownd.node.inventory import identifiers
from k3s_shutdownd.node.recovery import stop_our_containerd
from k3s_shutdownd.plan import timing
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.storage.unmounting import UNANSWERED, Unmounter
from k3s_shutdownd.store.checkpoint import Checkpoint


@dataclass
class Sweep:
    installation: Installation
    containerd: Containerd
    processes: Processes
    mounts: Mounts
    systemd: Systemd
    tracker: PodTracker
    unmounter: Unmounter
    checkpoint: Checkpoint
    recorder: Recorder
    stop_using_runtime: Callable[[], object]
    is_a_power_off: bool
    _has_named_mounts: bool = False

    async def run(self, deadline: Deadline) -> None:
        tracker, deadline = self.tracker, deadline.until(Timetable.sweep_end)
        self.stop_using_runtime()
        on_file = await self.containerd.pods_on_file()
        tracker.owned |= identifiers(on_file)
        sandboxes = {sandbox for pod in (*on_file, *tracker.known) for sandbox in pod.sandboxes}
        await _briefly(deadline).allows(tracker.all_recorded())  # That needs the runtime, for the exit codes.
        ending = stop_our_containerd(self.processes, self.checkpoint)

        scan = await self.processes.scan()
        if unsignalled := tracker.unsignalled(on_file, scan):
            # In a plain shutdown they would get TERM and time to exit. Until then they need their shims and mounts.
            detail = f"left to systemd, since no stop signal has reached {a_few(sorted(unsignalled), 3)}"
            self.recorder.remark("Clean-up", detail, Outcome.LEFT)
            return

        tracker.record_the_rest(if_running=Outcome.KILLED)
        for process in await self._leftover_processes(scan):
            self.processes.signal(process, signal.SIGKILL)
            ending.append(process)
            # Shims and sandboxes hold no work, so ending them loses nothing.
            if process.owners & tracker.owned and not process.owners & sandboxes:
                self.recorder.record(Topic.PROCESS, str(process), Outcome.KILLED, "left by a pod")
        await _briefly(deadline).allows(self.processes.exited(ending))

        foreign = await self.processes.networks_of([each for each in scan if not each.owners & tracker.owned])
        table = self.mounts.table()
        await self.unmounter.unmount(table, self._leftover_mounts(table, foreign), deadline)
        table = self.mounts.table()
        self._name_mounts(self._leftover_mounts(table, foreign))
        await self._name_leftover_processes(deadline)
        if self.is_a_power_off:
            await self._bring_systemd_up_to_date(table, deadline)

    def record_the_rest(self) -> None:
        """If the clean-up ended early, this names the volumes that may hold data. There is no time for the others."""
        if not self._has_named_mounts:
            volumes = volume_mounts(self.mounts.table(), self.installation.kubelet_root)
            self._name_mounts([mount for mount in volumes if mount.needs_flushing])

    def _name_mounts(self, left: Sequence[Mount]) -> None:
        recorder, troubles = self.recorder, self.unmounter.troubles
        self._has_named_mounts = True
        for mount in left:
            cause = troubles[mount.path].cause if mount.path in troubles else "still mounted"
            recorder.record(Topic.MOUNT, mount.path, Outcome.LEFT, cause, fstype=mount.fstype)
        for path in sorted(troubles.keys() - {mount.path for mount in left}):
            if troubles[path].is_unanswered:
                recorder.record(Topic.MOUNT, path, Outcome.DETACHED, UNANSWERED, fstype=troubles[path].mount.fstype)
        if not self.mounts.are_the_hosts():
            detail = (
                "the daemon has its own, so the host's mounts are untouched; remove Protect*= and Private*= settings"
            )
            recorder.remark("Mount namespace", detail, Outcome.LEFT)

    async def _bring_systemd_up_to_date(self, table: Sequence[Mount], deadline: Deadline) -> None:
        """Otherwise it would run umount for each of the hundreds of mounts that it hasn't seen go."""
        in_use = {mount.path for mount in table}  # Somebody else's mount may have lain under one of ours.
        gone = [mount for mount in self.unmounter.unmounted if mount.path not in in_use and not mount.needs_flushing]
        if gone:
            with contextlib.suppress(SystemdError):  # It has no such unit if it is up to date.
                await deadline.within(timeouts.PAUSE).allows(self.systemd.notice_unmounts(gone[-1].path))

    async def _name_leftover_processes(self, deadline: Deadline) -> None:
        # Aborting a frozen mount has just freed the processes that were stuck in it.
        if processes := await self._leftover_processes(await self.processes.scan()):
            await _briefly(deadline).allows(self.processes.exited(processes))
            for process in await self._leftover_processes(await self.processes.scan()):
                self.recorder.record(Topic.PROCESS, str(process), Outcome.LEFT, "it still runs")

    async def _leftover_processes(self, scan: Sequence[Process]) -> list[Process]:
        of_pods = [process for process in scan if process.owners & self.tracker.owned]
        return [*of_pods, *await self.processes.shims(self.installation.cri_socket, scan)]

    def _leftover_mounts(self, table: list[Mount], foreign_networks: Collection[str]) -> list[Mount]:
        return [
            *volume_mounts(table, self.installation.kubelet_root),
            *runtime_mounts(table, self.installation.runtime_state, foreign_networks),
        ]


def _briefly(deadline: Deadline) -> Deadline:
    return deadline.portion(timing.for_others).within(timeouts.SETTLE)
