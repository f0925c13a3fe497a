"""`reboot` from its first question to its last: the gates, the lock, the drain, and undoing them if it gives up."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from k3s_shutdownd.config.files import Loaded, load_config
from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import Error
from k3s_shutdownd.core.report import CALLED_OFF, Report, Result, Topic, Trigger
from k3s_shutdownd.host.logind import Lock
from k3s_shutdownd.host.waiting import first_of, in_thread, now, wait_until_clear
from k3s_shutdownd.node.interfaces import Systemd
from k3s_shutdownd.node.recovery import Recovery
from k3s_shutdownd.plan.findings import Finding, Level
from k3s_shutdownd.reboot.drain import strict_then_usual
from k3s_shutdownd.reboot.lock import RebootLock
from k3s_shutdownd.shutdown.run import Mode, Request
from k3s_shutdownd.store.checkpoint import Checkpoint, Step
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.run_files import DeadlineOverride

Drain = Callable[[Request, Mode], Awaitable[Report]]


@dataclass(frozen=True)
class Gates:
    """What must hold on this node before it may go."""

    paths: Paths
    systemd: Systemd
    examine: Callable[[Loaded], Awaitable[list[Finding]]]
    """As `check` does."""
    shutdown_inhibitors: Callable[[], Awaitable[list[Lock]]]

    async def load_config(self) -> Loaded:
        return await in_thread(lambda: load_config(self.paths))

    async def why_unsafe(self) -> str | None:
        loaded = await self.load_config()
        for finding in await self.examine(loaded):
            # With observeOnly, a reboot that drains nothing is what was asked for.
            if finding.level is Level.ERROR and not (finding.check == "config" and not loaded.problem):
                return f"{finding.check}: {finding.message}"
        return await self.who_blocks()

    async def who_blocks(self) -> str | None:
        """systemd before 257 lets root reboot regardless."""
        if await self.is_going_down():
            return None
        blocks = [lock for lock in await self.shutdown_inhibitors() if lock.mode != "delay"]
        return f"{blocks[0].who} blocks shutdowns (pid {blocks[0].pid})" if blocks else None

    async def is_going_down(self) -> bool:
        """A shutdown that has come meanwhile tells a drain to hurry."""
        return Checkpoint(self.paths).deadline_override() != DeadlineOverride() or await self.systemd.is_stopping()


@dataclass(frozen=True)
class Reboot:
    gates: Gates
    lock: RebootLock
    drain: Drain
    recovery: Recovery
    on_wait: Callable[[str], None]

    async def run(self, until: float, interrupted: asyncio.Event) -> None:
        """Returns once the node is going down. Otherwise it undoes what it has done, and raises the cause."""
        checkpoint = Checkpoint(self.gates.paths)
        if checkpoint.load():
            raise Error("the node is drained or going down; see `k3s-shutdownd status`")
        checkpoint.drop_stale_deadline_override()
        work = asyncio.ensure_future(self._acquire_and_reboot(until))
        try:
            if await first_of(work, interrupted.wait()):
                await asyncio.wait([work])
                raise Error("interrupted")
        except Exception as cause:
            try:
                await self._undo()
            except Error as error:
                raise Error(f"{cause}; not all could be undone: {error}") from cause
            raise

    async def _acquire_and_reboot(self, until: float) -> None:
        gates = self.gates
        await self._wait(lambda: self.lock.obstacle(gates.why_unsafe), until)
        if not (await gates.load_config()).config.observe_only:
            request = Request(Trigger.DRAIN, "reboot", now(), delay=max(timeouts.MOMENT, until - now()))
            report = await self.drain(request, strict_then_usual)
            if report.result is Result.CALLED_OFF:
                raise Error(next(note.detail for note in report.about(Topic.NOTE) if note.subject == CALLED_OFF))
            await self._wait(gates.who_blocks, until)
            Checkpoint(gates.paths).note(Step.REBOOT, now())
        if not await gates.is_going_down():
            await gates.systemd.reboot()

    async def _wait(self, obstacle: Callable[[], Awaitable[str | None]], until: float) -> None:
        if cause := await wait_until_clear(obstacle, until, timeouts.MOMENT, self.on_wait):
            raise Error(f"still waiting: {cause}")

    async def _undo(self) -> None:
        standing = Checkpoint(self.gates.paths).load()
        if standing and standing.action == "reboot" and self.lock.is_taken and not await self.gates.is_going_down():
            await self.recovery.undo_drain(timeouts.CHORE, self.on_wait)
        await self.lock.release()
