"""The way back into service, after a boot, a drain or a shutdown that was called off."""

import contextlib
import signal
import time

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, StoreError, SystemdError
from k3s_shutdownd.core.messages import CordonRecord
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.core.report import CALLED_OFF, OUTAGE, Entry, Outcome, Report, Result, Topic, Trigger
from k3s_shutdownd.core.text import format_duration
from k3s_shutdownd.host.journal import MessageId, log
from k3s_shutdownd.host.waiting import in_thread, now, within
from k3s_shutdownd.kube.nodes import uncordon_patch
from k3s_shutdownd.node.inventory import take_inventory
from k3s_shutdownd.node.machine import Machine
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.store.checkpoint import Checkpoint, Step
from k3s_shutdownd.store.reports import note_in_service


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
    stopped, has_rebooted = checkpoint.values(Step.K3S_STOPPED), checkpoint.has(Step.SYSTEM_STOPPED)
    unit = stopped.get("") or machine.installation.unit
    await within(timeouts.SETTLE, machine.processes.exited(stop_our_containerd(machine, checkpoint)))
    try:
        await machine.systemd.restore_stop_settings(unit)
    except SystemdError as error:
        log.warning(f"{unit} has its own stop settings again only after a daemon-reload: {error}")
    if stopped and not has_rebooted:
        await machine.systemd.start(unit)
    if (report := checkpoint.report) and report.trigger is not Trigger.DRAIN and not has_rebooted:
        detail = "the shutdown was called off; returning to service"
        log.warning(detail.capitalize(), shutdown_id=report.id, outcome=Result.CALLED_OFF)
        report.result = Result.CALLED_OFF
        report.entries.append(
            Entry(Topic.NOTE, CALLED_OFF, Outcome.NOTED, at=now() - checkpoint.started, detail=detail)
        )
        await _save(machine, report)
    checkpoint.discard()
    await within(timeouts.SETTLE, in_thread(lambda: note_in_service(machine.paths, machine.boot_id)))


async def undo_abandoned_reboot(machine: Machine) -> None:
    """For a `reboot` that has died after it began to drain. Nobody else would end that drain, or give up its turn."""
    checkpoint = Checkpoint(machine.paths)
    if await machine.systemd.is_stopping() or not checkpoint.try_lock():
        return
    try:
        drain = checkpoint.load()
        is_its_drain = drain and (drain.trigger, drain.action) == (Trigger.DRAIN, "reboot")
        if is_its_drain and not checkpoint.covers_shutdown(now()):
            log.warning("`k3s-shutdownd reboot` has died; returning to service")
            await restore_k3s(machine, checkpoint)
    finally:
        checkpoint.unlock()


async def return_to_service(machine: Machine, node: Node, *, stay_cordoned: bool = False) -> str | None:
    """Lifts our marks if the time has come. If not, says what we are waiting for."""
    checkpoint = Checkpoint(machine.paths)
    if standing := checkpoint.load():
        if standing.trigger is Trigger.DRAIN:
            return await _notice_end_of_drain(machine, node, checkpoint)
        return "the shutdown to end" if node.cordon_record else None
    if node.cordon_record is None:
        return None
    # If someone has uncordoned the node, the record goes at once, or it would claim their next cordon as ours.
    if node.cordoned:
        if stay_cordoned and await _has_booted_since(machine, node, node.cordon_record):
            return "`k3s-shutdownd resume`, since stayCordoned is set"
        if not node.ready or node.boot_id != machine.boot_id:
            return "kubelet to report Ready from this boot"
        if node.cordon_record.boot_id == machine.boot_id and (rest := await _rest_of_the_drain(machine)):
            return rest
    await machine.api.patch_node(uncordon_patch(node, node.cordon_record))
    await _publish(machine, node, node.cordon_record)
    return None


async def _rest_of_the_drain(machine: Machine) -> str | None:
    """What to wait for if the node hasn't booted since it was cordoned."""
    # Ready may be left over from before a drain that never got to clear it.
    if not await _k3s_runs(machine):
        return f"{machine.installation.unit} to start"
    if pod := await _still_stopping(machine):
        return f"{pod} to stop, since its replacement could start beside it"
    return None


async def _still_stopping(machine: Machine) -> Pod | None:
    """A drain that is called off may have evicted it. A volume that attaches to one node keeps out only other nodes."""
    leaving = (pod for pod in await machine.api.pods() if pod.terminating and not pod.finished)
    return next((pod for pod in leaving if pod.claims and time.time() < pod.grace_ends + timeouts.KUBELET_CYCLE), None)


