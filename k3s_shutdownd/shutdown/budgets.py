"""This module asks PodDisruptionBudgets, waits for them, and puts on the record each that is overridden."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, DisruptionBudgetError
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.report import Outcome, Topic
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.waiting import all_of, now
from k3s_shutdownd.plan.budgets import SWITCHING_OVER, is_switching_over
from k3s_shutdownd.plan.pod_plan import BudgetCheck, PodPlan
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.schedule import Schedule
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder

_BY_DRY_RUN = BudgetCheck.BEFORE_K3S_STOPS, BudgetCheck.AFTER_ITS_CLIENTS


class Budgets:
    """A shutdown has to go on, so a PDB that doesn't yield in its time is overridden."""

    def __init__(self, cluster: Cluster, recorder: Recorder) -> None:
        self._cluster, self._recorder = cluster, recorder
        self._switching: set[str] = set()

    def patience(self, planned: Deadline) -> Deadline:
        """Returns how long to wait for a PDB, or for the API through which it is asked."""
        return planned

    def may_pass(self, trouble: ApiError) -> bool:
        """Says whether an answer that is neither a yes nor a PDB's no is waited out."""
        return False

    async def override(self, pod: Pod, refusal: DisruptionBudgetError, waited: float) -> None:
        if not self._recorder.has(Topic.OVERRIDE, str(pod)):
            self._recorder.record(Topic.OVERRIDE, str(pod), Outcome.OVERRIDDEN, str(refusal), waited)
            message = f"Stopping {pod} against its PodDisruptionBudget after {waited:.0f} s: {refusal}"
            self._cluster.post_event("DisruptionBudgetOverridden", message, warning=True)

    async def go_on_unasked(self, problem: str) -> None:
        """This is called before pods are stopped whose PDBs have said neither yes nor no. The caller records that."""

    async def ask_before_marking_not_ready(self, pod: Pod) -> None:
        """A webhook hears the real eviction in any case, since only that makes KubeVirt's move a machine."""
        try:
            await self._cluster.rehearse_eviction(pod)
        except DisruptionBudgetError as refusal:
            if refusal.is_by_webhook:
                await self._cluster.evict(pod, lambda: pod.grace, "")
            raise

    async def rehearse(self, planned: PodPlan) -> None:
        """Asks for a pod that stops in place, and raises the refusal if there is one."""
        await self._cluster.rehearse_eviction(planned.pod)
        if planned.overdraws:
            raise DisruptionBudgetError(planned.overdraws, permanent=False)
        await self.refuse_in_a_switchover(planned.pod)

    async def refuse_in_a_switchover(self, pod: Pod) -> None:
        if is_switching_over(self._cluster.view.latest(pod) or pod):
            self._switching.add(pod.uid)
            raise DisruptionBudgetError(SWITCHING_OVER, permanent=False)
        if pod.uid in self._switching:
            self._switching.remove(pod.uid)
            await asyncio.sleep(timeouts.PROXY_SYNC)  # Our kube-proxy has to hear of the new primary before it stops.

    async def await_consent(self, plan_of_pod: Callable[[], PodPlan], patience: Deadline, answers_by: Deadline) -> None:
        planned, began = plan_of_pod(), now()
        pod = planned.pod
        while True:
            try:
                answer_by = answers_by.within(timeouts.SLOW_CALL)
                if not answer_by.has_passed and await answer_by.allows(self.rehearse(plan_of_pod())):
                    return self._recorder.stop_waiting(pod)
                # A short deadline is no fault, unless the last copy of some data may be at stake.
                outcome = Outcome.DEGRADED if planned.holds_data else Outcome.NOTED
                return await self._do_without(pod, "no answer in time", outcome)
            except DisruptionBudgetError as refusal:
                if refusal.permanent or patience.has_passed:
                    return await self.override(pod, refusal, now() - began)
                await self.pause_after(pod, refusal, patience)
            except ApiError as error:
                return await self._do_without(pod, str(error), Outcome.DEGRADED)

    async def pause_after(self, pod: Pod, refusal: ApiError, patience: Deadline) -> None:
        self._recorder.say_waiting(await self.describe(pod, refusal), patience, about=pod)
        await patience.within(max(timeouts.PAUSE, refusal.retry_after)).reached()

    async def describe(self, pod: Pod, refusal: ApiError) -> str:
        return f"{pod} may not stop yet ({refusal})"

    async def _do_without(self, pod: Pod, cause: str, outcome: Outcome) -> None:
        if self._cluster.is_reachable:  # The API's loss is on the record already.
            self._recorder.remark(str(pod), f"its PDB can't be asked ({cause})", outcome)


@dataclass(frozen=True)
class AskBudgets:
    """This asks the PDBs of the pods that stop in place. No eviction asks them, so a dry run does."""

    budgets: Budgets
    tracker: PodTracker
    planner: Planner
    schedule: Schedule
    recorder: Recorder
    _settled: set[str] = field(default_factory=set)

    async def none_is_due(self) -> str | None:
        return None if self._due(BudgetCheck.BEFORE_K3S_STOPS) else "no PDB is to be asked now"

    async def before_k3s_stops(self, deadline: Deadline) -> None:
        patience = self.schedule.spare(deadline.timetable.config.disruption_budget_timeout).until(Timetable.api_end)
        answers_by = self.schedule.spare().until(Timetable.api_end)
        await self._ask(self._due(BudgetCheck.BEFORE_K3S_STOPS), patience, answers_by)

    @property
    def unasked(self) -> list[PodPlan]:
        """Returns the pods whose PDBs have yet to be asked, storage among them."""
        return self._due(*_BY_DRY_RUN, BudgetCheck.IN_VAIN)

    def take_as_given(self, consents: Sequence[PodPlan]) -> None:
        """A drain that has asked these PDBs itself says so here."""
        self._settled.update(planned.pod.uid for planned in consents)

    async def after_clients_of_storage(self, deadline: Deadline) -> None:
        for planned in self._due(BudgetCheck.IN_VAIN):
            self.recorder.remark(str(planned.pod), planned.doubt)
        patience = deadline.within(deadline.timetable.config.disruption_budget_timeout)
        await self._ask([each for each in self._due(*_BY_DRY_RUN) if each.holds_data], patience, deadline)

    async def _ask(self, pod_plans: Sequence[PodPlan], patience: Deadline, answers_by: Deadline) -> None:
        # The last question is put as the patience ends.
        answers_by = answers_by.extended(answers_by.timetable.moment)

        async def settle(planned: PodPlan) -> None:
            await self.budgets.await_consent(lambda: self.planner.plan[planned.pod], patience, answers_by)
            self._settled.add(planned.pod.uid)

        await all_of(*map(settle, pod_plans))

    def _due(self, *checks: BudgetCheck) -> list[PodPlan]:
        plan, tracker = self.planner.plan, self.tracker
        waiting = (
            pod for pod in tracker.running if pod.uid not in self._settled and not tracker.stop_requested_at(pod)
        )
        return [planned for planned in map(plan.__getitem__, waiting) if planned.budget in checks]
