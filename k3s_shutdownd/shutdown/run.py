"""One shutdown from its trigger to its report: beginning it or taking it over, and ending it on time."""

import asyncio
import contextlib
import math
import time
import uuid
from dataclasses import dataclass
from functools import partial

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.errors import Error, StoreError
from k3s_shutdownd.core.report import Report, Result, Trigger
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.journal import MessageId, log
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import first_of, now
from k3s_shutdownd.node.machine import Machine
from k3s_shutdownd.node.recovery import stop_our_containerd
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.pods.tracker import PodTracker, keep_reminding
from k3s_shutdownd.shutdown.recorder import Observer, Recorder
from k3s_shutdownd.shutdown.sequence import observation, run_phases, sequence
from k3s_shutdownd.shutdown.veto import Veto
from k3s_shutdownd.shutdown.wiring import wire
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.run_files import DeadlineOverride, standing_announcer


@dataclass(frozen=True)
class Request:
    trigger: Trigger
    action: str
    at: float
    limit: float = math.inf
    patience: float = 0
    """If given, a budget that doesn't yield in so many seconds calls the drain off."""
    rehearses_cluster: bool = False
    """As if every node were going down, which the others aren't told."""
    is_retiring: bool = False
    """The node won't come back, and whoever asks has agreed to lose the data on it."""


async def run_shutdown(
    request: Request, machine: Machine, config: Config, view: LiveView, observer: Observer
) -> Report:
    """Runs the sequence, or finishes what another process began. Returns by the deadline, whatever happens."""
    checkpoint = Checkpoint(machine.paths)
    await _take_turn(request, config, checkpoint)
    try:
        earlier = checkpoint.load()
        if earlier and request.trigger is not Trigger.DRAIN and checkpoint.covers_shutdown(request.at):
            return earlier
        if earlier and earlier.trigger is not Trigger.DRAIN:
            if request.trigger is Trigger.DRAIN:
                raise Error("the node is shutting down already")
            recorder = Recorder(checkpoint, machine.reports, observer)
            recorder.remark("Resumed", f"the first process died; this one was triggered by {request.trigger.value}")
        else:
            _begin(request, machine, config, checkpoint)
            recorder = Recorder(checkpoint, machine.reports, observer)
        timetable = Timetable(config, checkpoint.limit, checkpoint.started, patience=request.patience)
        cluster = Cluster(machine.api, view, checkpoint, recorder)
        if request.rehearses_cluster:
            cluster.going_down.set()
        await _run(request, machine, Deadline.of(timetable), cluster, checkpoint, recorder)
        return recorder.report
    finally:
        checkpoint.unlock()


async def _take_turn(request: Request, config: Config, checkpoint: Checkpoint) -> None:
    deadline = request.at + Timetable(config, request.limit).total
    while not checkpoint.try_lock():
        if request.trigger is Trigger.DRAIN:
            raise Error("a shutdown or another drain is under way")
        if now() + timeouts.GLANCE >= deadline:
            raise Error("another process is still draining the node")
        try:
            checkpoint.override_deadline(DeadlineOverride(deadline))  # A drain by hand knows nothing of logind's limit.
        except StoreError as error:
            log.warning(str(error))
        await asyncio.sleep(timeouts.GLANCE)


def _begin(request: Request, machine: Machine, config: Config, checkpoint: Checkpoint) -> None:
    seconds = Timetable(config, request.limit, patience=request.patience).total
    node = machine.installation.node_name or ""
    report = Report(uuid.uuid4().hex, node, machine.boot_id, request.trigger, request.action, time.time(), seconds)
    checkpoint.begin(report, request.at, request.limit)
    log.info(
        f"Draining the node for {request.action} within {seconds:.0f} s (trigger: {request.trigger.value})",
        message_id=MessageId.STARTED,
        shutdown_id=report.id,
        trigger=request.trigger,
        action=request.action,
    )


async def _run(
    request: Request, machine: Machine, deadline: Deadline, cluster: Cluster, checkpoint: Checkpoint, recorder: Recorder
) -> None:
    tracker = PodTracker(machine.pod_finder, cluster.view, checkpoint, recorder, deadline)
    observing = deadline.timetable.config.observe_only and recorder.report.trigger is not Trigger.DRAIN
    veto, result = Veto(deadline, recorder), Result.OBSERVED if observing else None
    override, background = (
        _DeadlineListener(machine.paths, checkpoint, deadline, cluster, recorder),
        Tasks(recorder.record_failure),
    )
    try:
        override.heed()
        background.keep_running(override.keep_listening)
        background.keep_running(recorder.keep_saving)
        background.keep_running(partial(keep_reminding, tracker, recorder, deadline))
        with (
            contextlib.closing(cluster),
            contextlib.closing(tracker),
            wire(
                machine, deadline, cluster, tracker, checkpoint, recorder, veto, is_retiring=request.is_retiring
            ) as phases,
        ):
            work = run_phases(observation(phases) if observing else sequence(phases), deadline, recorder)
            if await first_of(work, veto.was_cast()) == 1:
                result = Result.CALLED_OFF
        await recorder.conclude(deadline.within(timeouts.CALL), result)
    finally:
        background.cancel()
        machine.mounts.close()
        with recorder.despite_failure():
            stop_our_containerd(machine.processes, checkpoint)


@dataclass
class _DeadlineListener:
    paths: Paths
    checkpoint: Checkpoint
    deadline: Deadline
    cluster: Cluster
    recorder: Recorder
    _heeded: DeadlineOverride = DeadlineOverride()  # noqa: RUF009 - it is frozen

    def heed(self) -> None:
        override = self.checkpoint.deadline_override()
        # One that ran out before we began is left from a power-off that never came.
        if override != self._heeded and override.deadline > self.checkpoint.started:
            self._heeded = override
            if override.cluster:
                self.cluster.expect_every_node_to_go(told_by=None)
            self.deadline.shorten(override.deadline)
            total = self.recorder.report.deadline = self.deadline.timetable.end() - self.checkpoint.started
            scope = ", and the whole cluster is going down" if override.cluster else ""
            self.recorder.remark("Deadline", f"now {total:.0f} s after the trigger{scope}")
        if announcer := standing_announcer(self.paths, now()):
            self.cluster.expect_every_node_to_go(told_by=announcer)

    async def keep_listening(self) -> None:
        while True:
            await asyncio.sleep(timeouts.GLANCE)
            self.heed()
