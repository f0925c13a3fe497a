"""Stopping k3s so that nothing is restarted, and getting the runtime back without it."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import CriError, Error
from k3s_shutdownd.core.processes import K3S_NAMES, Process, k3s_and_runtimes
from k3s_shutdownd.core.report import Outcome
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.waiting import Tasks, first_of, now
from k3s_shutdownd.node.machine import Machine
from k3s_shutdownd.node.recovery import our_containerd
from k3s_shutdownd.plan import timing
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.store.checkpoint import Checkpoint, Step


class K3sProcess:
    def __init__(self, machine: Machine, checkpoint: Checkpoint, recorder: Recorder, tasks: Tasks) -> None:
        self._machine, self._checkpoint, self._recorder, self._tasks = machine, checkpoint, recorder, tasks
        self._unit = machine.installation.unit

    async def with_kubelet(self) -> Process | None:
        """Its main process, if it has come as far as running kubelet."""
        unit = await self._machine.systemd.unit_state(self._unit)
        return self._machine.processes.find(unit.main_pid) if unit.active else None

    async def stop(self, deadline: Deadline, while_kubelet_runs: Callable[[list[Process]], None]) -> None:
        """`while_kubelet_runs` gets a last look at the processes, unless kubelet has gone already."""
        machine = self._machine
        if not await self._is_safe_to_stop():
            return
        # Side by side, since PID 1 is at its busiest now.
        stopping = self._tasks.start(machine.systemd.is_stopping())
        unit, processes = await asyncio.gather(machine.systemd.unit_state(self._unit), machine.processes.scan())
        if unit.wanted:
            self._checkpoint.note(Step.K3S_STOPPED, now(), value=self._unit)
        main = machine.processes.find(unit.main_pid) if unit.main_pid else None
        k3s, runtimes = k3s_and_runtimes(main, processes) if main else ([], [])
        if main and unit.active:
            while_kubelet_runs(processes)

        def kill(reason: str) -> None:
            self._recorder.remark("k3s", f"killed, because {reason}")
            for process in k3s:
                machine.processes.signal(process, signal.SIGKILL)

        def patience() -> Deadline:
            return deadline.portion(timing.for_others).within(timeouts.CALL)

        if main and machine.pod_network_dies_on_clean_exit():
            kill("a clean exit would take down flannel's WireGuard device")
        await patience().allows(asyncio.wait([self._tasks.start(self._ask_to_exit(main, stopping))]))
        if k3s and not await patience().allows(self._exit_of(k3s)):
            kill("it didn't exit in time")
        await patience().allows(machine.processes.exited(runtimes))

    async def start_runtime_alone(self) -> None:
        """Hooks and stop signals need it, and so does a container that logs: without a reader, its output blocks.

        Returns when it answers, however long that takes.
        """
        machine = self._machine
        if not await machine.containerd.has_bundles():
            return
        ours = list(filter(machine.processes.is_alive, our_containerd(self._checkpoint)))
        if not ours:
            with contextlib.suppress(CriError):
                await machine.cri.ping()
                return
            ours = [await machine.containerd.start()]
            self._checkpoint.note(Step.CONTAINERD, now(), str(ours[0].pid), ours[0].started)
        if await first_of(self._answer(), machine.processes.exited(ours)) != 0:
            raise CriError("it exited; see its log")

    async def _is_safe_to_stop(self) -> bool:
        if not (lines := " and ".join(self._machine.installation.killing_lines)):
            return True
        try:
            await self._machine.systemd.spare_children(self._unit)
        except Error as error:
            detail = f"left running, since {lines} would kill the pods, and can't be set aside ({error})"
            self._recorder.remark("k3s", detail, Outcome.DEGRADED)
            return False
        self._recorder.remark("k3s", f"stopped without regard to {lines}, which could kill the pods")
        return True

    async def _ask_to_exit(self, main: Process | None, system_is_stopping: Awaitable[bool]) -> None:
        if not await system_is_stopping:
            await self._machine.systemd.stop(self._unit)
        elif main:  # Its stop job is queued behind ours, which also keeps it from being restarted.
            self._machine.processes.signal(main, signal.SIGTERM)

    async def _exit_of(self, k3s: list[Process]) -> None:
        """A shell that has run k3s without `exec` ends on TERM, and doesn't pass it on."""
        *forks, main = k3s
        if forks and main.name not in K3S_NAMES:
            await self._machine.processes.exited([main])
            self._machine.processes.signal(forks[-1], signal.SIGTERM)
        await self._machine.processes.exited(k3s)

    async def _answer(self) -> None:
        began = now()
        while True:
            with contextlib.suppress(CriError):
                return await self._machine.cri.ping()
            await asyncio.sleep(timing.between_pings(now() - began))
