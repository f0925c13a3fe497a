"""This module runs one shutdown from its trigger to its report: it begins it or takes it over, and ends it on time."""

import asyncio
import contextlib
import math
import os
import signal
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.errors import Error, StoreError
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.core.report import (
    CALLED_OFF,
    EARLIER_DRAIN,
    Outcome,
    Report,
    Result,
    Topic,
    Trigger,
    phase_title,
)
from k3s_shutdownd.core.text import a_few, in_words
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.journal import MessageId, log
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import in_thread, now, pause_while_busy, within
from k3s_shutdownd.node.facts import Occasion
from k3s_shutdownd.node.interfaces import Processes, Reports
from k3s_shutdownd.node.machine import Machine
from k3s_shutdownd.node.recovery import stop_our_containerd
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.plan import timing
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Observer, Recorder
from k3s_shutdownd.shutdown.sequence import observation, run_phases, sequence
from k3s_shutdownd.shutdown.wiring import Steps
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.run_files import DeadlineOverride, standing_announcer

_WAITS_NAMED = 3


@dataclass(frozen=True)
class Request:
    trigger: Trigger
    action: str
    at: float
    limit: float = math.inf
    delay: float = 0
    """The time of a shutdown begins to count only so many seconds later."""
    rehearses_cluster: bool = False
    """The drain acts as if every node were going down, which the others aren't told."""
    is_retiring: bool = False
    """The node won't come back, and whoever asks has agreed to lose the data on it."""
    is_by_timer: bool = False
    why_interrupted: Callable[[], str] = lambda: "it was interrupted"
    """The report quotes this if the drain's task is cancelled."""


Mode = Callable[[Steps], Awaitable[Result | None]]
"""A mode runs a list of phases. Without a result of its own, that goes by the report's entries."""


async def usual(steps: Steps) -> None:
    await run_phases(sequence(steps), steps.deadline, steps.recorder)


async def observe_only(steps: Steps) -> Result:
    await run_phases(observation(steps), steps.deadline, steps.recorder)
    return Result.OBSERVED


async def run_shutdown(
    request: Request, machine: Machine, config: Config, view: LiveView, observer: Observer, mode: Mode = usual
) -> Report:
    """Runs the sequence, or finishes what another process began. Returns by the deadline, whatever happens."""
    checkpoint = Checkpoint(machine.paths)
    await _acquire(checkpoint, request, config, machine.processes)
    try:
        earlier, began_earlier = checkpoint.load(), checkpoint.started
        if earlier and request.trigger is not Trigger.DRAIN and checkpoint.covers_shutdown(request.at):
            return earlier
        if earlier and earlier.trigger is not Trigger.DRAIN:
            if request.trigger is Trigger.DRAIN:
                raise Error("the node is shutting down already")
            recorder = Recorder(checkpoint, machine.reports, observer)
            successor = "the stop hook" if request.trigger is Trigger.STOP_HOOK else "the restarted daemon"
            recorder.remark("Resumed", f"the process that began this shutdown has died, and {successor} goes on")
        else:
            _begin(request, machine.installation.node_name or "", machine.boot_id, config, checkpoint)
            recorder = Recorder(checkpoint, machine.reports, observer)
            if earlier:
                await _note_earlier_drain(earlier, request.at - began_earlier, recorder, machine.reports)
        is_a_power_off = request.trigger is not Trigger.DRAIN
        occasion = Occasion(request.rehearses_cluster, is_a_power_off, request.is_retiring)
        deadline = Deadline.of(Timetable(config, checkpoint.limit, checkpoint.started + request.delay))
        steps = Steps(machine, view, occasion, deadline, checkpoint, recorder)
        if request.rehearses_cluster:
            steps.cluster.going_down.set()
        listener = _DeadlineListener(machine.paths, checkpoint, steps, is_a_power_off)
        try:
            await _run(observe_only if config.observe_only and is_a_power_off else mode, steps, listener)
        except asyncio.CancelledError:
            if not is_a_power_off and recorder.report.result is Result.UNFINISHED:
                recorder.remark(CALLED_OFF, request.why_interrupted())
                await recorder.conclude(deadline.within(timeouts.SETTLE), Result.CALLED_OFF)
            raise
        finally:
            machine.mounts.close()
            with recorder.despite_failure():
                stop_our_containerd(machine.processes, checkpoint)
        return recorder.report
    finally:
        checkpoint.unlock()


async def _acquire(checkpoint: Checkpoint, request: Request, config: Config, processes: Processes) -> None:
    deadline = request.at + Timetable(config, request.limit).total
    heartbeat, heard_at = None, now()
    while not checkpoint.try_lock():
        if request.trigger is Trigger.DRAIN:
            raise Error("a shutdown or another drain is under way")
        if now() + timeouts.POLL >= deadline:
            raise Error("another process is still draining the node")
        try:
            checkpoint.override_deadline(DeadlineOverride(deadline))  # A drain by hand knows nothing of logind's limit.
        except StoreError as error:
            log.warning(str(error))
        if (latest := checkpoint.last_heartbeat()) != heartbeat:
            heartbeat, heard_at = latest, now()
        left = min(deadline, checkpoint.deadline_override().deadline) - heard_at
        if heartbeat and now() >= heard_at + timing.for_a_sign_of_life(left):
            _kill_suspended_command(heartbeat.process, checkpoint, processes)
        await asyncio.sleep(timeouts.GLANCE)


