"""`reboot` waits for this node's turn, drains it and reboots it."""

import argparse
import asyncio
import contextlib
import os
import signal
import socket
import time
from collections.abc import Iterator
from functools import partial

from k3s_shutdownd.cli.drain import drain_node
from k3s_shutdownd.cli.output import confirm, say
from k3s_shutdownd.cli.progress import Progress, QueueProgress, say_waiting_for
from k3s_shutdownd.config.files import load_config
from k3s_shutdownd.core.errors import Error, NotAFailureError
from k3s_shutdownd.core.messages import RebootRequest
from k3s_shutdownd.core.report import Trigger
from k3s_shutdownd.core.text import in_words
from k3s_shutdownd.host.children import Hooks
from k3s_shutdownd.host.journal import use_journal
from k3s_shutdownd.host.logind import Lock, Logind
from k3s_shutdownd.host.processes import Processes
from k3s_shutdownd.host.procfs import boot_id
from k3s_shutdownd.host.systemd import Systemd
from k3s_shutdownd.host.updates import is_reboot_required
from k3s_shutdownd.host.waiting import in_thread, now
from k3s_shutdownd.node.checks import examine
from k3s_shutdownd.node.hooks import notify
from k3s_shutdownd.node.machine import Machine, this_node
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.reboot.ending import CANCEL, announce_failure, clear_away, end_waiter, record_failure
from k3s_shutdownd.reboot.gates import Gates, NoRebootRequiredError
from k3s_shutdownd.reboot.in_turn import InterruptedRebootError, Reboot
from k3s_shutdownd.reboot.lock import RebootLock
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import Reports
from k3s_shutdownd.store.run_files import read_waiter

_CANCELLED = "cancelled by `k3s-shutdownd reboot --cancel`"
_CAUSES = {signal.SIGINT: "interrupted", signal.SIGTERM: "interrupted", CANCEL: _CANCELLED}


def reboot(arguments: argparse.Namespace, paths: Paths) -> int:
    use_journal()
    if arguments.cancel:
        say("The reboot is cancelled." if asyncio.run(_cancel(paths)) else "No reboot is under way on this node.")
        return 0
    with _failure_on_the_record(paths):
        if arguments.if_required and not is_reboot_required():
            say("No reboot is required.")
            return 0
    confirm("Wait for this node's turn, then drain and reboot it?", yes=arguments.yes)
    began = time.monotonic()
    try:
        with _failure_on_the_record(paths):
            asyncio.run(_reboot(arguments, paths))
    except NoRebootRequiredError:
        say("No reboot is required any more.")
        return 0
    except NotAFailureError as error:
        if isinstance(error, InterruptedRebootError) and error.cause == _CANCELLED:
            _die_as_if_stopped(str(error))
        raise Error(f"not rebooted: {error}") from error
    except Error as error:
        raise Error(f"gave up after {in_words(time.monotonic() - began)}; not rebooted: {error}") from error
    with contextlib.suppress(OSError):
        say("Rebooting.")
    return 0


async def _reboot(arguments: argparse.Namespace, paths: Paths) -> None:
    interruption: asyncio.Future[str] = asyncio.Future()

    def interrupt(cause: str) -> None:
        if not interruption.done():
            interruption.set_result(cause)

    until = now() + arguments.timeout
    for number, cause in _CAUSES.items():
        asyncio.get_running_loop().add_signal_handler(number, interrupt, cause)
    async with this_node(paths) as (machine, view):
        await _put_together(machine, view, arguments).run(until, interruption)


def _put_together(machine: Machine, view: LiveView, arguments: argparse.Namespace) -> Reboot:
    name, myself = machine.installation.node_name, machine.processes.find(os.getpid())
    if not (name and machine.proxy and myself):
        raise Error("the other nodes can't be asked, since k3s hasn't joined a cluster")
    gates = Gates(
        machine.paths,
        view,
        machine.systemd,
        machine.hooks,
        partial(in_thread, partial(load_config, machine.paths)),
        partial(examine, machine.fact_finder, view),
        _shutdown_inhibitors,
        is_reboot_required if arguments.if_required else lambda: True,
    )
    request = RebootRequest(machine.boot_id, myself.pid, myself.started)
    lock = RebootLock(name, request, machine.api, machine.proxy, view)
    queue = QueueProgress(verbose=arguments.verbose)
    drain = partial(drain_node, machine, view, Progress(verbose=arguments.verbose))
    return Reboot(gates, lock, drain, machine.recovery, queue.waits, arguments.drain_timeout, _is_by_timer())


def _is_by_timer() -> bool:
    """The timer's service sets this. systemd itself names a service's trigger only from version 251 on."""
    return os.environ.get("K3S_SHUTDOWND_STARTED_BY") == "timer"


async def _shutdown_inhibitors() -> list[Lock]:
    with contextlib.closing(Logind()) as logind:
        return await logind.shutdown_inhibitors()


@contextlib.contextmanager
def _failure_on_the_record(paths: Paths) -> Iterator[None]:
    """Nobody may be watching, and a node that isn't rebooted stays unpatched."""
    began_at = time.time()
    try:
        yield
    except NotAFailureError:
        raise
    except Exception as error:
        asyncio.run(_publish_failure(paths, began_at, str(error) or type(error).__name__))
        raise


async def _publish_failure(paths: Paths, began_at: float, cause: str) -> None:
    async with contextlib.AsyncExitStack() as stack:
        machine = None
        with contextlib.suppress(Error):  # That may be the very cause.
            machine, _ = await stack.enter_async_context(this_node(paths))
        name = machine.installation.node_name if machine else None
        node = name or socket.gethostname()
        report = record_failure(Reports(paths), node, boot_id(), began_at, cause, by_timer=_is_by_timer())
        if machine and name:
            await announce_failure(machine.api, cause)
    await notify(Hooks(), load_config(paths).config.reboot_failed, report, cause)


async def _cancel(paths: Paths) -> bool:
    await _refuse_if_too_late(paths)
    if waiter := read_waiter(paths):
        await end_waiter(waiter.process, Processes())
        await _refuse_if_too_late(paths)
    async with this_node(paths) as (machine, _):
        return await clear_away(machine.recovery, waiter, say_waiting_for)


async def _refuse_if_too_late(paths: Paths) -> None:
    checkpoint = Checkpoint(paths)
    standing = checkpoint.load()
    is_under_way = standing and (standing.trigger is not Trigger.DRAIN or checkpoint.is_hurried())
    if is_under_way or checkpoint.covers_shutdown(now()) or await Systemd().is_stopping():
        raise Error("it is too late: the node is going down")


def _die_as_if_stopped(message: str) -> None:
    """To a shell that is a failure, so no script takes the node for rebooted. To systemd it is a clean end."""
    with contextlib.suppress(OSError):
        say(f"Not rebooted: {message}")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
