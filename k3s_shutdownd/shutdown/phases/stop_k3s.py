"""Stopping k3s so that nothing is restarted, and getting the runtime back without it."""

import asyncio
import signal
from collections.abc import Awaitable

from k3s_shutdownd.host.retrying import retry_until
from k3s_shutdownd.host.waiting import all_of, first_of, now, result_within, within
from k3s_shutdownd.model.classes import PodClass, classify
from k3s_shutdownd.model.errors import CriError, Error, SystemdError
from k3s_shutdownd.model.processes import Process, k3s_and_runtimes
from k3s_shutdownd.shutdown.context import Shutdown, Skipped
from k3s_shutdownd.shutdown.decisions import other_nodes
from k3s_shutdownd.shutdown.deletions import complete_deletions
from k3s_shutdownd.shutdown.hand_over import announce_not_ready, excuse_jobs, withdraw_endpoints
from k3s_shutdownd.shutdown.recovery import our_containerd
from k3s_shutdownd.store.checkpoint import Step

_EXIT_TIMEOUT = 5.0
_CONTAINERD_TIMEOUT = 15.0
_PING_INTERVAL = 0.02
_PROPAGATION = 0.3


async def stop_k3s(shutdown: Shutdown) -> Skipped:
    if shutdown.machine.is_only_server and shutdown.api.is_open:
        await within(shutdown.phase_time_left / 4, _last_words(shutdown))
        shutdown.end_api()
    with shutdown.despite_failure():
        await _stop_unit(shutdown)
    handing_over = shutdown.errands.start(_hand_over(shutdown, withdraw=True))
    shutdown.errands.start(_complete_deletions_after(shutdown, handing_over))
    try:
        await _ensure_runtime(shutdown)
    except Error as error:
        shutdown.remark("containerd", f"can't be started alone: {error}")
    # Traffic should leave the residents before they stop, but not at the price of their grace.
    await within(shutdown.phase_time_left / 4, asyncio.shield(handing_over))
    return None


async def _last_words(shutdown: Shutdown) -> None:
    """The API goes down with us, and so do the controllers that pass the news on to the other nodes.

    Our own kube-proxy hears it too, and cuts the pods off from each other. So it is said only if others need it.
    """
    others = await other_nodes(shutdown.machine)
    withdraw = others is None or any(node.ready for node in others)
    await all_of(_hand_over(shutdown, withdraw=withdraw), complete_deletions(shutdown))
    await shutdown.errands.finish()
    if shutdown.unready:
        await asyncio.sleep(_PROPAGATION)


async def _hand_over(shutdown: Shutdown, *, withdraw: bool) -> None:
    rules = shutdown.config.infrastructure
    residents = [p for p in shutdown.stock.running if classify(p, rules).pod_class is not PodClass.INFRASTRUCTURE]
    if not shutdown.not_ready_deferred:
        await announce_not_ready(shutdown)
    # When every node is going, there is no better place for the traffic, and it may be someone's last write.
    withdrawn = residents if withdraw and not shutdown.urgency.cluster else ()
    await all_of(withdraw_endpoints(shutdown, withdrawn), excuse_jobs(shutdown, residents))


async def _complete_deletions_after(shutdown: Shutdown, handing_over: "asyncio.Task[None]") -> None:
    """While containerd loads. The residents wait for the hand-over, so that goes first."""
    await asyncio.wait([handing_over])
    await complete_deletions(shutdown)


async def _stop_unit(shutdown: Shutdown) -> None:
    machine = shutdown.machine
    # Side by side, since PID 1 is at its busiest now.
    stopping = shutdown.duties.start(machine.systemd.is_stopping())
    unit, processes = await asyncio.gather(
        machine.systemd.unit_state(machine.installation.unit), machine.processes.scan()
    )
    if unit.wanted:
        shutdown.checkpoint.note(Step.K3S_STOPPED, now())
    main = machine.processes.find(unit.main_pid) if unit.main_pid else None
    k3s, runtimes = k3s_and_runtimes(main, processes) if main else ([], [])

    def kill(reason: str) -> None:
        shutdown.remark("k3s", f"killed, because {reason}")
        for process in k3s:
            machine.processes.signal(process, signal.SIGKILL)

    if main and machine.pod_network_dies_on_clean_exit():
        kill("a clean exit would take down flannel's WireGuard device")
    with shutdown.despite_failure():
        await result_within(
            shutdown.phase_time_left / 4, _ask_to_exit(shutdown, main, stopping), SystemdError("systemd is slow")
        )
    if k3s and not await within(min(_EXIT_TIMEOUT, shutdown.phase_time_left / 3), machine.processes.exited(k3s)):
        kill("it didn't exit in time")
    await within(min(_EXIT_TIMEOUT, shutdown.phase_time_left / 3), machine.processes.exited(runtimes))


async def _ask_to_exit(shutdown: Shutdown, main: Process | None, system_is_stopping: Awaitable[bool]) -> None:
    machine = shutdown.machine
    if not await system_is_stopping:
        await machine.systemd.stop(machine.installation.unit)
    elif main:  # Its stop job is queued behind ours, which also keeps it from being restarted.
        machine.processes.signal(main, signal.SIGTERM)


async def _ensure_runtime(shutdown: Shutdown) -> None:
    """Hooks and stop signals need it, and so does a container that logs: without a reader, its output blocks."""
    machine = shutdown.machine
    if not machine.installation.has_embedded_containerd or not await machine.containerd.has_bundles():
        return None
    ours = our_containerd(shutdown.checkpoint)
    if await within(0.01, machine.processes.exited(ours)):
        try:
            return await machine.cri.ping()
        except CriError:
            ours = [await machine.containerd.start()]
            shutdown.checkpoint.note(Step.CONTAINERD, now(), str(ours[0].pid), ours[0].started)
    end = now() + min(_CONTAINERD_TIMEOUT, 0.7 * shutdown.phase_time_left)
    answer = retry_until(end, machine.cri.ping, CriError, longest_pause=_PING_INTERVAL)
    if await first_of(answer, machine.processes.exited(ours), timeout=end - now()) != 0:
        raise CriError("it exited or didn't answer; see its log")
    return None
