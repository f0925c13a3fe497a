"""`drain` stops the pods without powering off, `resume` undoes that, and `wait` waits until the node is back."""

import argparse
import asyncio
import contextlib
import math
import resource
import signal
from collections.abc import Awaitable, Callable
from functools import partial

from k3s_shutdownd.cli.output import confirm, print_json, say, warn
from k3s_shutdownd.cli.progress import Progress, say_waiting_for
from k3s_shutdownd.config.files import load_config
from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import Error, K3sNotFoundError
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.report import Outcome, Report, Topic, Trigger
from k3s_shutdownd.core.text import in_words
from k3s_shutdownd.host.journal import use_journal
from k3s_shutdownd.host.waiting import in_thread, now, wait_until_clear, within
from k3s_shutdownd.node.machine import Machine, find_installation, this_node
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.shutdown.recorder import Observer
from k3s_shutdownd.shutdown.run import Mode, Request, run_shutdown, usual
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.run_files import read_status
from k3s_shutdownd.store.way_back import load_ready_before

_OPEN_FILES = 65536
_IN_SERVICE = "The node is in service. Its pods may still be starting; --pods waits for them too."


def drain(arguments: argparse.Namespace, paths: Paths) -> int:
    async def run() -> Report:
        async with this_node(paths) as (machine, view):
            limit = arguments.within or math.inf
            request = Request(Trigger.DRAIN, "drain", now(), limit, rehearses_cluster=arguments.cluster)
            return await drain_node(
                machine, view, None if arguments.json else Progress(verbose=arguments.verbose), request
            )

    confirm("Stop every pod on this node, and k3s with them?", yes=arguments.yes)
    report = asyncio.run(run())
    if arguments.json:
        print_json("Report", report.to_json())
    else:
        say(f"Finished: {report.summary()}.")
        say("`k3s-shutdownd resume` returns the node to service.")
    require_nothing_left(report)
    return 0


def _allow_open_files() -> None:
    """Raises the limit to that of the units. Each container takes two descriptors, and a shell allows 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


async def drain_node(
    machine: Machine, view: LiveView, progress: Progress | None, request: Request, mode: Mode = usual
) -> Report:
    use_journal()
    signal.signal(signal.SIGHUP, lambda *_: None)  # The session may run through a pod that we are about to stop.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    _allow_open_files()
    loaded = await in_thread(lambda: load_config(machine.paths))
    if loaded.problem:
        warn(loaded.problem)
    with progress or contextlib.nullcontext(Observer()) as observer:
        return await run_shutdown(request, machine, loaded.config, view, observer, mode)


def require_nothing_left(report: Report) -> None:
    """Callers go on to delete directories, so anything short of a verified clean-up is a failure."""
    if not any((e.subject, e.outcome) == ("sweep", Outcome.DONE) for e in report.about(Topic.PHASE)):
        raise Error("the clean-up didn't finish, so something may still be mounted")
    if left := [entry.subject for entry in report.entries if entry.outcome in (Outcome.LEFT, Outcome.DETACHED)]:
        raise Error(f"still in use or left behind: {', '.join(left)}")


def resume(arguments: argparse.Namespace, paths: Paths) -> int:
    async def run() -> None:
        async with this_node(paths) as (machine, _):
            if arguments.marks_only:
                return await machine.recovery.uncordon()
            if cause := await machine.recovery.undo_drain(arguments.timeout, say_waiting_for):
                raise _gave_up(arguments.timeout, cause)
            return say(_after_resume(await machine.api.node()))

    use_journal()
    try:
        asyncio.run(run())
    except K3sNotFoundError:
        if not arguments.marks_only:  # Without k3s there is no node, and so no cordon.
            raise
    return 0


def _after_resume(node: Node) -> str:
    if node.maintenance:
        return f"{node.name} stays cordoned for maintenance: {node.maintenance}"
    if node.cordoned:
        return f"{node.name} is still cordoned, by someone else. `kubectl uncordon {node.name}` lifts that."
    return f"{node.name} is uncordoned."


def _gave_up(seconds: float, awaited: str) -> Error:
    return Error(f"gave up after {in_words(seconds)}, still waiting for {awaited}")


def wait(arguments: argparse.Namespace, paths: Paths) -> int:
    async def has_not_joined() -> str | None:
        found = await find_installation(paths)
        if not found.has_agent:
            raise Error("k3s runs with --disable-agent, so this machine has no Node to wait for")
        return None if found.node_name else "k3s to join its cluster"

    async def pods_are_not_back() -> str | None:
        if load_ready_before(paths) is None:
            return None
        if (daemon := read_status(paths)) is None:
            return "the daemon, which follows the pods"
        return f"the pods: {daemon.not_ready}" if daemon.not_ready else "the pods"

    async def wait_for(obstacle: Callable[[], Awaitable[str | None]], until: float, pause: float) -> None:
        if cause := await wait_until_clear(obstacle, until, pause, say_waiting_for):
            raise _gave_up(arguments.timeout, cause)

    async def run() -> None:
        until = now() + arguments.timeout
        await wait_for(has_not_joined, until, timeouts.MOMENT)
        async with this_node(paths) as (machine, view):
            view.follow_this_node()
            await within(timeouts.LOOKUP, view.until_fresh())
            await wait_for(partial(machine.recovery.why_not_in_service, view, machine.pod_finder), until, timeouts.POLL)
        if arguments.pods:
            await wait_for(pods_are_not_back, until, timeouts.POLL)

    asyncio.run(run())
    say("The node is in service, and its pods are ready." if arguments.pods else _IN_SERVICE)
    return 0
