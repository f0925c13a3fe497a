"""Asking the budgets of pods that stop in place: all for `reboot`, and else storage's and those to be deleted."""

from dataclasses import dataclass, field

from k3s_shutdownd.host.waiting import all_of
from k3s_shutdownd.model.budgets import budgets_can_be_met, holds_data, is_budgeted
from k3s_shutdownd.model.infrastructure import Layer
from k3s_shutdownd.model.stops import Action, Stop
from k3s_shutdownd.model.timing import Timetable
from k3s_shutdownd.shutdown.budgets import Budgets
from k3s_shutdownd.shutdown.deadline import Deadline
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.schedule import Schedule
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.veto import Veto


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

    async def _ask(self, stops: list[Stop], patience: Deadline, answers_by: Deadline) -> None:
        self._asked.update(stop.pod.uid for stop in stops)
        moment = answers_by.timetable.moment  # The last question is put as the patience ends.
        answers_by = answers_by.patiently().extended(moment)
        await all_of(*(self.budgets.await_consent(stop.pod, patience.patiently(), answers_by) for stop in stops))

    def _unasked(self) -> list[Stop]:
        if not budgets_can_be_met(self.planner.situation):
            return []
        pods = [pod for pod in self.tracker.running if is_budgeted(pod) and not self.tracker.told_at(pod)]
        stops = (self.planner.plan[pod] for pod in pods if pod.uid not in self._asked)
        return [
            stop for stop in stops if holds_data(stop) or stop.action is Action.STOP_THEN_REPLACE or self.veto.is_held
        ]

    def _due_while_k3s_runs(self) -> list[Stop]:
        """Storage's can wait for the users that stop in place, unless the API goes before they do."""
        stops = map(self.planner.plan.__getitem__, self.tracker.running)
        has_users = any(stop.layer is Layer.WORKLOAD and stop.pod.has_external_volumes for stop in stops)
        can_wait = has_users and not self.planner.situation.is_only_server
        return [stop for stop in self._unasked() if not (can_wait and holds_data(stop))]
