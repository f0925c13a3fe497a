"""The way back, after a boot, a drain or a shutdown that was called off."""

import asyncio
import contextlib
import signal
import time

from k3s_shutdownd.host.journal import MessageId, log
from k3s_shutdownd.host.waiting import in_thread, now, within
from k3s_shutdownd.model.errors import ApiError, StoreError
from k3s_shutdownd.model.nodes import Marks, Node, lift_patch
from k3s_shutdownd.model.processes import Process
from k3s_shutdownd.model.report import Entry, Outcome, Report, Result, Topic, Trigger
from k3s_shutdownd.shutdown.cache import Cache
from k3s_shutdownd.shutdown.machine import Machine
from k3s_shutdownd.store.checkpoint import Checkpoint, Step

_CONTAINERD_TIMEOUT = 2.0
_SAVE_TIMEOUT = 2.0
_TAINT_PATIENCE = 2.0


def our_containerd(checkpoint: Checkpoint) -> list[Process]:
    """Each that we have started. At most one is alive."""
    return [Process(int(pid), started) for pid, started in checkpoint.values(Step.CONTAINERD).items()]


def stop_our_containerd(machine: Machine, checkpoint: Checkpoint) -> list[Process]:
    """KILL, as k3s does it: containerd keeps nothing in memory that it needs."""
    ours = our_containerd(checkpoint)
    for process in ours:
        machine.processes.signal(process, signal.SIGKILL)
    return ours


async def restore_k3s(machine: Machine, checkpoint: Checkpoint) -> None:
    """Undoes what a shutdown did on the node itself. The caller holds the checkpoint lock."""
    await within(_CONTAINERD_TIMEOUT, machine.processes.exited(stop_our_containerd(machine, checkpoint)))
    if checkpoint.has(Step.K3S_STOPPED):
        await machine.systemd.start(machine.installation.unit)
    if (report := checkpoint.report) and report.trigger is not Trigger.DRAIN:
        detail = "the shutdown was called off; returning to service"
        log.warning(detail.capitalize(), shutdown_id=report.id, outcome=Result.CALLED_OFF)
        report.result = Result.CALLED_OFF
        report.entries.append(
            Entry(Topic.NOTE, "Called off", Outcome.NOTED, at=now() - checkpoint.started, detail=detail)
        )
        await _save(machine, report)
    checkpoint.discard()


async def return_to_service(machine: Machine, node: Node, *, stay_cordoned: bool = False) -> str | None:
    """Lifts our marks if the time has come. If not, says what we are waiting for."""
    if node.marks is None:
        return None
    if standing := Checkpoint(machine.paths).load():
        return "`k3s-shutdownd resume`" if standing.trigger is Trigger.DRAIN else "the shutdown to end"
    # If someone has uncordoned the node, the record goes at once, or it would claim their next cordon as ours.
    if node.cordoned:
        if stay_cordoned and node.marks.boot_id != machine.boot_id:
            return "`k3s-shutdownd resume`, since stayCordoned is set"
        if not node.ready or node.boot_id != machine.boot_id:
            return "kubelet to report Ready from this boot"
        # Ready may be left over from before a drain that never got to clear it.
        if (
            node.marks.boot_id == machine.boot_id
            and not (await machine.systemd.unit_state(machine.installation.unit)).active
        ):
            return f"{machine.installation.unit} to start"
    await machine.api.patch_node(lift_patch(node, node.marks))
    await _publish(machine, node, node.marks)
    return None


async def see_taints_lifted(machine: Machine, cache: Cache) -> None:
    """If a webhook that is still starting refuses the control plane's one try, the next comes with the next change."""
    while True:
        await asyncio.sleep(_TAINT_PATIENCE)
        if not (cache.node and cache.node.has_outdated_taints):
            return
        with contextlib.suppress(ApiError):
            await machine.api.touch_node()


async def _publish(machine: Machine, node: Node, marks: Marks) -> None:
    report = await _report_of(machine, node, marks)
    kept = node.cordoned and not marks.cordon
    state = "Our marks are lifted; the cordon is someone else's and stays" if kept else "The node is back in service"
    message = f"{state}. Last shutdown: {report.summary()}"
    troubled = report.result in (Result.UNCLEAN, Result.UNFINISHED)
    log.info(message, message_id=MessageId.RETURNED, shutdown_id=report.id, outcome=report.result)
    with contextlib.suppress(ApiError):
        await machine.api.post_event("ReturnedToService", message, warning=troubled)


async def _report_of(machine: Machine, node: Node, marks: Marks) -> Report:
    with contextlib.suppress(StoreError):
        if report := await in_thread(lambda: machine.reports.find(marks.shutdown_id)):
            return report
    detail = "the node was cordoned, but no report of that shutdown can be read; see the journal"
    entries = [Entry(Topic.NOTE, "Report", Outcome.FAILED, detail=detail)]
    report = Report(
        marks.shutdown_id, node.name, marks.boot_id, Trigger.LOGIND, "shutdown", time.time(), 0, entries=entries
    )
    if marks.shutdown_id:
        await _save(machine, report)
    return report


async def _save(machine: Machine, report: Report) -> None:
    try:
        await within(_SAVE_TIMEOUT, in_thread(lambda: machine.reports.save(report)))
    except StoreError as error:
        log.warning(str(error), shutdown_id=report.id)
