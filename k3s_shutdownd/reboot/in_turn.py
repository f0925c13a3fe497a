"""This module runs `reboot` from first to last: the gates, the lock, the drain, and undoing them if it gives up."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, Error, NotAFailureError, StoreError
from k3s_shutdownd.core.messages import RebootWait, WaitReason
from k3s_shutdownd.core.report import Report, Trigger
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import first_of, in_thread, now, result_within, wait_until_clear, within
from k3s_shutdownd.node.recovery import Recovery
from k3s_shutdownd.reboot.drain import DrainRefusal, StrictDrain
from k3s_shutdownd.reboot.gates import Gates
from k3s_shutdownd.reboot.lock import RebootLock
from k3s_shutdownd.shutdown.run import Mode, Request
from k3s_shutdownd.store.checkpoint import Checkpoint, Step
from k3s_shutdownd.store.run_files import WAITER, Waiter, read_waiter
from k3s_shutdownd.store.way_back import load_ready_before

Drain = Callable[[Request, Mode], Awaitable[Report]]


class InterruptedRebootError(NotAFailureError):
    def __init__(self, cause: str) -> None:
        """The message may go on to say what couldn't be undone."""
        super().__init__(cause)
        self.cause = cause


@dataclass
class Reboot:
    gates: Gates
    lock: RebootLock
    drain: Drain
    recovery: Recovery
    on_wait: Callable[[str], None]
    drain_timeout: float
    is_by_timer: bool = False
    _waiting: RebootWait | None = None
    _gave_way_since: str = ""

    async def run(self, until: float, interruption: "asyncio.Future[str]") -> None:
        """Returns once the node is going down. Otherwise it undoes what it has done, and raises the cause."""
        paths, checkpoint = self.gates.paths, Checkpoint(self.gates.paths)
        if (other := read_waiter(paths)) and other.process != self.lock.waiter:
            raise NotAFailureError(f"another `k3s-shutdownd reboot` is waiting here already (pid {other.pid})")
        if checkpoint.load():
            raise NotAFailureError("the node is drained or going down; see `k3s-shutdownd status`")
        checkpoint.drop_stale_deadline_override()
        self._note(None)
        work = asyncio.ensure_future(self._reboot_in_turn(until, interruption))
        try:
            if await first_of(work, asyncio.shield(interruption)):
                await asyncio.wait([work])
                raise InterruptedRebootError(interruption.result())
        except Exception as cause:
            if left := await self._undo(str(cause)):
                cause.args = (f"{cause}; {left}",)
            raise
        finally:
            WAITER.remove(paths)

    async def _reboot_in_turn(self, until: float, interruption: "asyncio.Future[str]") -> None:
        gates = self.gates
        while True:
            await self._await_turn(until)
            if (await gates.load_config()).config.observe_only:
                break
            if (refusal := await self._drain(until, interruption)) is None:
                await self._await(gates.who_blocks, until)
                Checkpoint(gates.paths).note(Step.REBOOT, now())
                break
            await self._give_way(refusal, until)
        if not await gates.is_going_down():
            await gates.systemd.reboot()

    async def _await_turn(self, until: float) -> None:
        async def obstacle() -> str | None:
            waiting = await self.lock.obstacle(self.gates)
            self._note(waiting or self._waiting)
            return waiting.detail if waiting else None

        await self._await(obstacle, until)

    async def _await(self, obstacle: Callable[[], Awaitable[str | None]], until: float) -> None:
        """A last look may end a little after the time, but a slow gate is cut off."""
        waiting = asyncio.ensure_future(wait_until_clear(obstacle, until, timeouts.MOMENT, self.on_wait))
        if await within(max(0.0, until - now()) + timeouts.SETTLE, waiting):
            cause = waiting.result()
        else:
            cause = self._waiting.detail if self._waiting else "the checks and the beforeReboot hooks haven't answered"
        if cause:
            earlier = f"; before that it gave way: {self._gave_way_since}" if self._gave_way_since else ""
            raise Error(cause + earlier)

    async def _drain(self, until: float, interruption: "asyncio.Future[str]") -> DrainRefusal | None:
        strict, telling = StrictDrain(self.drain_timeout, self.gates.who_blocks), Tasks()
        delay = max(timeouts.MOMENT, until - now())
        why = partial(_cause_of, interruption)
        request = Request(
            Trigger.DRAIN, "reboot", now(), delay=delay, is_by_timer=self.is_by_timer, why_interrupted=why
        )
        telling.keep_running(self._keep_telling)
        try:
            await self.drain(request, strict.then_usual)
        finally:
            telling.cancel()
        return strict.refusal

    async def _keep_telling(self) -> None:
        """Publishes what the drain waits for."""
        checkpoint = Checkpoint(self.gates.paths)
        while True:
            checkpoint.load()
            self._note(
                waiting := RebootWait.of(WaitReason.DRAIN, checkpoint.current_wait() or "the drain has just begun")
            )
            with contextlib.suppress(ApiError):
                await self.lock.tell(waiting)
            await asyncio.sleep(timeouts.SETTLE)

    async def _give_way(self, refusal: DrainRefusal, until: float) -> None:
        """The pause lets the others go first, and the pods that have moved settle."""
        pause = min(self.drain_timeout, timeouts.CLAIM_LIFE)
        if not refusal.is_worth_another_try or now() + pause >= until:
            raise Error(refusal.cause)
        self._gave_way_since = refusal.cause
        self._note(waiting := RebootWait.of(WaitReason.QUEUE, f"giving way to the other nodes: {refusal.cause}"))
        self.on_wait(waiting.detail)
        resumes_at = now() + pause
        await self._undo(refusal.cause)
        if self.lock.is_taken:
            await wait_until_clear(self._pods_are_not_back, resumes_at, timeouts.MOMENT, lambda _: None)
            with contextlib.suppress(ApiError):
                await self.lock.release()
        await asyncio.sleep(max(timeouts.CALL, resumes_at - now()))

    async def _pods_are_not_back(self) -> str | None:
        return "the pods" if await in_thread(partial(load_ready_before, self.gates.paths)) else None

    def _note(self, waiting: RebootWait | None) -> None:
        """Notes the wait for `status`, and for `reboot --cancel`."""
        self._waiting, myself = waiting, self.lock.waiter
        with contextlib.suppress(StoreError):
            WAITER.write(self.gates.paths, Waiter(myself.pid, myself.started, waiting))

    async def _undo(self, cause: str) -> str | None:
        """Returns what is left. The daemon sees to that, so nothing here is waited for long."""
        checkpoint, left = Checkpoint(self.gates.paths), None
        standing = checkpoint.load()
        has_stopped_pods = any(map(checkpoint.values, (Step.LEFT_TO_KUBELET, Step.STOPPING, Step.K3S_STOPPED)))
        try:
            if self.lock.is_taken and await self.gates.is_going_down():
                return None  # The lock lasts until the node is back.
            if standing and standing.action == "reboot" and self.lock.is_taken:
                left = await self.recovery.undo_drain(timeouts.SETTLE, lambda _: None, cause)
            # As after a reboot, the daemon keeps the lock until those are ready again.
            if not (has_stopped_pods and self.lock.is_taken):
                await result_within(timeouts.SETTLE, self.lock.release(), ApiError("the API doesn't answer"))
        except Error as error:
            return f"not all could be undone: {error}"
        return left and f"the daemon lifts the cordon after waiting for {left}"


def _cause_of(interruption: "asyncio.Future[str]") -> str:
    return interruption.result() if interruption.done() else "interrupted"