async def _notice_end_of_drain(machine: Machine, node: Node, checkpoint: Checkpoint) -> str | None:
    """Someone may uncordon the node and start k3s by hand, in either order."""
    if not (node.cordoned and node.cordon_record) and not checkpoint.current_phase() and checkpoint.try_lock():
        try:
            if node.cordon_record:
                await machine.api.patch_node(uncordon_patch(node, node.cordon_record))
            if node.ready and checkpoint.load() and await _k3s_runs(machine):
                log.info("The drain is over, since k3s runs and our cordon has gone")
                await restore_k3s(machine, checkpoint)
                return None
        finally:
            checkpoint.unlock()
    return "`k3s-shutdownd resume`"


async def _has_booted_since(machine: Machine, node: Node, record: CordonRecord) -> bool:
    """A soft reboot keeps the boot id. Then it shows by a shutdown that is over, and wasn't called off."""
    if record.boot_id != machine.boot_id:
        return True
    report = await _report_of(machine, node, record)
    return report.action != "drain" and report.result not in (Result.CALLED_OFF, Result.UNFINISHED)


async def _k3s_runs(machine: Machine) -> bool:
    return (await machine.systemd.unit_state(machine.installation.unit)).active


async def _publish(machine: Machine, node: Node, record: CordonRecord) -> None:
    report = await _report_of(machine, node, record)
    await _note_time_out_of_service(machine, report)
    kept = node.cordoned and not record.cordon
    state = "Our marks are lifted; the cordon is someone else's and stays" if kept else "The node is back in service"
    message = f"{state}. Last shutdown: {report.summary()}"
    log.info(message, message_id=MessageId.RETURNED, shutdown_id=report.id, outcome=report.result)
    with contextlib.suppress(ApiError):
        await machine.api.post_event("ReturnedToService", message, warning=report.result.is_troubled)


async def _note_time_out_of_service(machine: Machine, report: Report) -> None:
    """Only the wall clock spans a boot. One that has gone back tells nothing."""
    seconds = time.time() - report.started_at
    if report.result in (Result.CLEAN, Result.UNCLEAN) and seconds > report.duration:
        detail = f"{format_duration(round(seconds))}, from the trigger until our cordon was lifted"
        report.entries.append(Entry(Topic.NOTE, f"{OUTAGE}this node", Outcome.NOTED, at=report.duration, detail=detail))
        await _save(machine, report)


async def _report_of(machine: Machine, node: Node, record: CordonRecord) -> Report:
    with contextlib.suppress(StoreError):
        if report := await in_thread(lambda: machine.reports.find(record.shutdown_id)):
            return report
    detail = "the node was cordoned, but no report of that shutdown can be read; see the journal"
    entries = [Entry(Topic.NOTE, "Report", Outcome.FAILED, detail=detail)]
    report = Report(
        record.shutdown_id, node.name, record.boot_id, Trigger.LOGIND, "shutdown", time.time(), 0, entries=entries
    )
    if record.shutdown_id:
        await _save(machine, report)
    return report


async def _save(machine: Machine, report: Report) -> None:
    try:
        await within(timeouts.SETTLE, in_thread(lambda: machine.reports.save(report)))
    except StoreError as error:
        log.warning(str(error), shutdown_id=report.id)


async def why_not_in_service(machine: Machine, view: LiveView) -> str | None:
    """Says what to wait for. The cache must be following the API."""
    unit, node = machine.installation.unit, view.node
    if not (await machine.systemd.unit_state(unit)).active:
        return f"{unit} to start"
    if not (node and view.nodes.fresh and view.pods.fresh):
        return f"the API ({view.nodes.problem})" if view.nodes.problem else "the API"
    if not node.ready or node.boot_id != machine.boot_id:
        return "kubelet to report Ready from this boot"
    if node.cordoned or node.has_outdated_taints:
        return _cordon_of(node)
    # Until then, budgets count pods as healthy that the reboot has ended.
    if any(map(_is_stale, (await take_inventory(machine, view.pods.items.values())).pods)):
        return "kubelet to report on its pods"
    return None


def _cordon_of(node: Node) -> str:
    if not node.cordoned:
        return "the control plane to lift its taints"
    is_ours = node.cordon_record and node.cordon_record.cordon
    return (
        "our cordon to be lifted" if is_ours else f"someone else's cordon to be lifted (kubectl uncordon {node.name})"
    )


def _is_stale(pod: Pod) -> bool:
    return pod.ready and not pod.terminating and not any(each.id in (pod.reported or ()) for each in pod.containers)
