"""Waiting for containers to exit, killing them, and recording how their pod ended."""

import asyncio
import contextlib
import signal
from collections.abc import Collection, Iterable
from dataclasses import replace

from k3s_shutdownd.host.waiting import all_of, now, within
from k3s_shutdownd.model.errors import CriError
from k3s_shutdownd.model.plan import Stop
from k3s_shutdownd.model.pods import Container
from k3s_shutdownd.model.report import Entry, Outcome, Topic
from k3s_shutdownd.shutdown.context import Shutdown

_KILLED_BY_SIGKILL = 128 + signal.SIGKILL
_KILL_TIMEOUT = 2.0
_EXIT_CODE_DELAY = 0.04
_EXIT_CODE_TIMEOUT = 5.0


async def exited(shutdown: Shutdown, containers: Iterable[Container]) -> None:
    """The kernel knows seconds before kubelet and the API do."""
    for container in containers:
        if container.processes:
            await shutdown.machine.processes.exited(container.processes)
        else:
            await shutdown.machine.cri.exit_code(container.id)


async def exits_on_file(shutdown: Shutdown, containers: Iterable[Container], timeout: float) -> bool:
    """A containerd that is killed before then makes up their exit codes later."""
    with contextlib.suppress(CriError):
        return await within(timeout, all_of(*(shutdown.machine.cri.exit_code(each.id) for each in containers)))
    return False


async def kill(shutdown: Shutdown, container: Container) -> bool:
    """Whether it was still there to be killed."""
    if await within(0.01, exited(shutdown, [container])):
        return False
    for process in container.processes:
        shutdown.machine.processes.signal(process, signal.SIGKILL)
    if not container.processes:
        await shutdown.machine.cri.stop_container(container.id, 0)
    # One that is stuck in a frozen mount can't die yet. The sweep will name it.
    await within(min(_KILL_TIMEOUT, shutdown.phase_time_left / 2), exited(shutdown, [container]))
    return True


def record_end(
    shutdown: Shutdown, stop: Stop, method: str, since: float, killed: Collection[str] = ()
) -> "asyncio.Task[None]":
    """Exit codes are known a little later, and the next tier needn't wait for them."""
    shutdown.note_stopped(stop.pod)
    took, detail = round(now() - since, 3), f"{method} ({stop.verdict.reason})"
    facts: dict[str, str | int] = {"class": stop.verdict.pod_class.value, "method": method, "grace": stop.grace}
    entry = Entry(Topic.POD, str(stop.pod), Outcome.STOPPED, shutdown.phase, shutdown.elapsed, took, detail, facts)
    overstayed = method == "evicted" and took >= stop.grace
    return shutdown.endings.start(_add_exit_codes(shutdown, stop, entry, set(killed), overstayed))


async def _add_exit_codes(shutdown: Shutdown, stop: Stop, entry: Entry, killed: set[str], overstayed: bool) -> None:
    codes: dict[str, int | None] = {}

    async def ask(container: Container) -> None:
        if watch := shutdown.exit_codes.get(container.id):
            codes[container.name] = await asyncio.shield(watch)
        if codes.get(container.name) is None and not shutdown.stock.cri_problem:
            await asyncio.sleep(_EXIT_CODE_DELAY)
            with contextlib.suppress(CriError):
                codes[container.name] = await shutdown.machine.cri.exit_code(container.id)

    try:
        await within(_EXIT_CODE_TIMEOUT, all_of(*map(ask, stop.pod.containers)))
    finally:
        endings = []
        for name in (container.name for container in stop.pod.containers):
            code = codes.get(name)
            # Where kubelet did the killing and has removed the container since, only the clock can tell.
            if code == _KILLED_BY_SIGKILL or (code is None and overstayed):
                killed.add(name)
            ending = "exited" if code is None else f"exited with {code}"
            endings.append(
                f"{name} was killed at its limit of {stop.grace} s" if name in killed else f"{name} {ending}"
            )
        detail = f"{entry.detail}; {', '.join(endings) or 'nothing was running'}"
        shutdown.add(replace(entry, outcome=Outcome.KILLED if killed else Outcome.STOPPED, detail=detail))
