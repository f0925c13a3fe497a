import asyncio

import pytest

from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.errors import CriError
from k3s_shutdownd.core.report import Outcome, Report, Topic, Trigger
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.recorder import Observer, Recorder
from k3s_shutdownd.shutdown.sequence import Phase, run_phases
from k3s_shutdownd.store.checkpoint import Checkpoint
from tests.unit.fakes import fail, hang
from tests.unit.virtual_time import in_virtual_time


def phase(work=hang, due=100, skip_if=None):
    return Phase("phase", lambda _: work(), lambda timetable: timetable.trigger + due, skip_if)


def whole():
    return Deadline.of(Timetable(Config(), trigger=now()))


async def run(machine, *phases, deadline=None):
    checkpoint = Checkpoint(machine.paths)
    checkpoint.begin(Report("id", "edge", "boot", Trigger.LOGIND, "poweroff", 0, 149), now(), 150)
    await run_phases(phases, deadline or whole(), Recorder(checkpoint, machine.reports, Observer()))
    return [(entry.outcome, entry.duration) for entry in checkpoint.report.about(Topic.PHASE)]


@in_virtual_time
async def test_outcomes(machine):
    """Each phase gets its outcome and duration, and neither a failure nor a bug keeps the next from running."""
    assert await run(
        machine,
        phase(fail(CriError("no"))),
        phase(fail(KeyError())),
        phase(skip_if=lambda: asyncio.sleep(0, "why")),
        phase(lambda: asyncio.sleep(2), skip_if=lambda: asyncio.sleep(0)),
        phase(due=10),
        phase(due=20, skip_if=hang),
    ) == [
        (Outcome.FAILED, 0),
        (Outcome.FAILED, 0),
        (Outcome.SKIPPED, 0),
        (Outcome.DONE, 2),
        (Outcome.TIMED_OUT, 10),
        (Outcome.TIMED_OUT, 10),
    ]


@in_virtual_time
async def test_late_phase(machine):
    """It still gets a moment, unless that would break the deadline."""
    assert [took for _, took in await run(machine, phase(due=10), phase(due=5), phase(due=999), phase())] == [
        12,
        2,
        134,
        0,
    ]


@in_virtual_time
async def test_shortening_moves_a_wait_under_way():
    deadline, began = whole(), now()
    half = deadline.portion(lambda left: left / 2).within(60)
    asyncio.get_running_loop().call_later(5, deadline.shorten, began + 21)
    asyncio.get_running_loop().call_later(6, deadline.shorten, began + 100)
    assert not await half.allows(hang())
    assert (now() - began, deadline.at - began) == pytest.approx((10, 20))


@in_virtual_time
async def test_derived_deadline_is_never_later():
    deadline = whole().within(5)
    assert deadline.within(60).left == deadline.until(Timetable.end).left == pytest.approx(5)
