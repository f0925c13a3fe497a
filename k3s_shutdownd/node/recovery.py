"""This module brings the node back into service, after a boot, a drain or a shutdown that was called off."""

import contextlib
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, ApiRefusedError, Error, StoreError, SystemdError
from k3s_shutdownd.core.installation import Installation
from k3s_shutdownd.core.messages import CordonRecord
from k3s_shutdownd.core.nodes import MAINTENANCE_ANNOTATION, Node
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.core.report import OUTAGE, Entry, Outcome, Report, Result, Topic, Trigger
from k3s_shutdownd.core.text import in_words
from k3s_shutdownd.host.journal import MessageId, log
from k3s_shutdownd.host.waiting import in_thread, now, retry_until, wait_until_clear, within
from k3s_shutdownd.kube.nodes import DAEMON_STATUS, cordon_patch, reboot_request_patch, uncordon_patch
from k3s_shutdownd.node.interfaces import Api, Processes, Reports, Systemd
from k3s_shutdownd.node.inventory import PodFinder
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.store.checkpoint import Checkpoint, Step
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import note_in_service
from k3s_shutdownd.store.run_files import read_status


def our_containerd(checkpoint: Checkpoint) -> list[Process]:
    """Returns each containerd that we have started. At most one is alive."""
    return [Process(int(pid), started) for pid, started in checkpoint.values(Step.CONTAINERD).items()]


def stop_our_containerd(processes: Processes, checkpoint: Checkpoint) -> list[Process]:
    """Sends KILL, as k3s does: containerd keeps nothing in memory that it needs."""
    ours = our_containerd(checkpoint)
    for process in ours:
        processes.signal(process, signal.SIGKILL)
    return ours


