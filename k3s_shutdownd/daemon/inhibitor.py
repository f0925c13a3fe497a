"""The inhibitor holds logind's delay lock, and drains the node when logind asks."""

import asyncio
import contextlib

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import Error
from k3s_shutdownd.core.report import Trigger
from k3s_shutdownd.daemon.state import State
from k3s_shutdownd.daemon.supervisor import Supervisor
from k3s_shutdownd.host.journal import MessageId, log
from k3s_shutdownd.host.logind import Logind
from k3s_shutdownd.host.systemd import Systemd
from k3s_shutdownd.host.waiting import all_of, first_of, now, pause_while_busy, retry_forever, within
from k3s_shutdownd.plan import timing
from k3s_shutdownd.shutdown.run import Request, run_shutdown
from k3s_shutdownd.store.checkpoint import Checkpoint, Step

_RELOAD_TRIES = 10


class Inhibitor:
    def __init__(self, state: State, supervisor: Supervisor, logind: Logind, systemd: Systemd) -> None:
        self._state, self._supervisor, self._logind, self._systemd = state, supervisor, logind, systemd

    async def run(self) -> None:
        while True:
            self._logind.news.clear()
            await retry_forever(self._face_logind, self._report_failure)
            await self._logind.news.wait()

    def reconsider(self) -> None:
        self._logind.news.set()

    async def _face_logind(self) -> None:
        asked = now()
        if await self._logind.preparing_for_shutdown():
            await self._shut_down(asked)
        self._state.between_shutdowns.set()
        if not self._logind.holds_lock:
            await self._logind.take_lock()
            log.info("Holding the delay lock", message_id=MessageId.PROTECTED)
        self._state.complain("logind", None)
        self._state.status.lock_held = True
        await self._undo_abandoned_shutdown()
        # It reads files, and a stalled disk mustn't make us deaf to logind.
        await first_of(self._cover_deadline(), self._logind.news.wait())
        self._state.publish()
        self._state.notifier.ready()

    def _report_failure(self, problem: str) -> None:
        self._state.status.lock_held = self._logind.holds_lock
        self._state.complain("logind", problem if self._logind.holds_lock else f"No delay lock yet: {problem}")
        self._state.publish()
        self._state.notifier.ready()  # Boot must not wait for D-Bus on our account.

    async def _shut_down(self, at: float) -> None:
        """Returns only if the shutdown is called off."""
        self._state.between_shutdowns.clear()
        self._state.notifier.ready()
        if await first_of(self._drain(at), self._called_off()) == 0:
            self._logind.release_lock()
            self._state.status.lock_held = False
            self._state.notifier.status("The node is drained, and the lock released")
            await self._called_off()

    async def _drain(self, at: float) -> None:
        action, limit = None, self._state.status.logind_limit or timeouts.LOGIND_DEFAULT_LIMIT

        async def refresh() -> None:
            nonlocal action, limit
            with contextlib.suppress(Error):
                limit = await self._logind.delay_limit()
                action = await self._logind.shutdown_action()

        # What we knew before will do, if logind or the disk is slow.
        await within(timing.for_a_fresh_look(limit), all_of(refresh(), self._supervisor.look_for_k3s()))
        if self._supervisor.node is None:
            await within(timing.for_finding_k3s(limit), self._supervisor.look_for_k3s())
        request = Request(Trigger.LOGIND, action or "shutdown", at, limit)
        if self._supervisor.node:
            machine, view = self._supervisor.node
            try:
                await run_shutdown(request, machine, self._state.config, view, self._state)
            except Error as error:
                log.error(f"Can't drain the node: {error}")

    async def _called_off(self) -> None:
        """Returns once the shutdown is called off.

        No signal tells of that, and logind's silence doesn't prove it, since logind is stopped late in a shutdown.
        """
        while True:
            await pause_while_busy(timeouts.PAUSE)
            with contextlib.suppress(Error):
                if not await self._logind.preparing_for_shutdown() and not await self._systemd.is_stopping():
                    return

    async def _undo_abandoned_shutdown(self) -> None:
        """Undoes a shutdown that was called off, or clears away one that ended in a soft reboot."""
        checkpoint = Checkpoint(self._state.paths)
        standing = checkpoint.load()
        is_by_hand = standing and standing.trigger is Trigger.DRAIN and not checkpoint.has(Step.SYSTEM_STOPPED)
        if standing is None or is_by_hand or await self._systemd.is_stopping():
            return
        await self._supervisor.look_for_k3s()
        if not checkpoint.try_lock():
            raise Error("another process is still draining the node")
        try:
            if self._supervisor.node:
                machine, view = self._supervisor.node
                view.follow_this_node()
                await machine.recovery.restore_k3s(checkpoint)
        finally:
            checkpoint.unlock()

    async def _cover_deadline(self) -> None:
        needed, problem = self._state.config.total_seconds, ""
        limit = await self._logind.delay_limit()
        try:
            wanted = await self._logind.request_delay(needed)
            if limit < wanted:
                await self._systemd.reload_logind()
                limit = await self._await_limit(wanted)
        except Error as error:
            problem = f" ({error})"
        self._state.status.logind_limit = limit
        file = await self._logind.limiting_file()
        cap = f"logind allows {limit:g} s of the {needed:g} s configured, because of {file}"
        self._state.complain("limit", f"{cap}{problem}; a shutdown will fit into that" if limit < needed else None)

    async def _await_limit(self, wanted: float) -> float:
        """logind reloads in its own time, and tells nobody."""
        for _ in range(_RELOAD_TRIES):
            if (limit := await self._logind.delay_limit()) >= wanted:
                break
            await asyncio.sleep(timeouts.GLANCE)
        return limit
