"""The daemon keeps the reboot lock until the node is back, and knows how reboots stand."""

import asyncio
import contextlib
import math
from dataclasses import dataclass, replace
from functools import partial

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import Error, StoreError, SystemdError
from k3s_shutdownd.core.messages import RebootRequest, RebootWait, WaitReason
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.daemon.state import State
from k3s_shutdownd.host.systemd import REBOOT_TIMER
from k3s_shutdownd.host.updates import has_reboot_flag, needs_restarting
from k3s_shutdownd.host.waiting import in_thread, now, within
from k3s_shutdownd.kube.informer import Informer
from k3s_shutdownd.kube.nodes import reboot_request_patch
from k3s_shutdownd.node.interfaces import Proxy, Systemd
from k3s_shutdownd.node.inventory import PodFinder
from k3s_shutdownd.node.recovery import Recovery
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.run_files import API_OUTAGE, ApiOutage, read_waiter
from k3s_shutdownd.store.way_back import load_ready_before


@dataclass(frozen=True)
class LockKeeper:
    """It takes over the request of a `reboot` that has ended, be it by the reboot or by dying."""

    view: LiveView
    recovery: Recovery
    pods: PodFinder
    state: State

    async def run(self) -> None:
        view = self.view
        while True:
            await view.own_node.until(lambda: view.node and view.node.reboot)
            with contextlib.suppress(Error):
                if (node := view.node) and node.reboot and await self._is_ours(node.reboot):
                    await self._keep_or_end(node, node.reboot)
            await asyncio.sleep(timeouts.MOMENT)

    async def _is_ours(self, request: RebootRequest) -> bool:
        recovery = self.recovery
        if request.boot_id != recovery.boot_id:
            return True
        if recovery.processes.is_alive(request.waiter):
            return False
        await recovery.undo_abandoned_reboot()
        return not Checkpoint(recovery.paths).load()

    async def _keep_or_end(self, node: Node, request: RebootRequest) -> None:
        cause = await self._why_not_back(node) if request.claim and not node.maintenance else None
        kept = replace(request, waiting=RebootWait.of(WaitReason.RETURN, cause)) if cause else None
        if kept != request:
            await self.recovery.api.patch_node(reboot_request_patch(kept, unless_changed=node))

    async def _why_not_back(self, node: Node) -> str | None:
        """Someone else's cordon is no reason, since it may stand for good."""
        status = self.state.status
        if node.cordon_record:
            return f"it waits for {(status.waiting_for or 'the uncordon').partition(' (')[0]}"
        if status.not_ready:
            return status.not_ready
        if not node.cordoned and (cause := await self.recovery.why_not_in_service(self.view, self.pods)):
            return f"it waits for {cause.partition(' (')[0]}"
        return "it waits for its pods" if await in_thread(partial(load_ready_before, self.state.paths)) else None


async def time_api_outages(view: LiveView, paths: Paths, *, runs_api: bool) -> None:
    """Our own watch fares as the other clients' do. After an agent's boot, a silence says nothing of the API."""
    node, began_at = view.own_node, -math.inf if runs_api else None
    while True:
        await node.until(lambda: node.fresh or node.problem)
        last = API_OUTAGE.read(paths)
        with contextlib.suppress(StoreError):
            if node.fresh and last and last.ended_at is None:
                API_OUTAGE.write(paths, replace(last, ended_at=now()))
            elif not node.fresh and began_at is not None:
                # The clients haven't recovered from the last one, so their pauses go on growing.
                API_OUTAGE.write(paths, ApiOutage(last.began_at if last and now() < last.settled_at else began_at))
        if node.fresh:
            await node.until(lambda: node.problem)
            began_at = now()
        else:
            await node.until(lambda: node.fresh)


async def follow_reboot_lock(proxy: Proxy, state: State) -> None:
    holders = Informer[Node](proxy.follow_reboot_lock, {})
    holders.restart()
    try:
        while True:
            await holders.changed().wait()
            claimants = (node.name for node in holders.items.values() if node.holds_reboot_lock)
            if (holder := min(claimants, default=None)) != state.status.reboot_lock:
                state.status.reboot_lock = holder
                state.publish()
    finally:
        holders.stop()


async def follow_commands(view: LiveView, state: State) -> None:
    """`reboot` and `drain` are other processes, which change the Node as they go."""
    status = state.status
    while await state.between_shutdowns.wait():
        changed, node, checkpoint, before = view.own_node.changed(), view.node, Checkpoint(state.paths), replace(status)
        waiter = read_waiter(state.paths)
        request = waiter or (node.reboot if node and node.is_returning else None)
        status.reboot_waits_for = request.waiting.reason if request and request.waiting else None
        status.is_draining = bool(checkpoint.load() and checkpoint.current_phase())
        status.maintenance = node.maintenance if node else None
        if status != before:
            state.publish()
        await within(timeouts.MOMENT if status.is_draining else timeouts.IDLE, changed.wait())


async def follow_updates(systemd: Systemd, state: State) -> None:
    status, asked_at, by_program = state.status, -math.inf, None
    while await state.between_shutdowns.wait():
        if now() >= asked_at + timeouts.SELDOM:
            asked_at, by_program = now(), await _ask_package_manager(state)
        before = replace(status)
        status.reboot_required = has_reboot_flag() or by_program
        with contextlib.suppress(SystemdError):
            status.reboot_timer = (await systemd.unit_state(REBOOT_TIMER)).active
        if status != before:
            state.publish()
        await asyncio.sleep(timeouts.RECHECK)


async def _ask_package_manager(state: State) -> bool | None:
    try:
        answer = await in_thread(needs_restarting)
    except Error as error:
        state.complain("updates", str(error))
        return None
    state.complain("updates", None)
    return answer
