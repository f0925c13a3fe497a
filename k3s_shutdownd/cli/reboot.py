"""`reboot`."""

import argparse
import asyncio
import contextlib
import signal
import sys
from collections.abc import Awaitable, Callable

from k3s_shutdownd.cli.drain import drain_node
from k3s_shutdownd.cli.output import confirm, say
from k3s_shutdownd.cli.progress import LiveProgress, say_waiting, say_waiting_for
from k3s_shutdownd.config.files import load_config
from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import Error
from k3s_shutdownd.core.report import CALLED_OFF, Result, Topic, Trigger
from k3s_shutdownd.host.logind import Logind
from k3s_shutdownd.host.systemd import is_reboot_required
from k3s_shutdownd.host.waiting import first_of, in_thread, now, wait_until_clear
from k3s_shutdownd.node.checks import examine
from k3s_shutdownd.node.machine import Machine, this_node
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.plan.findings import Level
from k3s_shutdownd.reboot.lock import RebootLock
from k3s_shutdownd.shutdown.run import Request
from k3s_shutdownd.store.checkpoint import Checkpoint, Step
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.run_files import DeadlineOverride


def reboot(arguments: argparse.Namespace, paths: Paths) -> int:
    async def run() -> None:
        async with this_node(paths) as (machine, view):
            await _reboot_or_undo(machine, view, now() + arguments.timeout)

    if arguments.if_required and not is_reboot_required():
        say("No reboot is required.")
        return 0
    confirm("Wait for this node's turn, then drain and reboot it?", yes=arguments.yes)
    asyncio.run(run())
    return 0


async def _reboot_or_undo(machine: Machine, view: LiveView, until: float) -> None:
    if Checkpoint(machine.paths).load():
        raise Error("the node is drained or going down; see `k3s-shutdownd status`")
    Checkpoint(machine.paths).drop_stale_deadline_override()
    lock, interrupted = RebootLock(machine), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, interrupted.set)
    work = asyncio.ensure_future(_acquire_and_reboot(machine, view, lock, until))
    try:
        if await first_of(work, interrupted.wait()):
            await asyncio.wait([work])
            raise Error("interrupted")
    except Exception:
        await _undo(machine, lock)
        raise
    finally:
        lock.close()


async def _acquire_and_reboot(machine: Machine, view: LiveView, lock: RebootLock, until: float) -> None:
    await _wait(lambda: lock.obstacle(lambda: _why_unsafe(machine, view)), until)
    if not (await in_thread(lambda: load_config(machine.paths))).config.observe_only:
        request = Request(Trigger.DRAIN, "reboot", now(), patience=max(1.0, until - now()))
        report = await drain_node(machine, view, LiveProgress(), request)
        if report.result is Result.CALLED_OFF:
            raise Error(next(note.detail for note in report.about(Topic.NOTE) if note.subject == CALLED_OFF))
        await _wait(lambda: _who_blocks(machine), until)
        Checkpoint(machine.paths).note(Step.REBOOT, now())
    if not await _is_going_down(machine):
        await machine.systemd.reboot()
    with contextlib.suppress(OSError):
        say("Rebooting.")


async def _why_unsafe(machine: Machine, view: LiveView) -> str | None:
    loaded = await in_thread(lambda: load_config(machine.paths))
    for finding in await examine(machine, view, loaded):
        # With observeOnly, a reboot that drains nothing is what was asked for.
        if finding.level is Level.ERROR and not (finding.check == "config" and not loaded.problem):
            return f"{finding.check}: {finding.message}"
    return await _who_blocks(machine)


async def _who_blocks(machine: Machine) -> str | None:
    """systemd before 257 lets root reboot regardless."""
    if await _is_going_down(machine):
        return None
    with contextlib.closing(Logind()) as logind:
        blocks = [lock for lock in await logind.shutdown_inhibitors() if lock.mode != "delay"]
    return f"{blocks[0].who} blocks shutdowns (pid {blocks[0].pid})" if blocks else None


async def _is_going_down(machine: Machine) -> bool:
    """A shutdown that has come meanwhile tells a drain to hurry."""
    return Checkpoint(machine.paths).deadline_override() != DeadlineOverride() or await machine.systemd.is_stopping()


async def _undo(machine: Machine, lock: RebootLock) -> None:
    try:
        standing = Checkpoint(machine.paths).load()
        if standing and standing.action == "reboot" and lock.is_taken and not await _is_going_down(machine):
            await machine.recovery.undo_drain(timeouts.CHORE, say_waiting_for)
        await lock.release()
    except Error as error:
        print(f"Not all could be undone: {error}", file=sys.stderr)


async def _wait(obstacle: Callable[[], Awaitable[str | None]], until: float) -> None:
    if cause := await wait_until_clear(obstacle, until, timeouts.MOMENT, say_waiting):
        raise Error(f"still waiting: {cause}")
