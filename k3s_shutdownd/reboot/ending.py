"""A `reboot` that doesn't reboot ends here: its failure is put on the record, or it is cancelled."""

import contextlib
import signal
import time
import uuid
from collections.abc import Callable

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, ApiUnavailableError, Error, StoreError
from k3s_shutdownd.core.messages import WaitReason
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.core.report import GAVE_UP, Entry, Outcome, Report, Result, Topic, Trigger
from k3s_shutdownd.host.journal import MessageId, log
from k3s_shutdownd.host.waiting import now, retry_until, within
from k3s_shutdownd.kube.nodes import reboot_request_patch
from k3s_shutdownd.node.interfaces import OwnNode, Processes
from k3s_shutdownd.node.recovery import Recovery
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.reports import Reports
from k3s_shutdownd.store.run_files import Waiter

CANCEL = signal.SIGUSR1


def record_failure(
    reports: Reports, node: str, boot_id: str, began_at: float, cause: str, *, by_timer: bool = False
) -> Report:
    """Records it in the report of its last drain, or in a new one if it never had its turn.

    `began_at` is by the wall clock.
    """
    report, waited = None, max(0.0, round(time.time() - began_at, 3))
    with contextlib.suppress(StoreError):
        report = reports.latest()
    is_its_own = report and (report.boot_id, report.action) == (boot_id, "reboot") and report.started_at >= began_at
    if report and is_its_own and report.result is Result.CALLED_OFF:
        waited = report.duration
    else:
        report = Report(uuid.uuid4().hex, node, boot_id, Trigger.DRAIN, "reboot", began_at, waited, Result.CALLED_OFF)
        report.by_timer = by_timer
    report.entries.append(Entry(Topic.NOTE, GAVE_UP, Outcome.FAILED, at=waited, detail=cause))
    message = f"Gave up on the reboot: {cause}"
    log.warning(message, message_id=MessageId.REBOOT_FAILED, shutdown_id=report.id, outcome=report.result)
    try:
        reports.save(report)
    except StoreError as error:
        log.warning(str(error), shutdown_id=report.id)
    return report


async def announce_failure(api: OwnNode, cause: str) -> None:
    with contextlib.suppress(ApiError):
        await within(timeouts.SETTLE, api.post_event("RebootFailed", f"Gave up on the reboot: {cause}", warning=True))


async def end_waiter(waiter: Process, processes: Processes) -> None:
    """The waiter undoes its own work. One that can't, as behind a stalled terminal, is killed."""
    processes.signal(waiter, CANCEL)
    processes.signal(waiter, signal.SIGCONT)
    if not await within(timeouts.API_PATIENCE, processes.exited([waiter])):
        processes.signal(waiter, signal.SIGKILL)
        await within(timeouts.SETTLE, processes.exited([waiter]))


async def clear_away(recovery: Recovery, waiter: Waiter | None, on_wait: Callable[[str], None]) -> bool:
    """Clears away what that waiter has left, or else the lock that waits for the pods.

    Returns whether there was anything.
    """
    standing = Checkpoint(recovery.paths).load()
    is_its_drain = standing is not None and standing.is_drain_for_a_reboot
    # It has undone its drain itself, but hasn't waited for k3s to start.
    was_draining = waiter and waiter.waiting and waiter.waiting.reason == WaitReason.DRAIN and not standing
    if (is_its_drain or was_draining) and (cause := await recovery.undo_drain(timeouts.CHORE, on_wait, "cancelled")):
        raise Error(f"the reboot is cancelled, and the node is still waiting for {cause}")
    if waiter or is_its_drain:
        return True
    node = await retry_until(now() + timeouts.CALL, recovery.api.node, ApiUnavailableError)
    if node.reboot:
        await recovery.api.patch_node(reboot_request_patch(None))
    return node.reboot is not None
