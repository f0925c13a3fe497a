"""What the daemon says on its own Node between shutdowns, and what it hears from the other nodes'."""

import asyncio
import contextlib
import time

from k3s_shutdownd import __version__
from k3s_shutdownd.daemon.state import State
from k3s_shutdownd.host.journal import log
from k3s_shutdownd.host.retrying import retry_forever
from k3s_shutdownd.host.waiting import first_of, now
from k3s_shutdownd.kube.informer import Informer
from k3s_shutdownd.model.bulletins import Bulletin, LastShutdown, bulletin_patch
from k3s_shutdownd.model.errors import Error
from k3s_shutdownd.model.nodes import Node
from k3s_shutdownd.model.reboots import reboot_patch
from k3s_shutdownd.shutdown.cache import Cache
from k3s_shutdownd.shutdown.in_service import why_not_in_service
from k3s_shutdownd.shutdown.machine import Machine
from k3s_shutdownd.shutdown.recovery import undo_abandoned_reboot
from k3s_shutdownd.shutdown.seams import Proxy
from k3s_shutdownd.store.announcements import drop_announcement, keep_announcement
from k3s_shutdownd.store.checkpoint import Checkpoint

_POLL = 1.0


async def keep_bulletin(machine: Machine, cache: Cache, state: State) -> None:
    while True:
        state.published.clear()
        changed = cache.nodes.changed()
        await retry_forever(lambda: publish_bulletin(machine, cache, state), lambda _: None)
        await first_of(changed.wait(), state.published.wait())


async def publish_bulletin(machine: Machine, cache: Cache, state: State) -> None:
    """A shutdown under way publishes its own result."""
    checkpoint = Checkpoint(machine.paths)
    is_at_work = state.shutting_down or (checkpoint.load() and checkpoint.current_phase())
    if cache.node and cache.nodes.fresh and not is_at_work:
        last = LastShutdown.of(report) if (report := await state.last_report()) else None
        bulletin = Bulletin(__version__, machine.boot_id, state.status.protection, last)
        if cache.node.bulletin != bulletin:
            await machine.api.patch_node(bulletin_patch(bulletin))


async def end_reboot_wishes(machine: Machine, cache: Cache) -> None:
    """That of a waiter that has died, and after the reboot the claim that keeps the next node waiting."""

    async def is_over(node: Node) -> bool:
        if node.reboot and node.reboot.boot_id == machine.boot_id:
            if machine.processes.is_alive(node.reboot.waiter):
                return False
            await undo_abandoned_reboot(machine)
            return not Checkpoint(machine.paths).load()
        return node.marks is None and (node.cordoned or not await why_not_in_service(machine, cache))

    while True:
        await cache.nodes.until(lambda: cache.node and cache.node.reboot)
        with contextlib.suppress(Error):
            if (node := cache.node) and await is_over(node):
                patch = reboot_patch(None)
                patch["metadata"]["resourceVersion"] = node.version  # A new waiter may have written its own.
                await machine.api.patch_node(patch)
        await asyncio.sleep(_POLL)


async def listen_for_announcements(machine: Machine, proxy: Proxy) -> None:
    nodes, heard = Informer[Node](proxy.follow_departures, {}), None
    nodes.restart()
    try:
        while True:
            await nodes.changed().wait()
            others = [node for node in nodes.items.values() if node.name != machine.installation.node_name]
            standing = [(node.departure.announces_for(time.time()), node.name) for node in others if node.departure]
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
