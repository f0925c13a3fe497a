"""Between shutdowns, the daemon publishes its status, listens to other nodes, and notices how the last boot ended."""

import asyncio
import contextlib
import math
import time
import uuid

from k3s_shutdownd import __version__
from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, ApiRefusedError, StoreError
from k3s_shutdownd.core.messages import LastShutdown, PublishedStatus
from k3s_shutdownd.core.nodes import Node, longest_announcement
from k3s_shutdownd.core.report import Entry, Outcome, Report, Result, Topic, Trigger
from k3s_shutdownd.daemon.state import State
from k3s_shutdownd.host.journal import MessageId, log
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import all_of, first_of, now, pause_while_busy, retry_forever, within
from k3s_shutdownd.kube.informer import Informer
from k3s_shutdownd.kube.nodes import DAEMON_STATUS
from k3s_shutdownd.node.interfaces import Api, Proxy
from k3s_shutdownd.node.recovery import Recovery
from k3s_shutdownd.node.view import LiveView, complain_once
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import Reports, last_boot, note_in_service
from k3s_shutdownd.store.run_files import drop_announcement, keep_announcement, save_last_known

_DETAIL = "it ended without a drain, as after a power cut, a crash or a forced reboot; no pod was told to stop"


class Duties:
    """These tasks run once the node has joined its cluster."""

    def __init__(
        self, api: Api, proxy: Proxy | None, view: LiveView, recovery: Recovery, state: State, undrained: list[Report]
    ) -> None:
        """`undrained` holds the report of a boot that ended without a drain, until the cluster has been told."""
        self._api, self._view, self._recovery, self._state = api, view, recovery, state
        self._proxy = proxy
        self._paths, self._boot_id, self._undrained = recovery.paths, recovery.boot_id, undrained

    def start(self, tasks: Tasks) -> None:
        self._view.follow_this_node()
        tasks.keep_running(self._come_back)
        tasks.keep_running(self._follow_up_on_returns)
        tasks.keep_running(self._keep_last_known)
        tasks.keep_running(self._keep_status_published)

    async def publish_status(self) -> None:
        """A shutdown under way publishes its own result."""
        checkpoint, view, state, own = Checkpoint(self._paths), self._view, self._state, self._state.status
        is_at_work = state.shutting_down or (checkpoint.load() and checkpoint.current_phase())
        if view.node and view.own_node.fresh and not is_at_work:
            last = LastShutdown.of(report) if (report := await state.last_report()) else None
            status = PublishedStatus(
                __version__, self._boot_id, own.protection, last, own.reboot_required, own.reboot_timer
            )
            if view.node.daemon_status != status:
                await self._api.patch_node(DAEMON_STATUS.patch(status))

    async def _come_back(self) -> None:
        while await self._state.between_shutdowns.wait():
            changed = self._view.own_node.changed()
            waiting_for = await retry_forever(self._try_to_return, lambda why: self._wait_for(f"the API ({why})"))
            self._wait_for(waiting_for)
            await within(timeouts.MOMENT if waiting_for else math.inf, changed.wait())

    async def _try_to_return(self) -> str | None:
        view, state = self._view, self._state
        if state.shutting_down:
            return "the shutdown to end"
        if not view.own_node.fresh:
            return f"the API ({view.own_node.problem})" if view.own_node.problem else state.status.waiting_for
        if view.node is None:
            return "kubelet to register the node"
        if self._undrained:
            with contextlib.suppress(ApiRefusedError):
                await self._api.post_event("BootEndedWithoutDrain", _DETAIL, warning=True)
            self._undrained.clear()
        return await self._recovery.return_to_service(view.node, stay_cordoned=state.config.stay_cordoned)

    def _wait_for(self, what: str | None) -> None:
        status = self._state.status
        if what != status.waiting_for and not self._state.shutting_down:
            # With several servers the reason changes at every try. The journal needs to hear it only once.
            if what and what.partition(" (")[0] != (status.waiting_for or "").partition(" (")[0]:
                log.info(f"Waiting for {what}")
            status.waiting_for = what
            self._state.publish()

    async def _keep_last_known(self) -> None:
        pods = self._view.pods
        while True:
            await pods.until(lambda: pods.fresh)
            changed = pods.changed()
            if self._recovery.installation.is_server and self._proxy:
                with contextlib.suppress(ApiError):
                    self._api.servers = await self._proxy.api_servers(self._api.servers)
            save_last_known(self._paths, pods.items.values(), self._api.servers)
            await within(timeouts.CHORE, changed.wait())
            await pause_while_busy(timeouts.MOMENT)

    async def _keep_status_published(self) -> None:
        while await self._state.between_shutdowns.wait():
            self._state.published.clear()
            changed = self._view.own_node.changed()
            await retry_forever(self.publish_status, lambda _: None)
            await first_of(changed.wait(), self._state.published.wait())

    async def _follow_up_on_returns(self) -> None:
        own_node = self._view.own_node

        def is_ours_to_uncordon() -> bool:
            return bool(self._view.node and self._view.node.cordon_record)

        while True:
            await own_node.until(is_ours_to_uncordon)
            await own_node.until(lambda: not is_ours_to_uncordon())
            work = all_of(self._see_taints_lifted(), self._remove_refused_pods())
            await first_of(work, own_node.until(is_ours_to_uncordon), timeout=timeouts.CHORE)

    async def _see_taints_lifted(self) -> None:
        """A webhook that is still starting may refuse the control plane's one try. The next comes with a change."""
        while True:
            await asyncio.sleep(timeouts.SETTLE)
            if not (self._view.node and self._view.node.has_outdated_taints):
                return
            with contextlib.suppress(ApiError):
                await self._api.touch_node()

    async def _remove_refused_pods(self) -> None:
        """kubelet fails a pod whose device's plugin is late at boot, and its ReplicaSet leaves the object standing."""
        while True:
            changed = self._view.pods.changed()
            for pod in list(self._view.pods.items.values()):
                if pod.was_refused and pod.uses_devices and pod.controller == "ReplicaSet" and not pod.terminating:
                    with contextlib.suppress(ApiError):
                        await self._api.delete(pod, 0)
                        message = f"Deleted {pod}, which kubelet had refused at boot"
                        log.info(message, pod=pod.name, namespace=pod.namespace)
            await changed.wait()


async def listen_for_announcements(proxy: Proxy, name: str | None, paths: Paths) -> None:
    nodes, heard = Informer[Node](proxy.follow_cluster_shutdown, {}), None
    nodes.restart()
    try:
        while True:
            await nodes.changed().wait()
            others = [node for node in nodes.items.values() if node.name != name]
            complain_once(others)
            seconds, announcer = longest_announcement(others, time.time())
            if announcer:
                keep_announcement(paths, announcer, now() + seconds)
                if heard is None:
                    log.info(f"{announcer} says that the whole cluster is going down; a power-off counts as part of it")
            elif nodes.fresh:
                drop_announcement(paths)
            heard = announcer
    finally:
        nodes.stop()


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
