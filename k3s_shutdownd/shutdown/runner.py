"""Runs phases in order: times each, holds it to the deadline, records its outcome, and goes on when it fails."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from k3s_shutdownd.host.waiting import first_of, now
from k3s_shutdownd.model.report import Outcome, Topic
from k3s_shutdownd.shutdown.context import Shutdown, Skipped


@dataclass(frozen=True)
class Phase:
    name: str
    run: Callable[[Shutdown], Awaitable[Skipped]]
    reserve: Callable[[Shutdown], float]
    """The seconds that earlier phases must leave for it."""
    stops_pods: bool = False
    """Such phases divide their time among themselves, by the plan."""


async def run_phase(shutdown: Shutdown, phase: Phase, later: Sequence[Phase], end: Callable[[], float]) -> None:
    shutdown.phase = phase.name
    shutdown.checkpoint.enter_phase(phase.name, now())
    shutdown.observer.phase_began(phase.name)
    began = now()
    try:
        outcome, detail = await _run_within_limit(shutdown, phase, later, end)
    except Exception as error:  # noqa: BLE001 - not even a bug may keep the later phases from running
        outcome, detail = Outcome.FAILED, shutdown.explain(error)
    shutdown.record(Topic.PHASE, phase.name, outcome, detail, now() - began)


async def _run_within_limit(
    shutdown: Shutdown, phase: Phase, later: Sequence[Phase], end: Callable[[], float]
) -> tuple[Outcome, str]:
    while True:
        shutdown.hurried.clear()
        limit = _limit(shutdown, phase, later, max(0.0, end() - now()))
        shutdown.phase_end = now() + limit
        work = asyncio.ensure_future(phase.run(shutdown))
        match await first_of(work, shutdown.hurried.wait(), timeout=limit):
            case 0:
                return (Outcome.SKIPPED, reason) if (reason := work.result()) else (Outcome.DONE, "")
            case None:
                return Outcome.TIMED_OUT, ""
        # The deadline has moved. The phase begins again, and plans for the time that is really left.


def _limit(shutdown: Shutdown, phase: Phase, later: Sequence[Phase], left: float) -> float:
    """All that is left, less the later phases' reserves. When that isn't enough, every reserve shrinks alike."""
    shared = [other for other in later if phase.stops_pods and other.stops_pods]
    own = sum(other.reserve(shutdown) for other in (phase, *shared))
    others = sum(other.reserve(shutdown) for other in later if other not in shared)
    return left - others * min(1.0, left / (own + others)) if others else left
