"""`reboot` begins with a strict drain that may be refused, and then runs what is left of the usual sequence.

A power-off that comes meanwhile cancels the strict drain, and the usual sequence takes over with its deadline.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, DisruptionBudgetError
from k3s_shutdownd.core.nodes import absences
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.report import CALLED_OFF, Result, Topic
from k3s_shutdownd.core.text import in_words
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.waiting import first_of, forever, now, within
from k3s_shutdownd.node.facts import FactFinder
from k3s_shutdownd.plan.budgets import why_budgets_may_be_overdrawn
from k3s_shutdownd.plan.findings import Level, examine_quorum
from k3s_shutdownd.plan.pod_plan import BudgetCheck, PodPlan
from k3s_shutdownd.plan.rules import is_left_to_finish
from k3s_shutdownd.plan.tiers import order, with_whole_graces
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.budgets import Budgets
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.run import current_wait
from k3s_shutdownd.shutdown.sequence import Phase, moving_pods, run_phases, sequence
from k3s_shutdownd.shutdown.wiring import Steps

_CAUSES_NAMED = 3


@dataclass(frozen=True)
class DrainRefusal:
    cause: str
    is_worth_another_try: bool = False


class StrictBudgets(Budgets):
    """The PDBs are waited for until the drain is given up. Where a shutdown would go on regardless, it is refused."""

    def __init__(self, cluster: Cluster, recorder: Recorder, finder: FactFinder, timeout: Deadline) -> None:
        super().__init__(cluster, recorder)
        self.refusal: asyncio.Future[DrainRefusal] = asyncio.Future()
        self._finder, self._timeout = finder, timeout
        self._explained: dict[str, tuple[str, float]] = {}

    def patience(self, planned: Deadline) -> Deadline:
        return self._timeout

    def may_pass(self, trouble: ApiError) -> bool:
        """Some webhooks, such as Strimzi's, answer with an error while their operator moves the pod."""
        return trouble.is_by_webhook or not self._cluster.is_reachable

    async def override(self, pod: Pod, refusal: DisruptionBudgetError, waited: float) -> None:
        await self.refuse(await self.describe(pod, refusal))

    async def go_on_unasked(self, problem: str) -> None:
        await self.refuse(problem)

    async def describe(self, pod: Pod, refusal: ApiError) -> str:
        """Adds the cause, which costs a list of pods."""
        if not isinstance(refusal, DisruptionBudgetError):
            return await super().describe(pod, refusal)
        text, at = self._explained.get(pod.uid, ("", -math.inf))
        if now() >= at + timeouts.CALL:
            text = f"the PDB of {pod} refuses: {await self._finder.explain(pod, refusal)}"
            self._explained[pod.uid] = text, now()
        return text

    async def refuse(self, cause: str, *, for_now: bool = False) -> None:
        """Never returns, so that the caller does nothing more before the drain is cancelled."""
        if not self.refusal.done():
            self.refusal.set_result(DrainRefusal(cause, is_worth_another_try=for_now))
        await forever()


@dataclass
class StrictDrain:
    """A strict drain may last until the time of the shutdown would begin to count."""

    stuck_after: float
    who_blocks: Callable[[], Awaitable[str | None]]
    refusal: DrainRefusal | None = None

    async def then_usual(self, steps: Steps) -> Result | None:
        recorder, deadline = steps.recorder, steps.deadline
        config, timeout_at = deadline.timetable.config, deadline.timetable.trigger
        timeout = deadline.within(timeout_at - now())
        # Each wait outlasts the timeout, so that it can still be named as the drain is given up.
        patience = timeout.extended(timeouts.MOMENT)
        budgets = StrictBudgets(steps.cluster, recorder, steps.finder, patience)
        if not steps.is_hurried.is_set():
            deadline.stretch(config.with_periods(lambda _: timeouts.LONGEST))  # Every pod gets its whole grace.
            endings = steps.is_hurried.wait(), asyncio.shield(budgets.refusal), self._keep_time(steps, budgets, timeout)
            await first_of(self._drain(steps, budgets, patience), *endings)
        if not steps.is_hurried.is_set():
            if budgets.refusal.done():
                self.refusal = budgets.refusal.result()
                recorder.remark(CALLED_OFF, self.refusal.cause)
                return Result.CALLED_OFF
            tiers = order(steps.planner.plan[pod] for pod in steps.tracker.running)
            deadline.stretch(with_whole_graces(config, tiers, spare=timeout_at - now() - config.total_seconds))
            deadline.begin_anew()
            recorder.note_deadline(deadline)
        await run_phases(_rest_of_the_usual_sequence(steps), deadline, recorder)
        return None

    async def _drain(self, steps: Steps, budgets: StrictBudgets, timeout: Deadline) -> None:
        deadline, recorder = steps.deadline, steps.recorder

        async def refuse_at_an_objection() -> None:
            await steps.cluster.view.until(lambda: _objection(steps), of_pods=False)
            await budgets.refuse(_objection(steps) or "")

        await run_phases([Phase("fence", steps.cordon.leaving_it_ready, Timetable.api_end)], deadline, recorder)
        if cause := _objection(steps):
            await budgets.refuse(cause)
        last_look = _LastLook(steps, budgets, self.who_blocks, timeout)
        phases = [
            Phase("let jobs finish", partial(_let_jobs_finish, steps, timeout), Timetable.api_end),
            *moving_pods(steps, steps.evictions(budgets)),
            Phase("ask budgets", last_look.run, Timetable.api_end),
        ]
        await first_of(run_phases(phases, deadline, recorder), refuse_at_an_objection())

        # The usual sequence would run them again, and override what they failed to ask.
        for phase in recorder.report.about(Topic.PHASE):
            if phase.subject in ("let jobs finish", "evict", "ask budgets") and not phase.outcome.is_clean:
                await budgets.refuse(str(phase))
        if cause := _objection(steps):
            await budgets.refuse(cause)

    async def _keep_time(self, steps: Steps, budgets: StrictBudgets, timeout: Deadline) -> None:
        """A drain isn't stuck while a pod is using its grace."""
        progressed_at = now()
        while not timeout.has_passed:
            for pod in steps.tracker.tracked:
                if request := pod.stop_request:
                    busy_until = min(now(), request.at + request.grace) if pod.running else request.at
                    progressed_at = max(progressed_at, busy_until)
            if now() >= progressed_at + self.stuck_after:
                cause = current_wait(steps.tracker, steps.recorder)
                await budgets.refuse(f"the drain was stuck for {in_words(self.stuck_after)}: {cause}", for_now=True)
            await timeout.within(timeouts.PAUSE).reached()
        await budgets.refuse(f"time ran out in the drain: {current_wait(steps.tracker, steps.recorder)}")