def _kill_suspended_command(holder: Process, checkpoint: Checkpoint, processes: Processes) -> None:
    """Ctrl-Z can suspend a command, and so can a terminal that takes no more output.

    Its checkpoint lets us go on where it stands.
    """
    standing = checkpoint.load()
    is_a_command = standing is None or standing.trigger is Trigger.DRAIN
    if is_a_command and holder.pid != os.getpid() and processes.is_alive(holder):
        log.warning(f"Killing the k3s-shutdownd command with pid {holder.pid}, which is suspended in mid-drain")
        processes.signal(holder, signal.SIGKILL)


async def _note_earlier_drain(drain: Report, age: float, recorder: Recorder, reports: Reports) -> None:
    """That drain has done part of this shutdown's work, so a power-off is clean only if the drain was too."""
    if drain.result is Result.UNFINISHED:
        drain.call_off("its process was suspended or had died, and another took over", age)
        await within(timeouts.GLANCE, in_thread(lambda: _save_if_possible(drain, reports)))
    is_tainted = drain.problems and recorder.report.trigger is not Trigger.DRAIN
    detail = f"the node had been drained already: {drain.summary()}"
    outcome = Outcome.DEGRADED if is_tainted else Outcome.NOTED
    recorder.record(Topic.NOTE, "Earlier drain", outcome, detail, None, **{EARLIER_DRAIN: drain.id})


def _save_if_possible(report: Report, reports: Reports) -> None:
    with contextlib.suppress(StoreError):
        reports.save(report)


def _begin(request: Request, node: str, boot_id: str, config: Config, checkpoint: Checkpoint) -> None:
    seconds = request.delay + Timetable(config, request.limit).total
    report = Report(uuid.uuid4().hex, node, boot_id, request.trigger, request.action, time.time(), seconds)
    report.by_timer = request.is_by_timer
    checkpoint.begin(report, request.at, request.limit)
    log.info(
        f"{report.opening}. It ends within {in_words(seconds)}",
        message_id=MessageId.STARTED,
        shutdown_id=report.id,
        trigger=request.trigger,
        action=request.action,
    )


@dataclass
class _DeadlineListener:
    """Other processes ask a shutdown to hurry through files, since any of them may be the one that runs it."""

    paths: Paths
    checkpoint: Checkpoint
    steps: Steps
    heeds_announcements: bool
    _heeded: DeadlineOverride = field(default_factory=DeadlineOverride)

    def heed(self) -> None:
        override, steps = self.checkpoint.deadline_override(), self.steps
        # One that ran out before we began is left from a power-off that never came.
        if override != self._heeded and override.deadline > self.checkpoint.started:
            self._heeded = override
            if override.cluster:
                steps.cluster.expect_every_node_to_go(told_by=None)
            steps.deadline.shorten(override.deadline)
            steps.is_hurried.set()
            scope = ", and the whole cluster is going down" if override.cluster else ""
            total = steps.recorder.note_deadline(steps.deadline)
            steps.recorder.remark("Deadline", f"shortened to {in_words(total)}{scope}")
        if self.heeds_announcements and (announcer := standing_announcer(self.paths, now())):
            steps.cluster.expect_every_node_to_go(told_by=announcer)

    async def keep_listening(self) -> None:
        while True:
            await pause_while_busy(timeouts.POLL)
            self.heed()

    async def keep_beating(self) -> None:
        """A power-off kills a command that gives no sign of life, so this keeps its pace however busy we are."""
        while True:
            await asyncio.sleep(timeouts.POLL)
            self.checkpoint.beat()


async def _run(mode: Mode, steps: Steps, listener: _DeadlineListener) -> None:
    recorder, background = steps.recorder, Tasks(steps.recorder.record_failure)
    try:
        with contextlib.closing(steps):
            listener.heed()
            background.keep_running(listener.keep_listening)
            if recorder.report.trigger is Trigger.DRAIN:
                background.keep_running(listener.keep_beating)
            background.keep_running(recorder.keep_saving)
            background.keep_running(partial(_keep_reminding, steps.tracker, recorder, steps.deadline))
            result = await mode(steps)
        await recorder.conclude(steps.deadline.within(timeouts.CALL), result)
    finally:
        background.cancel()


def current_wait(tracker: PodTracker, recorder: Recorder) -> str:
    stopping = sorted(str(pod) for pod in tracker.running if tracker.stop_requested_at(pod))
    causes = [*([f"waiting for {a_few(stopping, 2)} to exit"] if stopping else []), *recorder.waits]
    return "; ".join(causes[:_WAITS_NAMED]) or phase_title(recorder.phase)


async def _keep_reminding(tracker: PodTracker, recorder: Recorder, deadline: Deadline) -> None:
    remind_at = now() + timeouts.CALL
    while True:
        await pause_while_busy(timeouts.MOMENT)
        recorder.note_wait(cause := current_wait(tracker, recorder))
        if now() + timeouts.TICK >= remind_at:
            remind_at = now() + timeouts.IDLE
            recorder.observer.remind(cause, deadline.left)
