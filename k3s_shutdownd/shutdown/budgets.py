"""The owner of the disruption budgets: it asks them, and no pod stops against one without its say."""

import asyncio
from dataclasses import dataclass, field

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, DisruptionBudgetError
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.report import Outcome, Topic
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.waiting import all_of, now
from k3s_shutdownd.plan.budgets import budgets_can_be_met, holds_data, is_budgeted
from k3s_shutdownd.plan.infrastructure import Layer
from k3s_shutdownd.plan.pod_plan import Action, PodPlan
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.schedule import Schedule
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.veto import Veto


class Budgets:
    def __init__(self, cluster: Cluster, veto: Veto, recorder: Recorder) -> None:
        self._cluster, self._veto, self._recorder = cluster, veto, recorder

    @property
    def are_binding(self) -> bool:
        return self._veto.is_held

    async def ask_before_marking_not_ready(self, pod: Pod) -> None:
        """A webhook hears the real eviction in any case, since only that makes KubeVirt's move a machine."""
        try:
            await self._cluster.rehearse_eviction(pod)
        except DisruptionBudgetError as refusal:
            if refusal.is_by_webhook:
                await self._cluster.evict(pod, lambda: pod.grace, "")
            raise

    async def await_consent(self, pod: Pod, patience: Deadline, answers_by: Deadline) -> None:
        """For a pod that stops in place."""
        began = now()
        while True:
            try:
                answer = asyncio.ensure_future(self._cluster.rehearse_eviction(pod))
                if not await answers_by.within(timeouts.SLOW_CALL).allows(answer):
                    raise ApiError("no answer in time")
                return None
            except DisruptionBudgetError as refusal:
                if refusal.permanent or patience.has_passed:
                    return await self.override(pod, refusal, now() - began)
                await self.pause_after(pod, refusal, patience)
            except ApiError as error:
                if self.waits_out(error) and not patience.has_passed:
                    await self.pause_after(pod, error, patience)
                    continue
                await self._veto.cast(f"the budget of {pod} can't be asked ({error})")
                if self._cluster.is_reachable:  # Else its loss is on the record already.
                    self._recorder.remark(str(pod), f"its budget can't be asked ({error})", Outcome.DEGRADED)
                return None

    def waits_out(self, refusal: ApiError) -> bool:
        """Some webhooks, such as Strimzi's, answer with an error while their operator moves the pod."""
        return self.are_binding and refusal.is_by_webhook

    async def pause_after(self, pod: Pod, refusal: ApiError, patience: Deadline) -> None:
        self._recorder.say_waiting(f"{pod} may not stop yet ({refusal})", patience)
        await patience.within(max(timeouts.PAUSE, refusal.retry_after)).reached()

    async def override(self, pod: Pod, refusal: DisruptionBudgetError, waited: float) -> None:
        await self._veto.cast(f"the budget of {pod} didn't yield in {waited:.0f} s: {refusal}")
        if not self._recorder.has(Topic.OVERRIDE, str(pod)):
            self._recorder.record(Topic.OVERRIDE, str(pod), Outcome.OVERRIDDEN, str(refusal), waited)
            message = f"Stopping {pod} against its disruption budget after {waited:.0f} s: {refusal}"
            self._cluster.post_event("DisruptionBudgetOverridden", message, warning=True)

    async def bypass(self, pod: Pod, problem: str) -> None:
        """Before a pod is deleted whose budget has said neither yes nor no."""
        await self._veto.cast(f"{pod}: {problem}")
        self._recorder.remark(str(pod), f"{problem}, so it is deleted", Outcome.DEGRADED)


@dataclass(frozen=True)
class AskBudgets:
    budgets: Budgets
    tracker: PodTracker
    planner: Planner
    schedule: Schedule
    veto: Veto
    _asked: set[str] = field(default_factory=set)

    async def none_counts(self) -> str | None:
        return None if self._due_while_k3s_runs() else "no budget is to be asked now"

    async def run(self, deadline: Deadline) -> None:
        spare = self.schedule.spare().until(Timetable.api_end)
        patience = self.schedule.spare(deadline.timetable.config.disruption_budget_timeout).until(Timetable.api_end)
        await self._ask(self._due_while_k3s_runs(), patience, spare)

    async def now_that_users_have_gone(self, deadline: Deadline) -> None:
        await self._ask(self._unasked(), deadline.within(deadline.timetable.config.disruption_budget_timeout), deadline)

    async def _ask(self, pod_plans: list[PodPlan], patience: Deadline, answers_by: Deadline) -> None:
        self._asked.update(planned.pod.uid for planned in pod_plans)
        moment = answers_by.timetable.moment  # The last question is put as the patience ends.
        answers_by = answers_by.patiently().extended(moment)
        await all_of(
            *(self.budgets.await_consent(planned.pod, patience.patiently(), answers_by) for planned in pod_plans)
        )

    def _unasked(self) -> list[PodPlan]:
        if not budgets_can_be_met(self.planner.facts):
            return []
        pods = [pod for pod in self.tracker.running if is_budgeted(pod) and not self.tracker.stop_requested_at(pod)]
        pod_plans = (self.planner.plan[pod] for pod in pods if pod.uid not in self._asked)
        return [
            planned
            for planned in pod_plans
            if holds_data(planned) or planned.action is Action.STOP_THEN_REPLACE or self.veto.is_held
        ]

    def _due_while_k3s_runs(self) -> list[PodPlan]:
        """Storage's can wait for the users that stop in place, unless the API goes before they do."""
        pod_plans = map(self.planner.plan.__getitem__, self.tracker.running)
        has_users = any(planned.layer is Layer.WORKLOAD and planned.pod.has_external_volumes for planned in pod_plans)
        can_wait = has_users and not self.planner.facts.is_only_server
        return [planned for planned in self._unasked() if not (can_wait and holds_data(planned))]
