"""The phases of a shutdown in their order, and running them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

from k3s_shutdownd.core.report import Outcome, Topic
from k3s_shutdownd.host.deadline import Deadline, Milestone
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.wiring import Phases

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


def sequence(phases: Phases) -> list[Phase]:
    hooks, evict, release, in_place = phases.hooks, phases.evict, phases.release_volumes, phases.in_place
    hand_over, replacements = phases.hand_over, phases.replacements
    budgets, cordons = phases.ask_budgets, phases.await_cordons
    return [
        # First, or a pod that we stop could be sent straight back here.
        Phase("fence", phases.cordon.run, Timetable.api_end),
        # While the cluster still works: a snapshot needs etcd, and a switchover needs its database.
        Phase("before drain", hooks.before_drain, Timetable.api_end, skip_if=hooks.none_before),
        # All at once and before any eviction, so that the replacements start while the lower tiers stop.
        Phase("hand over", hand_over.run, Timetable.api_end, skip_if=hand_over.nobody_would_notice),
        # While everything that they may need still runs.
        Phase("await jobs", phases.jobs.run, Timetable.api_end, skip_if=phases.jobs.none_is_awaited),
        # Through the API, so that budgets are asked and replacements start elsewhere.
        Phase("evict", evict.run, Timetable.pods_end_with_k3s, skip_if=evict.nothing_to_evict),
        # Only kubelet can let another node have a volume, and only while the volume's driver runs.
        Phase("release volumes", release.run, Timetable.api_end, skip_if=release.nothing_to_release),
        # While our kube-proxy, and perhaps the cluster's only controllers, can still hear of them.
        Phase("await replacements", replacements.run, Timetable.api_end, skip_if=replacements.none_is_needed),
        # Once the storage's users have gone, and while nothing has stopped in place.
        Phase("ask budgets", budgets.run, Timetable.api_end, skip_if=budgets.none_counts),
        # An agent that can't cordon itself would be given pods when the servers are back.
        Phase("await fences", cordons.run, Timetable.api_end, skip_if=cordons.nobody_needs_us),
        # Before the residents, or kubelet would restart them.
        Phase("stop k3s", phases.stop_k3s.run, Timetable.pods_end),
        Phase("stop residents", in_place.stop_residents, Timetable.pods_end),
        # After the volumes' users, and before whatever serves them.
        Phase("unmount volumes", phases.unmount_volumes.run, Timetable.infrastructure_end),
        Phase("stop infrastructure", in_place.stop_infrastructure, Timetable.infrastructure_end, in_place.nothing_runs),
        # Last of the local path, so that it can say what is really left.
        Phase("sweep", phases.sweep.run, Timetable.sweep_end),
        Phase("after drain", hooks.after_drain, Timetable.hooks_end, skip_if=hooks.none_after),
        Phase("seal", phases.finalize.run, Timetable.finalize_end),
    ]


def observation(phases: Phases) -> list[Phase]:
    return [Phase("observe", phases.observe.run, Timetable.phases_end)]
