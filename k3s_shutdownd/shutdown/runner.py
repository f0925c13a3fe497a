"""Runs phases in order: times each, holds it to its deadline, records its outcome, and goes on when it fails."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.model.report import Outcome, Topic
from k3s_shutdownd.shutdown.deadline import Deadline, Milestone
from k3s_shutdownd.shutdown.recorder import Recorder

Condition = Callable[[], Awaitable[str | None]]
"""Gives the reason if it holds."""


@dataclass(frozen=True)
class Phase:
    name: str
    run: Callable[[Deadline], Awaitable[None]]
    due: Milestone
    """It ends by then of its own accord, or is cut off a moment later."""
    skip_if: Condition | None = None


async def run_phases(phases: Iterable[Phase], deadline: Deadline, recorder: Recorder) -> None:
    for phase in phases:
        recorder.enter_phase(phase.name)
        began = now()
        try:
            outcome, detail = await _run_until_cut_off(phase, deadline)
        except Exception as error:  # noqa: BLE001 - not even a bug may keep the later phases from running
            outcome, detail = Outcome.FAILED, recorder.explain(error)
        recorder.record(Topic.PHASE, phase.name, outcome, detail, now() - began)


async def _run_until_cut_off(phase: Phase, deadline: Deadline) -> tuple[Outcome, str]:
    began, work = now(), asyncio.ensure_future(_run_unless_skipped(phase, deadline))
    backstop = deadline.until(lambda timetable: timetable.backstop(max(began, phase.due(timetable))))
    return work.result() if await backstop.allows(work) else (Outcome.TIMED_OUT, "")


async def _run_unless_skipped(phase: Phase, deadline: Deadline) -> tuple[Outcome, str]:
    if phase.skip_if and (reason := await phase.skip_if()):
        return Outcome.SKIPPED, reason
    await phase.run(deadline)
    return Outcome.DONE, ""
