"""What the daemon sees to between shutdowns: its word on its own Node, the other nodes' word, and the end of a boot."""

import asyncio
import contextlib
import time
import uuid

from k3s_shutdownd import __version__
from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, Error, StoreError
from k3s_shutdownd.core.messages import LastShutdown, PublishedStatus
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.report import Entry, Outcome, Report, Result, Topic, Trigger
from k3s_shutdownd.daemon.state import State
from k3s_shutdownd.host.journal import MessageId, log
from k3s_shutdownd.host.waiting import all_of, first_of, now, retry_forever
from k3s_shutdownd.kube.informer import Informer
from k3s_shutdownd.kube.nodes import DAEMON_STATUS, end_reboot_request_patch
from k3s_shutdownd.node.interfaces import Proxy
from k3s_shutdownd.node.machine import Machine
from k3s_shutdownd.node.recovery import undo_abandoned_reboot, why_not_in_service
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import Reports, last_boot, note_in_service
from k3s_shutdownd.store.run_files import drop_announcement, keep_announcement

_DETAIL = "it ended without a drain, as after a power cut, a crash or a forced reboot; no pod was told to stop"


async def keep_status_published(machine: Machine, view: LiveView, state: State) -> None:
    while True:
        state.published.clear()
        changed = view.nodes.changed()
        await retry_forever(lambda: publish_status(machine, view, state), lambda _: None)
        await first_of(changed.wait(), state.published.wait())


async def publish_status(machine: Machine, view: LiveView, state: State) -> None:
    """A shutdown under way publishes its own result."""
    checkpoint = Checkpoint(machine.paths)
    is_at_work = state.shutting_down or (checkpoint.load() and checkpoint.current_phase())
    if view.node and view.nodes.fresh and not is_at_work:
        last = LastShutdown.of(report) if (report := await state.last_report()) else None
        daemon_status = PublishedStatus(__version__, machine.boot_id, state.status.protection, last)
        if view.node.daemon_status != daemon_status:
            await machine.api.patch_node(DAEMON_STATUS.patch(daemon_status))


async def end_reboot_requests(machine: Machine, view: LiveView) -> None:
    """That of a waiter that has died, and after the reboot the claim that keeps the next node waiting."""

    async def is_over(node: Node) -> bool:
        if node.reboot and node.reboot.boot_id == machine.boot_id:
            if machine.processes.is_alive(node.reboot.waiter):
                return False
            await undo_abandoned_reboot(machine)
            return not Checkpoint(machine.paths).load()
        return node.cordon_record is None and (node.cordoned or not await why_not_in_service(machine, view))

    while True:
        await view.nodes.until(lambda: view.node and view.node.reboot)
        with contextlib.suppress(Error):
            if (node := view.node) and await is_over(node):
                await machine.api.patch_node(end_reboot_request_patch(node))
        await asyncio.sleep(timeouts.MOMENT)


async def listen_for_announcements(machine: Machine, proxy: Proxy) -> None:
    nodes, heard = Informer[Node](proxy.follow_cluster_shutdown, {}), None
    nodes.restart()
    try:
        while True:
            await nodes.changed().wait()
            others = [node for node in nodes.items.values() if node.name != machine.installation.node_name]
            standing = [
                (node.cluster_shutdown.announces_for(time.time()), node.name)
                for node in others
                if node.cluster_shutdown
            ]
            seconds, name = max(standing, default=(0, ""))
            if seconds:
                keep_announcement(machine.paths, name, now() + seconds)
                if heard is None:
                    log.info(f"{name} says that the whole cluster is going down; a power-off counts as part of that")
            elif nodes.fresh:
                drop_announcement(machine.paths)
            heard = name if seconds else None
    finally:
        nodes.stop()


async def follow_up_on_returns(machine: Machine, view: LiveView) -> None:
    def is_marked() -> bool:
        return bool(view.node and view.node.cordon_record)

    while True:
        await view.nodes.until(is_marked)
        await view.nodes.until(lambda: not is_marked())
        work = all_of(_see_taints_lifted(machine, view), _remove_refused_pods(machine, view))
        await first_of(work, view.nodes.until(is_marked), timeout=timeouts.CHORE)


async def _see_taints_lifted(machine: Machine, view: LiveView) -> None:
    """If a webhook that is still starting refuses the control plane's one try, the next comes with the next change."""
    while True:
        await asyncio.sleep(timeouts.SETTLE)
        if not (view.node and view.node.has_outdated_taints):
            return
        with contextlib.suppress(ApiError):
            await machine.api.touch_node()


async def _remove_refused_pods(machine: Machine, view: LiveView) -> None:
    """kubelet fails a pod whose device's plugin is late at boot, and its ReplicaSet leaves the object standing."""
    while True:
        changed = view.pods.changed()
        for pod in list(view.pods.items.values()):
            if pod.was_refused and pod.uses_devices and pod.controller == "ReplicaSet" and not pod.terminating:
                with contextlib.suppress(ApiError):
                    await machine.api.delete(pod, 0)
                    log.info(f"Deleted {pod}, which kubelet had refused at boot", pod=pod.name, namespace=pod.namespace)
        await changed.wait()


def begin_boot(paths: Paths, node: str, boot_id: str) -> Report | None:
    """Returns the report that it has made for the last boot, if any. Reads and writes the disk."""
    last, report = last_boot(paths), None
    if last and last.id == boot_id:
        return None
    if last and last.drain is None:
        entries = [Entry(Topic.NOTE, "Last boot", Outcome.FAILED, detail=_DETAIL)]
        report = Report(
            uuid.uuid4().hex, node, last.id, Trigger.NONE, "unknown", time.time(), 0, Result.UNDRAINED, entries
        )
        log.warning(str(entries[0]), message_id=MessageId.UNDRAINED, shutdown_id=report.id, outcome=report.result)
        with contextlib.suppress(StoreError):
            Reports(paths).save(report)
    note_in_service(paths, boot_id)
    return report
