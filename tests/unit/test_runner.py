import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import pytest

from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.model.config import Config
from k3s_shutdownd.model.errors import (
    CriError,
)
from k3s_shutdownd.model.report import Outcome, Report, Topic, Trigger
from k3s_shutdownd.shutdown.context import Observer, Shutdown
from k3s_shutdownd.shutdown.machine import Machine
from k3s_shutdownd.shutdown.mirror import Mirror
from k3s_shutdownd.shutdown.runner import Phase, run_phase
from k3s_shutdownd.store.checkpoint import Checkpoint
from tests.unit.fakes import fail, hang
from tests.unit.virtual_time import in_virtual_time


def phase(work: Callable[[], Awaitable[Any]] = hang, reserve: float = 0, *, stops_pods: bool = False) -> Phase:
    return Phase("phase", lambda _: work(), lambda _: reserve, stops_pods)


async def run(machine: Machine, seconds: float, *phases: Phase) -> list[tuple[Outcome, float | None]]:
    checkpoint, end = Checkpoint(machine.paths), now() + seconds
    checkpoint.begin(Report("id", "edge", "boot", Trigger.LOGIND, "poweroff", 0, seconds), now(), seconds)
    shutdown = Shutdown(machine, Config(), checkpoint, Mirror(machine), Observer())
    for index, each in enumerate(phases):
        await run_phase(shutdown, each, phases[index + 1 :], lambda: end)
    return [(entry.outcome, entry.duration) for entry in shutdown.report.about(Topic.PHASE)]


@in_virtual_time
async def test_outcomes(machine: Machine) -> None:
    """Each phase gets its outcome and duration, and neither a failure nor a bug keeps the next from running."""
    works = fail(CriError("no")), fail(KeyError()), lambda: asyncio.sleep(0, "why"), lambda: asyncio.sleep(2), hang
    assert await run(machine, 10, *map(phase, works)) == [
        (Outcome.FAILED, 0),
        (Outcome.FAILED, 0),
        (Outcome.SKIPPED, 0),
        (Outcome.DONE, 2),
        (Outcome.TIMED_OUT, 8),
    ]


@pytest.mark.parametrize(("seconds", "durations"), [(100, [70, 10, 20]), (40, [10, 10, 20]), (4, [1, 1, 2])])
@in_virtual_time
async def test_reserves(machine: Machine, seconds: float, durations: list[float]) -> None:
    """A phase that hangs leaves the later ones their reserves, which shrink alike when time is short."""
    ran = await run(machine, seconds, *(phase(reserve=reserve) for reserve in (10, 10, 20)))
    assert [took for _, took in ran] == durations


@in_virtual_time
async def test_unused_time_passes_on(machine: Machine) -> None:
    """What a quick phase leaves, the next one may use."""
    ran = await run(machine, 100, phase(lambda: asyncio.sleep(1), 50), phase(reserve=5), phase(reserve=5))
    assert [took for _, took in ran] == [1, 94, 5]


@in_virtual_time
async def test_pod_phases_share_their_time(machine: Machine) -> None:
    """A phase that stops pods sees the other such phases' time too, because the plan divides it."""
    ran = await run(machine, 100, phase(stops_pods=True), phase(reserve=30, stops_pods=True), phase(reserve=5))
    assert ran[0] == (Outcome.TIMED_OUT, 95)
