"""This module lists the phases of a shutdown in their order, and runs them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.report import Outcome, Topic
from k3s_shutdownd.host.deadline import Deadline, Milestone
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.node.dry_run import dry_run_shutdown
from k3s_shutdownd.node.facts import FactFinder
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.pods.evict import Evict
from k3s_shutdownd.shutdown.ready_pods import ReadyPods
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.wiring import Steps

Condition = Callable[[], Awaitable[str | None]]
"""Gives the reason if it holds."""


@dataclass(frozen=True)
class Phase:
    name: str
    run: Callable[[Deadline], Awaitable[None]]
    due: Milestone
    """It ends by then of its own accord, or is cut off a moment later."""
    skip_if: Condition | None = None


def sequence(steps: Steps) -> list[Phase]:
    """Returns the usual sequence, which every trigger ends with.

    The phases' names are released, and appear in every report.
    """
    budgets, cordons, in_place, hooks = steps.budgets, steps.other_cordons, steps.in_place, steps.hooks
    return [
        # The cordon comes first, or a pod that we stop could be sent straight back here.
        Phase("fence", steps.cordon.run, Timetable.api_end),
        *moving_pods(steps, steps.evict),
        # The PDBs are asked while nothing has stopped in place.
        Phase("ask budgets", budgets.before_k3s_stops, Timetable.api_end, skip_if=budgets.none_is_due),
        # An agent that can't cordon itself would be given pods when the servers are back.
        Phase("await fences", cordons.run, Timetable.api_end, skip_if=cordons.nobody_needs_us),
        # k3s stops before the remaining pods, or kubelet would restart them.
        Phase("stop k3s", steps.stop_k3s.run, Timetable.pods_end),
        Phase("stop residents", in_place.stop_residents, Timetable.pods_end),
        # Volumes are unmounted after their users have stopped, and before whatever serves them does.
        Phase("unmount volumes", steps.unmount.run, Timetable.infrastructure_end),
        Phase("stop infrastructure", in_place.stop_infrastructure, Timetable.infrastructure_end, in_place.nothing_runs),
        # The clean-up ends the work on the node, so that it can say what is really left.
        Phase("sweep", steps.sweep.run, Timetable.sweep_end),
        Phase("after drain", hooks.after_drain, Timetable.hooks_end, skip_if=hooks.none_after),
        Phase("seal", steps.finalize.run, Timetable.finalize_end),
    ]


def moving_pods(steps: Steps, evict: Evict) -> list[Phase]:
    """No pod stops in place in these, so the node can still return to service as it is."""
    hooks, hand_over, release, replacements = steps.hooks, steps.hand_over, steps.release, steps.replacements
    return [
        # The hooks run while the cluster still works: a snapshot needs etcd, and a switchover needs its database.
        Phase("before drain", hooks.before_drain, Timetable.api_end, skip_if=hooks.none_before),
        # All hand-overs begin before any eviction, so that the replacements start while the lower tiers stop.
        Phase("hand over", hand_over.run, Timetable.api_end, skip_if=hand_over.nobody_would_notice),
        # Jobs finish while everything that they may need still runs.
        Phase("await jobs", steps.jobs.run, Timetable.api_end, skip_if=steps.jobs.none_is_awaited),
        # Pods go through the API, so that PDBs are asked and replacements start elsewhere.
        Phase("evict", evict.run, Timetable.pods_end_with_k3s, skip_if=evict.nothing_to_evict),
        # Only kubelet can let another node have a volume, and only while the volume's driver runs.
        Phase("release volumes", release.run, Timetable.api_end, skip_if=release.nothing_to_release),
        # Our kube-proxy, and perhaps the cluster's only controllers, must still be there to hear of them.
        Phase("await replacements", replacements.run, Timetable.api_end, skip_if=replacements.none_is_needed),
    ]


def observation(steps: Steps) -> list[Phase]:
    """Under `observeOnly`, the plan goes on the record, and nothing is touched."""
    observe = partial(_record_dry_run, steps.finder, steps.cluster, steps.ready_pods, steps.recorder)
    return [Phase("observe", observe, Timetable.phases_end)]


async def _record_dry_run(
    finder: FactFinder, cluster: Cluster, ready_pods: ReadyPods, recorder: Recorder, deadline: Deadline
) -> None:
    config, limit = deadline.timetable.config, deadline.timetable.limit
    dry_run = await dry_run_shutdown(
        finder, cluster.view, config, limit=limit, whole_cluster=cluster.is_going_down, deadline=deadline
    )
    await deadline.within(timeouts.SETTLE).allows(ready_pods.note())
    plan = dry_run.plan
    for caveat in dry_run.caveats:
        recorder.remark("Plan", caveat)
    recorder.note_if_it_applies(plan.defer_not_ready)
    recorder.note_if_it_applies(plan.stop_in_place)
    for uid, seconds in plan.seconds.items():
        planned = plan.pod_plans[uid]
        place = f"tier {seconds.tier}, {planned.classification.pod_class.value} ({planned.reason})"
        detail = f"{place}, grace {seconds.grace} s, {planned.method.value}"
        recorder.record(Topic.POD, str(planned.pod), Outcome.PLANNED, detail)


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
