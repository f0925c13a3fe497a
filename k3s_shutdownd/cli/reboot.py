"""`reboot`."""

import argparse
import asyncio
import contextlib
import os
import signal
from functools import partial

from k3s_shutdownd.cli.drain import drain_node
from k3s_shutdownd.cli.output import confirm, say
from k3s_shutdownd.cli.progress import LiveProgress, say_waiting
from k3s_shutdownd.core.errors import Error
from k3s_shutdownd.core.messages import RebootRequest
from k3s_shutdownd.host.logind import Lock, Logind
from k3s_shutdownd.host.systemd import is_reboot_required
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.node.checks import examine
from k3s_shutdownd.node.machine import Machine, this_node
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.reboot.in_turn import Gates, Reboot
from k3s_shutdownd.reboot.lock import RebootLock
from k3s_shutdownd.store.paths import Paths


def reboot(arguments: argparse.Namespace, paths: Paths) -> int:
    async def run() -> None:
        async with this_node(paths) as (machine, view):
            interrupted = asyncio.Event()
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, interrupted.set)
            await _put_together(machine, view).run(now() + arguments.timeout, interrupted)

    if arguments.if_required and not is_reboot_required():
        say("No reboot is required.")
        return 0
    confirm("Wait for this node's turn, then drain and reboot it?", yes=arguments.yes)
    asyncio.run(run())
    with contextlib.suppress(OSError):
        say("Rebooting.")
    return 0


def _put_together(machine: Machine, view: LiveView) -> Reboot:
    name, myself = machine.installation.node_name, machine.processes.find(os.getpid())
    if not (name and machine.proxy and myself):
        raise Error("the other nodes can't be asked, since k3s hasn't joined a cluster")
    request = RebootRequest(machine.boot_id, myself.pid, myself.started)
    return Reboot(
        Gates(machine.paths, machine.systemd, partial(examine, machine.fact_finder, view), _shutdown_inhibitors),
        RebootLock(name, request, machine.api, machine.proxy, view, machine.processes),
        partial(drain_node, machine, view, LiveProgress()),
        machine.recovery,
        say_waiting,
    )


async def _shutdown_inhibitors() -> list[Lock]:
    with contextlib.closing(Logind()) as logind:
        return await logind.shutdown_inhibitors()