class _LastLook:
    """This is the point of no return.

    Every consent must hold at the same moment, just before the first pod stops in place.
    """

    def __init__(
        self, steps: Steps, budgets: StrictBudgets, who_blocks: Callable[[], Awaitable[str | None]], timeout: Deadline
    ) -> None:
        self._steps, self._budgets, self._who_blocks, self._timeout = steps, budgets, who_blocks, timeout
        self._refused: dict[str, Pod] = {}

    async def run(self, _deadline: Deadline) -> None:
        await self._list_again()
        while await self._must_wait():
            await self._until_nothing_objects()
            await self._list_again()
        self._steps.budgets.take_as_given(self._steps.budgets.unasked)

    async def _until_nothing_objects(self) -> None:
        while True:
            await asyncio.sleep(timeouts.MOMENT)
            if not await self._must_wait():
                return

    async def _list_again(self) -> None:
        """A watch may have died without a sign."""
        cluster = self._steps.cluster
        if not cluster.is_reachable:
            self._steps.recorder.say_waiting("the API is out of reach", self._timeout)
            await cluster.regained()
        cluster.view.list_again()
        if not await within(timeouts.API_PATIENCE, cluster.view.until_fresh()):
            await self._budgets.refuse("the API doesn't say how the nodes stand")

    async def _must_wait(self) -> bool:
        steps = self._steps
        plan, pod_plans = steps.planner.plan, steps.budgets.unasked
        answers = await asyncio.gather(*map(self._refusal_of, pod_plans), self._who_blocks())
        await self._refuse_if_deleted()
        doubt = why_budgets_may_be_overdrawn(list(plan.pod_plans.values()), plan.facts)
        if causes := list(filter(None, [*answers, doubt])):
            steps.recorder.say_waiting("; ".join(causes[:_CAUSES_NAMED]), self._timeout)
        return bool(causes)

    async def _refusal_of(self, planned: PodPlan) -> str | None:
        pod, budgets = planned.pod, self._budgets
        try:
            if not await within(timeouts.SLOW_CALL, budgets.rehearse(planned)):
                await budgets.refuse(f"the PDB of {pod} can't be asked (no answer in time)")
        except DisruptionBudgetError as refusal:
            self._refused[pod.uid] = pod
            if planned.budget is BudgetCheck.IN_VAIN:
                await budgets.refuse(f"{pod}: {planned.doubt}")
            if refusal.permanent:
                await budgets.override(pod, refusal, 0)
            return await budgets.describe(pod, refusal)
        except ApiError as error:
            if not budgets.may_pass(error):
                await budgets.refuse(f"the PDB of {pod} can't be asked ({error})")
            return await budgets.describe(pod, error)
        return None

    async def _refuse_if_deleted(self) -> None:
        """The API asks no PDB for a pod that is terminating, so its yes would be no consent."""
        steps = self._steps
        storage = [pod for pod in steps.tracker.running if steps.planner.plan[pod].holds_data]
        for pod in filter(steps.cluster.view.shows_deletion, [*self._refused.values(), *storage]):
            await self._budgets.refuse(f"{pod} was deleted before its PDB had agreed", for_now=True)


async def _let_jobs_finish(steps: Steps, timeout: Deadline, deadline: Deadline) -> None:
    if pods := list(filter(is_left_to_finish, steps.tracker.running)):
        await steps.jobs.until_finished(pods, timeout)
        await steps.planner.gather(deadline.within(timeouts.API_PATIENCE), deadline)  # Much may have changed.


def _objection(steps: Steps) -> str | None:
    """Says why this node mustn't go down now."""
    facts, node = steps.planner.facts, steps.cluster.view.node
    if not facts.is_cordoned:
        return "this node isn't cordoned: that has failed, or someone has uncordoned it"
    if facts.other_nodes is None:
        return "the other nodes can't be listed"
    if absent := absences(facts.other_nodes):
        return absent[0]
    # Nobody waits for a node that is under maintenance, but etcd still counts it.
    quorum = node and examine_quorum([node, *facts.other_nodes], node.name, len(steps.finder.api.servers))
    return quorum.message if quorum and quorum.level is Level.ERROR else None


def _rest_of_the_usual_sequence(steps: Steps) -> list[Phase]:
    done = {entry.subject for entry in steps.recorder.report.about(Topic.PHASE) if entry.outcome.is_clean}
    not_ready = [Phase("mark not ready", steps.cordon.mark_not_ready, Timetable.api_end)] if "fence" in done else []
    return [*not_ready, *(phase for phase in sequence(steps) if phase.name not in done)]
