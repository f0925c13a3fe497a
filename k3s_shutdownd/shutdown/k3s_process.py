"""Stopping k3s so that nothing is restarted, and getting the runtime back without it."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import CriError, Error
from k3s_shutdownd.core.installation import Installation
from k3s_shutdownd.core.processes import K3S_NAMES, Process, k3s_and_runtimes
from k3s_shutdownd.core.report import Outcome
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import first_of, now
from k3s_shutdownd.node.interfaces import Containerd, Cri, Processes, Systemd
from k3s_shutdownd.node.recovery import our_containerd
from k3s_shutdownd.plan import timing
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.store.checkpoint import Checkpoint, Step


@dataclass(frozen=True)
class K3sProcess:
    installation: Installation
    systemd: Systemd
    processes: Processes
    cri: Cri
    containerd: Containerd
    pod_network_dies_on_clean_exit: Callable[[], bool]
    checkpoint: Checkpoint
    recorder: Recorder
    tasks: Tasks

    async def with_kubelet(self) -> Process | None:
        """Its main process, if it has come as far as running kubelet."""
        unit = await self.systemd.unit_state(self.installation.unit)
        return self.processes.find(unit.main_pid) if unit.active else None

    async def stop(self, deadline: Deadline, while_kubelet_runs: Callable[[list[Process]], None]) -> None:
        """`while_kubelet_runs` gets a last look at the processes, unless kubelet has gone already."""
        if not await self._is_safe_to_stop():
            return
        # Side by side, since PID 1 is at its busiest now.
        stopping = self.tasks.start(self.systemd.is_stopping())
        unit, processes = await asyncio.gather(self.systemd.unit_state(self.installation.unit), self.processes.scan())
        if unit.wanted:
            self.checkpoint.note(Step.K3S_STOPPED, now(), value=self.installation.unit)
        main = self.processes.find(unit.main_pid) if unit.main_pid else None
        k3s, runtimes = k3s_and_runtimes(main, processes) if main else ([], [])
        if main and unit.active:
            while_kubelet_runs(processes)

        def kill(reason: str) -> None:
            self.recorder.remark("k3s", f"killed, because {reason}")
            for process in k3s:
                self.processes.signal(process, signal.SIGKILL)

        def patience() -> Deadline:
            return deadline.portion(timing.for_others).within(timeouts.CALL)

        if main and self.pod_network_dies_on_clean_exit():
            kill("a clean exit would take down flannel's WireGuard device")
        await patience().allows(asyncio.wait([self.tasks.start(self._ask_to_exit(main, stopping))]))
        if k3s and not await patience().allows(self._exit_of(k3s)):
            kill("it didn't exit in time")
        await patience().allows(self.processes.exited(runtimes))

    async def start_runtime_alone(self) -> None:
        """Hooks and stop signals need it, and so does a container that logs: without a reader, its output blocks.

        Returns when it answers, however long that takes.
        """
        if not await self.containerd.has_bundles():
            return
        ours = list(filter(self.processes.is_alive, our_containerd(self.checkpoint)))
        if not ours:
            with contextlib.suppress(CriError):
                await self.cri.ping()
                return
            ours = [await self.containerd.start()]
            self.checkpoint.note(Step.CONTAINERD, now(), str(ours[0].pid), ours[0].started)
        if await first_of(self._answer(), self.processes.exited(ours)) != 0:
            raise CriError("it exited; see its log")

    async def _is_safe_to_stop(self) -> bool:
        if not (lines := " and ".join(self.installation.killing_lines)):
            return True
        try:
            await self.systemd.spare_children(self.installation.unit)
        except Error as error:
            detail = f"left running, since {lines} would kill the pods, and can't be set aside ({error})"
            self.recorder.remark("k3s", detail, Outcome.DEGRADED)
            return False
        self.recorder.remark("k3s", f"stopped without regard to {lines}, which could kill the pods")
        return True

    async def _ask_to_exit(self, main: Process | None, system_is_stopping: Awaitable[bool]) -> None:
        if not await system_is_stopping:
            await self.systemd.stop(self.installation.unit)
        elif main:  # Its stop job is queued behind ours, which also keeps it from being restarted.
            self.processes.signal(main, signal.SIGTERM)

    async def _exit_of(self, k3s: list[Process]) -> None:
        """A shell that has run k3s without `exec` ends on TERM, and doesn't pass it on."""
        *forks, main = k3s
        if forks and main.name not in K3S_NAMES:
            await self.processes.exited([main])
            self.processes.signal(forks[-1], signal.SIGTERM)
        await self.processes.exited(k3s)

    async def _answer(self) -> None:
        began = now()
        while True:
            with contextlib.suppress(CriError):
                return await self.cri.ping()
            await asyncio.sleep(timing.between_pings(now() - began))
