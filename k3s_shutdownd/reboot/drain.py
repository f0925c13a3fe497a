"""`reboot`'s drain: a strict one that may be refused, and then the usual sequence, less what is done.

A power-off that comes meanwhile cancels the strict drain, and the usual sequence takes over with its deadline.
"""

import asyncio
from dataclasses import replace

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, DisruptionBudgetError
from k3s_shutdownd.core.nodes import absences
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.report import CALLED_OFF, Result, Topic
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.waiting import first_of, forever, now, within
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.budgets import Budgets
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.sequence import Phase, moving_pods, run_phases, sequence
from k3s_shutdownd.shutdown.wiring import Steps


class StrictBudgets(Budgets):
    """They are waited for until the timeout. Where a shutdown would go on regardless, the drain is refused."""

    def __init__(self, cluster: Cluster, recorder: Recorder, timeout: Deadline) -> None:
        super().__init__(cluster, recorder)
        self.refusal: asyncio.Future[str] = asyncio.Future()
        self._timeout = timeout

    def patience(self, planned: Deadline) -> Deadline:
        return self._timeout

    def may_pass(self, trouble: ApiError) -> bool:
        """Some webhooks, such as Strimzi's, answer with an error while their operator moves the pod."""
        return trouble.is_by_webhook or not self._cluster.is_reachable

    async def override(self, pod: Pod, refusal: DisruptionBudgetError, waited: float) -> None:
        await self.refuse(f"the budget of {pod} didn't yield in {waited:.0f} s: {refusal}")

    async def go_on_unasked(self, problem: str) -> None:
        await self.refuse(problem)

    async def refuse(self, cause: str) -> None:
        """Never returns, so that the caller does nothing more before the drain is cancelled."""
        if not self.refusal.done():
            self.refusal.set_result(cause)
        await forever()


async def strict_then_usual(steps: Steps) -> Result | None:
    """The strict drain may last until the time of the shutdown would begin to count."""
    recorder, deadline = steps.recorder, steps.deadline
    timeout = deadline.within(deadline.timetable.trigger - now())
    budgets = StrictBudgets(steps.cluster, recorder, timeout)
    if not steps.is_hurried.is_set():
        await first_of(
            _drain_strictly(steps, budgets, timeout), steps.is_hurried.wait(), asyncio.shield(budgets.refusal)
        )
    if not steps.is_hurried.is_set():
        if budgets.refusal.done():
            recorder.remark(CALLED_OFF, budgets.refusal.result())
            return Result.CALLED_OFF
        deadline.begin_anew()
        recorder.note_deadline(deadline)
    await run_phases(_rest_of_the_usual_sequence(steps), deadline, recorder)
    return None


def objection(facts: Facts) -> str | None:
    """Why this node mustn't go down now."""
    if not facts.is_cordoned:
        return "this node isn't cordoned: that has failed, or someone has uncordoned it"
    if facts.other_nodes is None:
        return "the other nodes can't be listed"
    return next(iter(absences(facts.other_nodes)), None)


async def _drain_strictly(steps: Steps, budgets: StrictBudgets, timeout: Deadline) -> None:
    deadline, recorder, cluster = steps.deadline, steps.recorder, steps.cluster

    async def refuse_at_an_objection() -> None:
        await cluster.view.until(lambda: objection(steps.planner.facts), of_pods=False)
        await budgets.refuse(objection(steps.planner.facts) or "")

    async def refuse_unless_clear() -> None:
        if cause := objection(steps.planner.facts):
            await budgets.refuse(cause)

    await run_phases([Phase("fence", steps.cordon.leaving_it_ready, Timetable.api_end)], deadline, recorder)
    await refuse_unless_clear()
    ask_budgets = Phase("ask budgets", replace(steps.budgets, budgets=budgets).all_at_once, Timetable.api_end)
    phases = [*moving_pods(steps, steps.evictions(budgets)), ask_budgets]
    await first_of(run_phases(phases, deadline, recorder), refuse_at_an_objection())

    # The usual sequence would run them again, and override what they failed to ask.
    for phase in recorder.report.about(Topic.PHASE):
        if phase.subject in ("evict", ask_budgets.name) and not phase.outcome.is_clean:
            await budgets.refuse(str(phase))

    # This is the point of no return, and a watch may have died without a sign.
    if not cluster.is_reachable:
        recorder.say_waiting("the API is out of reach", timeout)
        await timeout.allows(cluster.regained())
    cluster.view.list_again()
    if not await within(timeouts.API_PATIENCE if cluster.is_reachable else 0, cluster.view.until_fresh()):
        await budgets.refuse("the API doesn't say how the nodes stand")
    await refuse_unless_clear()


def _rest_of_the_usual_sequence(steps: Steps) -> list[Phase]:
    done = {entry.subject for entry in steps.recorder.report.about(Topic.PHASE) if entry.outcome.is_clean}
    not_ready = [Phase("mark not ready", steps.cordon.mark_not_ready, Timetable.api_end)] if "fence" in done else []
    return [*not_ready, *(phase for phase in sequence(steps) if phase.name not in done)]
