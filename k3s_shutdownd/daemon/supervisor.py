"""The daemon's side toward k3s: finding it, following the node, and returning the node to service."""

import asyncio
import contextlib
import math
from dataclasses import replace
from functools import partial

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, ApiRefusedError, Error
from k3s_shutdownd.core.installation import Installation
from k3s_shutdownd.core.report import Report
from k3s_shutdownd.daemon import duties
from k3s_shutdownd.daemon.duties import begin_boot, follow_up_on_returns
from k3s_shutdownd.daemon.state import State
from k3s_shutdownd.host.journal import log
from k3s_shutdownd.host.waiting import Tasks, all_of, first_of, in_thread, retry_forever, within
from k3s_shutdownd.node.interfaces import Admin
from k3s_shutdownd.node.machine import Machine, find_installation
from k3s_shutdownd.node.recovery import return_to_service
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.shutdown.traffic.listeners import replacements_listen
from k3s_shutdownd.shutdown.traffic.orphans import OfferKeeper, OrphanController, retract_offer
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.run_files import save_last_known

_RIVAL = "kubelet's own graceful shutdown is on, and will race ours: remove shutdownGracePeriod* from {file}"


class Supervisor:
    def __init__(self, state: State) -> None:
        self._state = state
        self._tasks = Tasks(self._crash)
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._looking = asyncio.Lock()
        self._reloaded, self._look_again = asyncio.Event(), asyncio.Event()
        self._has_begun = False
        self._unannounced: Report | None = None
        self.node: tuple[Machine, LiveView] | None = None

    async def run(self) -> None:
        """k3s may be installed, moved or renamed at any time."""
        while True:
            if not self._state.shutting_down:
                await self.look_for_k3s()
                await self._begin_boot()
                self._state.publish()
            self._look_again.clear()
            interval = timeouts.RECHECK if self._state.status.node else timeouts.IDLE
            await first_of(asyncio.shield(self._failure), self._look_again.wait(), timeout=interval)

    async def look_for_k3s(self) -> None:
        """If k3s can't be found now, what we knew before stays: its containers may well be running."""
        async with self._looking:
            try:
                found = await find_installation(self._state.paths, self._state.config)
            except Error as error:
                self._state.status.k3s_problem = str(error)
                self._state.complain("k3s", f"Waiting for k3s: {error}")
                return
            self._state.status.k3s_problem = None
            self._state.complain("k3s", " ".join(found.unsupported) or None)
            rival = found.kubelet_shutdown_source
            self._state.complain("kubelet", rival and _RIVAL.format(file=rival))
            if self.node and _has_same_clients(self.node[0].installation, found):
                self.node[0].adopt(found)
            else:
                await self.close()
                machine = Machine.of(found, self._state.paths)
                self.node = machine, LiveView(machine.api, machine.paths)
                self._attend(*self.node)

    def reconsider(self) -> None:
        self._reloaded.set()
        self._look_again.set()

    async def leave(self) -> None:
        self._tasks.cancel()
        if self.node and self.node[1].nodes.fresh and not Checkpoint(self._state.paths).load():
            with contextlib.suppress(ApiError):
                farewells = retract_offer(*self.node), duties.publish_status(*self.node, self._state)
                await within(timeouts.MOMENT, all_of(*farewells))
        await self.close()

    async def close(self) -> None:
        self._tasks.cancel()
        if self.node:
            self.node[1].stop()
            await self.node[0].close()

    async def _begin_boot(self) -> None:
        """Once there is a node, since only then can a boot end without a drain."""
        if self.node and not self._has_begun and (name := self.node[0].installation.node_name):
            machine, self._has_begun = self.node[0], True
            self._unannounced = await in_thread(lambda: begin_boot(machine.paths, name, machine.boot_id))
            await self._state.announce_last_shutdown()

    def _attend(self, machine: Machine, view: LiveView) -> None:
        found = machine.installation
        self._state.status.node = found.node_name
        log.info(f"Found {found}")
        if found.node_name:
            view.restart()
            self._tasks.start(self._come_back(machine, view))
            self._tasks.start(follow_up_on_returns(machine, view))
            self._tasks.start(self._keep_last_known(machine, view))
            self._tasks.start(duties.keep_status_published(machine, view, self._state))
            self._tasks.start(duties.end_reboot_requests(machine, view))
            if machine.proxy:
                self._tasks.start(duties.listen_for_announcements(machine, machine.proxy))
            if machine.admin:
                self._tasks.start(self._help_other_nodes(machine, machine.admin, view))

    async def _come_back(self, machine: Machine, view: LiveView) -> None:
        async def attempt() -> str | None:
            if self._state.shutting_down:
                return "the shutdown to end"
            if not view.nodes.fresh:
                return f"the API ({view.nodes.problem})" if view.nodes.problem else self._state.status.waiting_for
            if view.node is None:
                return "kubelet to register the node"
            if report := self._unannounced:
                with contextlib.suppress(ApiRefusedError):
                    await machine.api.post_event("BootEndedWithoutDrain", report.entries[0].detail, warning=True)
                self._unannounced = None
            return await return_to_service(machine, view.node, stay_cordoned=self._state.config.stay_cordoned)

        while True:
            changed = view.nodes.changed()
            waiting_for = await retry_forever(attempt, lambda problem: self._wait_for(f"the API ({problem})"))
            self._wait_for(waiting_for)
            await within(timeouts.MOMENT if waiting_for else math.inf, changed.wait())

    async def _help_other_nodes(self, machine: Machine, admin: Admin, view: LiveView) -> None:
        """One that only observes still gives orphans back, since `drain` makes them too."""
        own = machine.installation.node_name  # Its shutdown sees to that, in whichever process it runs.
        listen = partial(replacements_listen, machine.proxy, machine.processes)
        orphans = OrphanController(admin, lambda node: node != own and not self._state.config.observe_only, listen)
        self._tasks.start(orphans.run())
        while True:
            self._reloaded.clear()
            if self._state.config.observe_only:
                await retract_offer(machine, view)
                await self._reloaded.wait()
            else:
                await first_of(OfferKeeper(machine, admin, view, orphans).run(), self._reloaded.wait())

    def _wait_for(self, what: str | None) -> None:
        status = self._state.status
        if what != status.waiting_for and not self._state.shutting_down:
            # With several servers the reason changes at every try. The journal needs to hear it only once.
            if what and what.partition(" (")[0] != (status.waiting_for or "").partition(" (")[0]:
                log.info(f"Waiting for {what}")
            status.waiting_for = what
            self._state.publish()

    async def _keep_last_known(self, machine: Machine, view: LiveView) -> None:
        while True:
            await view.pods.until(lambda: view.pods.fresh)
            changed = view.pods.changed()
            if machine.installation.is_server:
                with contextlib.suppress(ApiError):
                    await machine.api.learn_servers()
            save_last_known(machine.paths, view.pods.items.values(), machine.api.servers)
            await within(timeouts.CHORE, changed.wait())
            await asyncio.sleep(timeouts.MOMENT)

    def _crash(self, error: BaseException) -> None:
        """A bug. systemd will start a fresh daemon, but a shutdown under way is finished first."""
        if self._state.shutting_down:
            log.error("Unexpected error; the shutdown goes on", exc_info=error)
        elif not self._failure.done():
            self._failure.set_exception(error)


def _has_same_clients(old: Installation, new: Installation) -> bool:
    """What k3s shows only once it runs, and what its unit does as it stops, mustn't cost us our watches."""
    return old == replace(new, containerd=old.containerd, killing_lines=old.killing_lines)