@dataclass(frozen=True)
class Recovery:
    installation: Installation
    boot_id: str
    paths: Paths
    api: Api
    systemd: Systemd
    processes: Processes
    reports: Reports

    async def restore_k3s(self, checkpoint: Checkpoint, cause: str = "") -> None:
        """Undoes what a shutdown did on the node itself. The caller holds the checkpoint lock."""
        stopped, has_rebooted = checkpoint.values(Step.K3S_STOPPED), checkpoint.has(Step.SYSTEM_STOPPED)
        unit = stopped.get("") or self.installation.unit
        await within(timeouts.SETTLE, self.processes.exited(stop_our_containerd(self.processes, checkpoint)))
        try:
            await self.systemd.restore_stop_settings(unit)
        except SystemdError as error:
            log.warning(f"{unit} has its own stop settings again only after a daemon-reload: {error}")
        if stopped and not has_rebooted:
            await self.systemd.start(unit)
        if (report := checkpoint.report) and not has_rebooted and (why := _why_called_off(report, cause)):
            log.warning(f"Returning to service: {why}", shutdown_id=report.id, outcome=Result.CALLED_OFF)
            report.call_off(why, now() - checkpoint.started)
            await self._save(report)
        checkpoint.discard()
        await within(timeouts.SETTLE, in_thread(lambda: note_in_service(self.paths, self.boot_id)))

    async def undo_abandoned_reboot(self) -> None:
        """Ends the drain of a `reboot` that has died. Nobody else would end that drain, or free its lock."""
        checkpoint = Checkpoint(self.paths)
        if await self.systemd.is_stopping() or not checkpoint.try_lock():
            return
        try:
            drain = checkpoint.load()
            if drain and drain.is_drain_for_a_reboot and not checkpoint.covers_shutdown(now()):
                await self.restore_k3s(checkpoint, "`k3s-shutdownd reboot` has died")
        finally:
            checkpoint.unlock()

    async def return_to_service(self, node: Node, *, stay_cordoned: bool = False) -> str | None:
        """Lifts our cordon if the time has come. If not, it says what we are waiting for."""
        checkpoint = Checkpoint(self.paths)
        if standing := checkpoint.load():
            if standing.trigger is Trigger.DRAIN:
                return await self._notice_end_of_drain(node, checkpoint)
            return "the shutdown to end" if node.cordon_record else None
        record = node.cordon_record or node.unrecorded
        if node.maintenance:
            if not node.cordoned:
                ids = (record.shutdown_id, record.boot_id) if record else ("", "")
                await self.api.patch_node(cordon_patch(node, *ids, exclude=False))
            return _cordon_of(node)
        if record is None:
            return None
        # If someone has uncordoned the node, the record goes at once, or it would claim their next cordon as ours.
        if node.cordoned:
            if stay_cordoned and record.shutdown_id and await self._has_booted_since(node, record):
                return "`k3s-shutdownd resume`, since stayCordoned is set"
            if not node.ready or node.boot_id != self.boot_id:
                return "kubelet to report Ready from this boot"
            if record.boot_id == self.boot_id and (rest := await self._rest_of_the_drain()):
                return rest
        try:
            await self.api.patch_node(uncordon_patch(node, record))
        except ApiRefusedError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            return "the uncordon"  # kubelet has just changed the Node, so the caller looks at it again.
        await self._publish(node, record)
        return None

    async def undo_drain(self, timeout: float, on_wait: Callable[[str], None], cause: str = "") -> str | None:
        """Starts k3s again, and waits until our cordon is lifted. Returns what the daemon is left to wait for."""
        checkpoint, unit = Checkpoint(self.paths), self.installation.unit
        if not checkpoint.try_lock():
            raise Error("a drain or a shutdown is still under way")
        try:
            standing = checkpoint.load()
            if standing and standing.trigger is not Trigger.DRAIN:
                raise Error("the node is shutting down")
            await self.restore_k3s(checkpoint, cause)
        finally:
            checkpoint.unlock()
        state = await self.systemd.unit_state(unit)
        if not (state.wanted or state.has_job):
            raise Error(f"{unit} was stopped by someone else; start it, and the node returns to service")
        return await wait_until_clear(self._try_to_return, now() + timeout, timeouts.POLL, on_wait)

    async def uncordon(self) -> None:
        """Lifts our cordon at once, whatever the state of the node."""

        async def lift() -> None:
            node = await self.api.node()
            if record := node.cordon_record or node.unrecorded:
                await self.api.patch_node(uncordon_patch(node, record))
            if read_status(self.paths) is None:  # Nobody is left to keep these true.
                if node.daemon_status:
                    await self.api.patch_node(DAEMON_STATUS.patch(None))
                if node.is_returning:
                    await self.api.patch_node(reboot_request_patch(None))

        if name := self.installation.node_name:
            try:
                await retry_until(now() + timeouts.CALL, lift, ApiError)
            except ApiError as error:
                fix = f"if {name} is cordoned, run `kubectl uncordon {name}`"
                raise Error(f"can't reach the API ({error}); {fix}") from error

    async def why_not_in_service(self, view: LiveView, pods: PodFinder) -> str | None:
        """Says what to wait for before the node can take pods. The view must be following this node."""
        if cause := await self.why_not_reported(view, pods):
            return cause
        return _cordon_of(view.node) if view.node and (view.node.cordoned or view.node.has_outdated_taints) else None

    async def why_not_reported(self, view: LiveView, pods: PodFinder) -> str | None:
        """Says what to wait for before the API's word on this node and its pods is true again."""
        unit, node = self.installation.unit, view.node
        if not await self._k3s_runs():
            return f"{unit} to start"
        if not (node and view.own_node.fresh and view.pods.fresh):
            return f"the API ({view.own_node.problem})" if view.own_node.problem else "the API"
        if not node.ready or node.boot_id != self.boot_id:
            return "kubelet to report Ready from this boot"
        # Until then, PDBs count pods as healthy that the reboot has ended.
        if any(map(_is_stale, (await pods.take_inventory(view.pods.items.values())).pods)):
            return "kubelet to report on its pods"
        return None

    async def _try_to_return(self) -> str | None:
        """A node that is under maintenance is as far back as it is meant to come."""
        try:
            node = await self.api.node()
            return None if node.maintenance else await self.return_to_service(node)
        except ApiError as error:
            return f"the API ({error})"

    async def _rest_of_the_drain(self) -> str | None:
        """Says what to wait for if the node hasn't booted since it was cordoned."""
        # Ready may be left over from before a drain that never got to clear it.
        if not await self._k3s_runs():
            return f"{self.installation.unit} to start"
        if pod := await self._still_stopping():
            return f"{pod} to stop, since its replacement could start beside it"
        return None

    async def _still_stopping(self) -> Pod | None:
        """A called-off drain may have evicted it. A volume that attaches to one node keeps out only other nodes."""
        leaving = (pod for pod in await self.api.pods() if pod.terminating and not pod.finished)
        return next(
            (pod for pod in leaving if pod.claims and time.time() < pod.grace_ends + timeouts.KUBELET_CYCLE), None
        )

    async def _notice_end_of_drain(self, node: Node, checkpoint: Checkpoint) -> str | None:
        """Someone may uncordon the node and start k3s by hand, in either order."""
        if not (node.cordoned and node.cordon_record) and not checkpoint.current_phase() and checkpoint.try_lock():
            try:
                if node.cordon_record:
                    await self.api.patch_node(uncordon_patch(node, node.cordon_record))
                if node.ready and checkpoint.load() and await self._k3s_runs():
                    log.info("The drain is over, since k3s runs and the node is uncordoned")
                    await self.restore_k3s(checkpoint)
                    return None
            finally:
                checkpoint.unlock()
        if checkpoint.current_phase():
            return "the drain to end"
        is_for_a_reboot = checkpoint.report and checkpoint.report.is_drain_for_a_reboot
        return "the reboot" if is_for_a_reboot else "`k3s-shutdownd resume`"

    async def _has_booted_since(self, node: Node, record: CordonRecord) -> bool:
        """A soft reboot keeps the boot id. Then it shows by a shutdown that is over, and wasn't called off."""
        if record.boot_id != self.boot_id:
            return True
        report = await self._report_of(node, record)
        return report.action != "drain" and report.result not in (Result.CALLED_OFF, Result.UNFINISHED)

    async def _k3s_runs(self) -> bool:
        return (await self.systemd.unit_state(self.installation.unit)).active

    async def _publish(self, node: Node, record: CordonRecord) -> None:
        if not record.shutdown_id:  # It was for a maintenance, or someone has removed the record.
            log.info("The node is uncordoned", message_id=MessageId.RETURNED)
            return
        report = await self._report_of(node, record)
        stays_cordoned = node.cordoned and not record.cordon
        await self._note_time_out_of_service(report, stays_cordoned=stays_cordoned)
        state = "The node is back" + (", and still cordoned by someone else" if stays_cordoned else " in service")
        message = f"{state}. Last shutdown: {report.summary()}"
        log.info(message, message_id=MessageId.RETURNED, shutdown_id=report.id, outcome=report.result)
        with contextlib.suppress(ApiError):
            await self.api.post_event("ReturnedToService", message, warning=report.result.is_troubled)

    async def _note_time_out_of_service(self, report: Report, *, stays_cordoned: bool) -> None:
        """Only the wall clock spans a boot. One that has gone back tells nothing."""
        seconds = time.time() - report.started_at
        if report.result in (Result.CLEAN, Result.UNCLEAN) and seconds > report.duration:
            detail = f"back after {in_words(seconds)}" + ("; still cordoned" if stays_cordoned else "")
            outage = Entry(Topic.NOTE, f"{OUTAGE}this node", Outcome.NOTED, at=report.duration, detail=detail)
            await amend_report(self.reports, report.id, lambda stored: stored.entries.append(outage))

    async def _report_of(self, node: Node, record: CordonRecord) -> Report:
        with contextlib.suppress(StoreError):
            if report := await in_thread(lambda: self.reports.find(record.shutdown_id)):
                return report
        detail = "the node was cordoned, but no report of that shutdown can be read; see the journal"
        entries = [Entry(Topic.NOTE, "Report", Outcome.FAILED, detail=detail)]
        report = Report(
            record.shutdown_id, node.name, record.boot_id, Trigger.LOGIND, "shutdown", time.time(), 0, entries=entries
        )
        if record.shutdown_id:
            await self._save(report)
        return report

    async def _save(self, report: Report) -> None:
        try:
            await within(timeouts.SETTLE, in_thread(lambda: self.reports.save(report)))
        except StoreError as error:
            log.warning(str(error), shutdown_id=report.id)


