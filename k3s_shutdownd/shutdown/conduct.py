"""One shutdown from its trigger to its report: beginning it or taking it over, and ending it on time."""

import asyncio
import math
import time
import uuid
from dataclasses import dataclass, replace

from k3s_shutdownd.host.journal import MessageId, log
from k3s_shutdownd.host.waiting import in_thread, now, within
from k3s_shutdownd.model.budget import budget_for
from k3s_shutdownd.model.config import Config
from k3s_shutdownd.model.errors import Error, StoreError
from k3s_shutdownd.model.report import Report, Result, Trigger
from k3s_shutdownd.shutdown.context import Observer, Shutdown
from k3s_shutdownd.shutdown.machine import Machine
from k3s_shutdownd.shutdown.mirror import Mirror
from k3s_shutdownd.shutdown.recovery import stop_our_containerd
from k3s_shutdownd.shutdown.runner import run_phase
from k3s_shutdownd.shutdown.sequence import OBSERVATION, SEQUENCE
from k3s_shutdownd.store.checkpoint import Checkpoint, Urgency

_POLL = 0.2
_TIME_TO_SAVE = 1.0


@dataclass(frozen=True)
class Request:
    trigger: Trigger
    action: str
    at: float
    limit: float = math.inf


async def conduct(request: Request, machine: Machine, config: Config, mirror: Mirror, observer: Observer) -> Report:
    """Runs the sequence, or finishes what another process began. Returns by the deadline, whatever happens."""
    checkpoint = Checkpoint(machine.paths)
    await _take_turn(request, config, checkpoint)
    try:
        earlier = checkpoint.load()
        if earlier and earlier.trigger is not Trigger.DRAIN:
            if request.trigger is Trigger.DRAIN:
                raise Error("the node is shutting down already")
            if earlier.result is not Result.UNFINISHED:
                return earlier
            shutdown = Shutdown(machine, config, checkpoint, mirror, observer)
            shutdown.remark("Resumed", f"the first process died; this one was triggered by {request.trigger.value}")
        else:
            _begin(request, machine, config, checkpoint)
            shutdown = Shutdown(machine, config, checkpoint, mirror, observer)
        await _run(shutdown)
        return shutdown.report
    finally:
        checkpoint.unlock()


async def _take_turn(request: Request, config: Config, checkpoint: Checkpoint) -> None:
    deadline = request.at + budget_for(config, request.limit).total
    while not checkpoint.try_lock():
        if request.trigger is Trigger.DRAIN:
            raise Error("a shutdown or another drain is under way")
        if now() + _POLL >= deadline:
            raise Error("another process is still draining the node")
        try:
            checkpoint.hurry(Urgency(deadline))  # A drain by hand knows nothing of logind's limit.
        except StoreError as error:
            log.warning(str(error))
        await asyncio.sleep(_POLL)


def _begin(request: Request, machine: Machine, config: Config, checkpoint: Checkpoint) -> None:
    seconds = budget_for(config, request.limit).total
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


async def _run(shutdown: Shutdown) -> None:
    report, checkpoint = shutdown.report, shutdown.checkpoint
    observing = shutdown.config.observe_only and report.trigger is not Trigger.DRAIN
    phases = OBSERVATION if observing else SEQUENCE
    saving = asyncio.Lock()
    try:
        _heed_urgency(shutdown)
        shutdown.duties.start(_listen_for_urgency(shutdown))
        shutdown.duties.start(_save_as_it_goes(shutdown, saving))
        for index, phase in enumerate(phases):
            await run_phase(shutdown, phase, phases[index + 1 :], lambda: _end_of_phases(shutdown))
        checkpoint.end(Result.OBSERVED if observing else Result.UNCLEAN if report.problems else Result.CLEAN)
        if not await within(min(5 * _TIME_TO_SAVE, shutdown.deadline - now()), _save(shutdown, saving)):
            log.warning("The report isn't on disk yet, and can't be waited for", shutdown_id=report.id)
    finally:
        for tasks in (shutdown.errands, shutdown.endings, shutdown.duties):
            tasks.cancel()
        shutdown.machine.mounts.close()
        with shutdown.despite_failure():
            stop_our_containerd(shutdown.machine, checkpoint)
    (log.warning if report.result is Result.UNCLEAN else log.info)(
        f"Finished: {report.summary()}",
        message_id=MessageId.FINISHED,
        shutdown_id=report.id,
        outcome=report.result,
        duration=report.duration,
    )


def _end_of_phases(shutdown: Shutdown) -> float:
    return shutdown.deadline - min(_TIME_TO_SAVE, shutdown.budget.total / 20)


def _heed_urgency(shutdown: Shutdown) -> None:
    urgency = shutdown.checkpoint.urgency()
    # One that ran out before we began is left from a power-off that never came.
    if urgency != shutdown.urgency and urgency.deadline > shutdown.checkpoint.started:
        shutdown.urgency = urgency
        shutdown.report.deadline = shutdown.budget.total
        scope = ", and the whole cluster is going down" if urgency.cluster else ""
        shutdown.remark("Deadline", f"now {shutdown.budget.total:.0f} s after the trigger{scope}")
        shutdown.hurried.set()


async def _listen_for_urgency(shutdown: Shutdown) -> None:
    while True:
        await asyncio.sleep(_POLL)
        _heed_urgency(shutdown)


async def _save_as_it_goes(shutdown: Shutdown, saving: asyncio.Lock) -> None:
    """So that after a power cut the report tells how far we had come."""
    saved = None
    while True:
        if saved != len(shutdown.report.entries):
            saved = len(shutdown.report.entries)
            if not await _save(shutdown, saving):
                return
        await asyncio.sleep(2 * _TIME_TO_SAVE)


async def _save(shutdown: Shutdown, saving: asyncio.Lock) -> bool:
    async with saving:
        snapshot = replace(shutdown.report, entries=list(shutdown.report.entries))
        try:
            await in_thread(lambda: shutdown.machine.reports.save(snapshot))
        except Exception as error:  # noqa: BLE001 - the drain goes on without its report
            log.warning(f"The report is in the journal only: {shutdown.explain(error)}", shutdown_id=snapshot.id)
            return False
        return True
