"""The supervisor finds k3s, follows the node, and returns the node to service."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, Error, K3sNotInstalledError
from k3s_shutdownd.core.installation import Installation
from k3s_shutdownd.core.report import Report
from k3s_shutdownd.daemon.duties import Duties, begin_boot, listen_for_announcements
from k3s_shutdownd.daemon.reboots import (
    LockKeeper,
    follow_commands,
    follow_reboot_lock,
    follow_updates,
    time_api_outages,
)
from k3s_shutdownd.daemon.state import State
from k3s_shutdownd.daemon.way_back import WayBack
from k3s_shutdownd.host.journal import log
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import all_of, first_of, in_thread, within
from k3s_shutdownd.node.machine import Machine, find_installation
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.shutdown.traffic.hand_overs import replacements_listen
from k3s_shutdownd.shutdown.traffic.orphans import OfferKeeper, OrphanController, retract_offer
from k3s_shutdownd.store.checkpoint import Checkpoint

_RIVAL = "kubelet's own graceful shutdown is on, and would stop the pods too: remove shutdownGracePeriod* from {file}"


class Supervisor:
    def __init__(self, state: State) -> None:
        self._state = state
        self._tasks = Tasks()
        self._duties: Duties | None = None
        self._looking = asyncio.Lock()
        self._reloaded, self._look_again = asyncio.Event(), asyncio.Event()
        self._has_begun = False
        self._undrained: list[Report] = []
        self.node: tuple[Machine, LiveView] | None = None

    async def run(self) -> None:
        """k3s may be installed, moved or renamed at any time."""
        while True:
            if not self._state.shutting_down:
                await self.look_for_k3s()
                await self._begin_boot()
                self._state.publish()
            self._look_again.clear()
            is_settled = self._state.status.node and not self._state.status.waiting_for
            interval = timeouts.RECHECK if is_settled else timeouts.IDLE
            await within(interval, self._look_again.wait())

    async def look_for_k3s(self) -> None:
        """If k3s can't be found now, what we knew before stays: its containers may well be running."""
        async with self._looking:
            try:
                found = await find_installation(self._state.paths, self._state.config)
            except Error as error:
                was_there = self.node if isinstance(error, K3sNotInstalledError) else None
                problem = f"k3s has been uninstalled: {was_there[0].installation.unit} is gone" if was_there else error
                self._state.status.k3s_problem = str(problem)
                self._state.complain("k3s", f"Waiting for k3s: {problem}")
                return
            self._state.status.k3s_problem = None
            self._state.complain("k3s", " ".join(found.unsupported) or None)
            rival = found.kubelet_shutdown_source
            self._state.complain("kubelet", rival and _RIVAL.format(file=rival))
            if self.node and _has_same_clients(self.node[0].installation, found):
                self.node[0].adopt(found)
            else:
                await self.close()
                self.attend(Machine.of(found, self._state.paths))

    def reconsider(self) -> None:
        self._reloaded.set()
        self._look_again.set()

    async def leave(self) -> None:
        self._tasks.cancel()
        if self.node and self._duties and self.node[1].own_node.fresh and not Checkpoint(self._state.paths).load():
            with contextlib.suppress(ApiError):
                farewells = retract_offer(self.node[0].api, self.node[1]), self._duties.publish_status()
                await within(timeouts.MOMENT, all_of(*farewells))
        await self.close()

    async def close(self) -> None:
        self._tasks.cancel()
        if self.node:
            self.node[1].stop()
            await self.node[0].close()

    async def _begin_boot(self) -> None:
        """This waits until there is a node, since only then can a boot end without a drain."""
        if self.node and not self._has_begun and (name := self.node[0].installation.node_name):
            machine, self._has_begun = self.node[0], True
            if report := await in_thread(lambda: begin_boot(machine.paths, name, machine.boot_id)):
                self._undrained.append(report)
            await self._state.announce_last_shutdown()

    def attend(self, machine: Machine) -> None:
        found, view, tasks = machine.installation, machine.live_view(), self._tasks
        self.node, self._state.status.node = (machine, view), found.node_name
        log.info(f"Found {found}")
        if not found.node_name:
            return
        self._duties = Duties(machine.api, machine.proxy, view, machine.recovery, self._state, self._undrained)
        self._duties.start(tasks)
        self._attend_to_reboots(machine, view)
        if machine.proxy:
            tasks.keep_running(partial(listen_for_announcements, machine.proxy, found.node_name, machine.paths))
        if machine.admin:
            # One that only observes still gives orphans back, since `drain` makes them too.
            listen = partial(replacements_listen, machine.proxy, machine.processes)
            orphans = OrphanController(machine.admin, self._takes_requests_of, listen)
            offer = OfferKeeper(machine.api, machine.admin, view, orphans, machine.boot_id)
            tasks.keep_running(orphans.run)
            tasks.keep_running(partial(self._keep_offering, offer, partial(retract_offer, machine.api, view)))

    def _attend_to_reboots(self, machine: Machine, view: LiveView) -> None:
        tasks, state, recovery, pods = self._tasks, self._state, machine.recovery, machine.pod_finder
        tasks.keep_running(LockKeeper(view, recovery, pods, state).run)
        tasks.keep_running(partial(time_api_outages, view, machine.paths, runs_api=machine.installation.runs_api))
        tasks.keep_running(partial(follow_commands, view, state))
        tasks.keep_running(partial(follow_updates, machine.systemd, state))
        if machine.proxy:
            tasks.keep_running(WayBack(machine.proxy, view, recovery, pods, machine.hooks, state).run)
            tasks.keep_running(partial(follow_reboot_lock, machine.proxy, state))

    def _takes_requests_of(self, node: str) -> bool:
        """This node's own shutdown sees to its hand-overs, in whichever process it runs."""
        return node != self._state.status.node and not self._state.config.observe_only

    async def _keep_offering(self, offer: OfferKeeper, retract: Callable[[], Awaitable[None]]) -> None:
        while True:
            self._reloaded.clear()
            if self._state.config.observe_only:
                await retract()
                await self._reloaded.wait()
            else:
                await first_of(offer.run(), self._reloaded.wait())


def _has_same_clients(old: Installation, new: Installation) -> bool:
    """What k3s shows only once it runs, and what its unit does as it stops, mustn't cost us our watches."""
    return old == replace(new, containerd=old.containerd, killing_lines=old.killing_lines)
