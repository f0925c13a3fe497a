"""This module puts the daemon together, and drains the node on behalf of the stop hook."""

import asyncio
import gc
import signal
from functools import partial

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.errors import SystemdError
from k3s_shutdownd.core.report import Trigger
from k3s_shutdownd.core.schema import prepare_schemas
from k3s_shutdownd.daemon.inhibitor import Inhibitor
from k3s_shutdownd.daemon.state import Console, State
from k3s_shutdownd.daemon.supervisor import Supervisor
from k3s_shutdownd.host.journal import log, use_journal
from k3s_shutdownd.host.logind import Logind
from k3s_shutdownd.host.systemd import Notifier, Systemd
from k3s_shutdownd.host.tasks import Tasks, guarded
from k3s_shutdownd.host.waiting import first_of, forever, within
from k3s_shutdownd.node.machine import this_node
from k3s_shutdownd.shutdown.run import Request, run_shutdown
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.paths import Paths


async def serve(paths: Paths) -> None:
    """Runs until TERM, which never drains: it is as likely to come from an upgrade as from a shutdown."""
    use_journal()
    state = State(paths, Notifier())
    await state.load_config()
    logind, systemd, supervisor = Logind(), Systemd(), Supervisor(state)
    inhibitor = Inhibitor(state, supervisor, logind, systemd)
    stop, reload, loop = asyncio.Event(), asyncio.Event(), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, reload.set)
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, stop.set)
    Checkpoint(paths).set_room_aside()
    prepare_schemas()
    gc.freeze()  # Otherwise a full collection would walk every imported module in mid-shutdown.
    try:
        await systemd.arm_stop_hook()
    except SystemdError as error:
        state.complain("hook", f"The stop hook isn't active: {error}")
    metrics = asyncio.ensure_future(guarded(state.keep_metrics_current))
    tasks = Tasks()
    try:
        tasks.keep_running(supervisor.run)
        tasks.keep_running(partial(_reload_when_asked, reload, state, inhibitor, supervisor))
        tasks.keep_running(partial(_feed_watchdog, state.notifier))
        # A fault here ends the daemon, so that systemd starts a fresh one, which takes over any shutdown.
        await first_of(stop.wait(), inhibitor.run())
    finally:
        tasks.cancel()
        logind.release_lock()
        state.status.lock_held = False
        state.publish()
        await within(timeouts.SETTLE, state.write_metrics())  # This follows any write that still says "held".
        metrics.cancel()
        await supervisor.leave()


async def _reload_when_asked(asked: asyncio.Event, state: State, inhibitor: Inhibitor, supervisor: Supervisor) -> None:
    while await asked.wait():
        asked.clear()
        if state.shutting_down:
            log.warning("Not reloading the configuration during a shutdown")
        else:
            log.info("Reloading the configuration")
            await state.load_config()
            inhibitor.reconsider()
            supervisor.reconsider()


async def _feed_watchdog(notifier: Notifier) -> None:
    while True:
        notifier.alive()
        await within(notifier.ping_interval, forever())


async def drain_while_stopping(paths: Paths, config: Config, at: float) -> None:
    use_journal()
    request = Request(Trigger.STOP_HOOK, await Systemd().shutdown_action() or "shutdown", at)
    async with this_node(paths) as (machine, view):
        await run_shutdown(request, machine, config, view, Console())