async def amend_report(reports: Reports, shutdown_id: str, change: Callable[[Report], None]) -> None:
    """Nothing depends on it, so a failure is only logged."""
    try:
        await within(timeouts.SETTLE, in_thread(lambda: reports.amend(shutdown_id, change)))
    except StoreError as error:
        log.warning(str(error), shutdown_id=shutdown_id)


def _why_called_off(report: Report, cause: str) -> str | None:
    """Returns None for a drain that has run its course, and for one that has said why already."""
    if report.trigger is not Trigger.DRAIN:
        return "the shutdown was called off"
    if report.result is Result.CALLED_OFF or (report.action != "reboot" and report.result is not Result.UNFINISHED):
        return None
    return cause or "its process has died"


def _cordon_of(node: Node) -> str:
    if node.maintenance:
        return f"the annotation {MAINTENANCE_ANNOTATION} to be removed ({node.maintenance})"
    if not node.cordoned:
        return "the control plane to lift its taints"
    is_ours = node.cordon_record and node.cordon_record.cordon
    return "the uncordon" if is_ours else f"someone else's cordon to be lifted (kubectl uncordon {node.name})"


def _is_stale(pod: Pod) -> bool:
    return pod.ready and not pod.terminating and not any(each.id in (pod.reported or ()) for each in pod.containers)
