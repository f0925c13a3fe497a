"""This module follows one pod's containers until they have exited, and words its entry in the report."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import CriError
from k3s_shutdownd.core.pods import Container, Pod
from k3s_shutdownd.core.report import Entry, Outcome, Topic
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import now, within
from k3s_shutdownd.node.interfaces import Cri, Processes
from k3s_shutdownd.plan.pod_plan import PodPlan

KILLED_BY_SIGKILL = 128 + signal.SIGKILL


class Run:
    def __init__(self, container: Container, processes: Processes, cri: Cri, tasks: Tasks) -> None:
        self.container = container
        self.started_at = now() - (processes.age(container.processes[0]) if container.processes else 0)
        self.ended_at: float | None = None
        self.exit_code: int | None = None
        self.was_sent_term = self.was_sent_kill = False
        self.is_out_of_reach = False
        """It is set once the runtime, or the container's shim, has stopped answering."""
        self.rest_of_hook: Callable[[], Awaitable[object]] | None = None
        """It is set where kubelet has certainly not sent the signal, which is then due after this."""
        self._processes, self._cri = processes, cri
        self._ended = asyncio.Event()
        # It begins now, since the kernel tells only those who asked while the process ran.
        self._kernel = tasks.start(processes.exit_code(container.processes[0])) if container.shim else None
        self.watcher = tasks.start(self._watch())
        """It is done once the exit code is known, or can't be had."""

    @property
    def is_running(self) -> bool:
        return self.ended_at is None

    async def exited(self) -> None:
        await self._ended.wait()

    async def kill(self, deadline: Deadline) -> None:
        if not self.is_running:
            return
        self.was_sent_kill = True
        for process in self.container.processes:
            self._processes.signal(process, signal.SIGKILL)
        if not self.container.processes:
            await self._cri.stop_container(self.container.id, 0)
        # One that is stuck in a frozen mount can't die yet. The clean-up will name it.
        if not await deadline.moment().allows(self.exited()):
            self.abandon()

    def abandon(self) -> None:
        """What is left of it falls to the clean-up."""
        self._note_end()
        self.watcher.cancel()

    async def _watch(self) -> None:
        """The kernel knows of an exit seconds before a busy runtime does, and long before kubelet."""
        if self.container.processes:
            await self._processes.exited(self.container.processes)
            self._note_end()
            await within(timeouts.CALL, self._fetch_exit_code())
        while self.is_running:
            try:
                self.exit_code = await self._cri.exit_code(self.container.id)
                self._note_end()
            except CriError:
                await asyncio.sleep(timeouts.POLL)

    async def _fetch_exit_code(self) -> None:
        self.exit_code = await self._kernel if self._kernel else None
        if self.exit_code is None:
            await asyncio.sleep(timeouts.TICK)
            with contextlib.suppress(CriError):
                self.exit_code = await self._cri.exit_code(self.container.id)

    def _note_end(self) -> None:
        if self.is_running:
            self.ended_at = now()
            self._ended.set()


class PodState(Enum):
    RUNNING = auto()
    """Nobody has told it to stop. It may have nothing running."""
    EVICTED = auto()
    """kubelet is stopping it."""
    STOPPING = auto()
    """We are stopping it."""
    STOPPED = auto()
    """Nothing of it runs, but kubelet may yet start a container, so its entry waits."""
    RECORDED = auto()


class StopMethod(str, Enum):
    EVICTED = "evicted"
    IN_PLACE = "in place"
    BY_SIGNALS = "by signals"


@dataclass(frozen=True)
class StopRequest:
    """This says how a pod was told to stop."""

    method: StopMethod
    planned: PodPlan
    at: float
    grace: int


@dataclass(eq=False)
class TrackedPod:
    description: Pod
    state: PodState = PodState.RUNNING
    runs: dict[str, Run] = field(default_factory=dict)
    stop_request: StopRequest | None = None
    stopped_in: str = ""
    """This is the name of the phase."""

    @property
    def running(self) -> list[Run]:
        return [run for run in self.runs.values() if run.is_running]

    @property
    def pod(self) -> Pod:
        """Returns the pod with the containers that run now."""
        return replace(self.description, containers=[run.container for run in self.running])

    @property
    def stopped_runs(self) -> list[Run]:
        """Returns the runs that were under way when the pod was told to stop, or began later."""
        return [
            r
            for r in self.runs.values()
            if self.stop_request and (r.ended_at is None or r.ended_at >= self.stop_request.at)
        ]

    @property
    def has_started_fully(self) -> bool:
        """kubelet restarts nothing in a pod that is terminating, so then no container can follow."""
        names = {run.container.name for run in self.stopped_runs}
        return bool(names) and names >= set(self.description.container_names)

    async def exited(self) -> None:
        while running := self.running:
            await running[0].exited()

    def entry(self, now: float) -> tuple[Entry, float]:
        """Returns the pod's entry, and the time at which the pod ended."""
        request, runs = self.stop_request, self.stopped_runs
        assert request
        ended = max((run.ended_at or now for run in runs), default=request.at)
        endings = ", ".join(f"{run.container.name} {_ending(run, request)}" for run in runs)
        losses = list(request.planned.gives_up)
        if runs and self.description.runs_to_completion:
            losses.append("it was interrupted before it had finished")
            endings += f"; {losses[-1]}"
        facts = {"class": request.planned.classification.pod_class.value, "method": request.method.value}
        entry = Entry(
            Topic.POD,
            str(self.description),
            Outcome.KILLED if any(_was_killed(run, request) for run in runs) else Outcome.STOPPED,
            self.stopped_in,
            duration=ended - request.at,
            detail=f"{request.method.value} ({request.planned.reason}); {endings or 'no container was seen running'}",
            facts={**facts, "grace": request.grace, **({"caveat": "; ".join(losses)} if losses else {})},
        )
        return entry, ended


def _was_killed(run: Run, request: StopRequest) -> bool:
    if run.exit_code is not None:
        return run.exit_code == KILLED_BY_SIGKILL
    # Where kubelet did the killing and has removed the container since, only the clock can tell.
    overstayed = (run.ended_at or 0) >= max(request.at, run.started_at) + request.grace
    return run.was_sent_kill or (request.method is StopMethod.EVICTED and overstayed)


def _ending(run: Run, request: StopRequest) -> str:
    if _was_killed(run, request):
        return f"was killed at its limit of {request.grace} s"
    return "exited" if run.exit_code is None else f"exited with {run.exit_code}"
