"""The schedule starts each tier when it is due."""

import asyncio
import math
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.host.deadline import Deadline, Milestone
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import forever, now
from k3s_shutdownd.plan.pod_plan import PodPlan, grace_within
from k3s_shutdownd.plan.tiers import Allowance, Demand, Tier, latest_start, order, own_end, replacement_wait
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.tracked_pod import StopRequest
from k3s_shutdownd.shutdown.pods.tracker import PodTracker

Queue = Callable[[], Sequence[Tier]]


@dataclass(frozen=True)
class StopWindow:
    """A stop window is the time in which one pod may stop."""

    planned: PodPlan
    end: Deadline
    """The pod is killed at this time, whatever its grace."""
    next_tier: Deadline

    def grace(self) -> int:
        return grace_within(self.planned.grace, self.end.left)

    def hook_end(self, request: StopRequest) -> Deadline:
        """Returns when the signal is due, even if the preStop hook still runs."""
        asked = request.planned.pod.grace  # An eviction replaces the grace in the pod's own description.

        def granted() -> float:
            return min(self.planned.grace, self.end.at - request.at)

        return self.end.until(lambda timetable: request.at + timetable.for_a_pre_stop_hook(granted(), asked))

    def wait(self, seconds: Callable[[Allowance], float]) -> Deadline:
        """Returns one of the pod's waits, from now. It is worked out anew if the deadline moves."""
        began = now()

        def allowance(timetable: Timetable) -> Allowance:
            return Allowance(self.planned, timetable, self.end.at - began, self.next_tier.at - began)

        return self.end.until(lambda timetable: began + seconds(allowance(timetable)))

    def wait_for_traffic(self) -> Deadline:
        return self.wait(lambda allowance: allowance.traffic_wait)


Work = Callable[[StopWindow], Coroutine[Any, Any, None]]


@dataclass(frozen=True)
class _Begun:
    demand: Demand
    since: float
    work: list[tuple[PodPlan, "asyncio.Task[None]"]]
    holds_order: bool


class Schedule:
    """A tier's pods go on stopping when the next tier, or the next phase, starts beside them."""

    def __init__(
        self, tracker: PodTracker, planner: Planner, deadline: Deadline, pods_end: Milestone, tasks: Tasks
    ) -> None:
        """The tiers' starts are counted back from `pods_end`."""
        self._tracker, self._deadline, self._pods_end, self._tasks = tracker, deadline, pods_end, tasks
        self._planner = planner
        self._begun: list[_Begun] = []

    def waiting(self, chosen: Callable[[Pod], bool] = lambda _: True) -> list[Tier]:
        busy = self._under_way()
        return self._order(pod for pod in self._tracker.running if pod.uid not in busy and chosen(pod))

    def begin(self, queue: Sequence[Tier], act: Work, end: Milestone, *, holds_order: bool = True) -> None:
        """Starts the first of the queue, whose pods must be gone by `end` less what the others keep."""
        tier, later, began = queue[0], [each.demand for each in queue[1:]], now()

        def killed_at(timetable: Timetable) -> float:
            """Even past the pods' deadline, a tier gets a moment for its signals, and a slow node's lag."""
            signals_sent = began + max(timetable.moment, timetable.node_lag)
            return max(own_end(tier.demand, began, later, end(timetable), timetable), signals_sent)

        since = self._stop_requested_at(tier) or began
        own, next_tier = self._deadline.until(killed_at), self._due(tier.demand, since, queue[1:])
        work = [(planned, self._tasks.start(act(StopWindow(planned, own, next_tier)))) for planned in tier.pod_plans]
        self._begun.append(_Begun(tier.demand, since, work, holds_order))

    async def await_turn(self, queue: Queue) -> None:
        """Waits until the first of the queue may begin or, if it is empty, until the tiers that have begun are gone."""
        in_order = [begun for begun in self._begun if begun.holds_order]
        await self._await_gone_or_due(in_order, queue, Tier.follows)
        if tiers := queue():
            await _all_done([t for each in in_order if tiers[0].demand.waits_for(each.demand) for _, t in each.work])

    async def await_latest_start(self, queue: Queue) -> None:
        """Use it for work that must come before the first of the queue, and can't wait until that would begin."""
        await self._await_gone_or_due(self._begun, queue, lambda *_: True)

    def spare(self, seconds: float = math.inf) -> Deadline:
        """Returns a deadline for other work that asks for so long.

        It ranks with a tier, ahead of those that have yet to be told.
        """
        tiers = self._order(self._tracker.running)
        untold = [tier for tier in tiers if not self._stop_requested_at(tier)]
        lowest = self._deadline.timetable.config.groups[0]
        ahead = [(tier.demand, at) for tier in tiers if (at := self._stop_requested_at(tier))][-1:]
        dues = [self._due(demand, since, untold) for demand, since in (*ahead, (Demand(seconds, lowest), now()))]
        return self._deadline.within(seconds).until(lambda _: min(due.at for due in dues))

    def slack_with_k3s(self, staying: Sequence[PodPlan]) -> Deadline:
        """Returns a deadline for keeping k3s up for the traffic's sake, while these pods wait to stop in place."""
        deadline = self._deadline
        pods_end = deadline.until(Timetable.pods_end_with_k3s)
        slack = pods_end.portion(lambda left: replacement_wait(staying, left, deadline.timetable))
        patience = self.spare(deadline.timetable.config.hand_over_timeout).until(Timetable.api_end)
        return patience.until(lambda _: slack.at)

    async def finish(self) -> None:
        await self._tasks.finish()

    def close(self) -> None:
        self._tasks.cancel()

    def _order(self, pods: Iterable[Pod]) -> list[Tier]:
        plan = self._planner.plan
        return order((plan[pod] for pod in pods), self._under_way())

    def _under_way(self) -> dict[str, "asyncio.Task[None]"]:
        return {planned.pod.uid: task for each in self._begun for planned, task in each.work if not task.done()}

    async def _await_gone_or_due(
        self, begun: Sequence[_Begun], queue: Queue, follows: Callable[[Tier, PodPlan], bool]
    ) -> None:
        while True:
            tiers = queue()
            ahead = [
                (each, task) for each in begun for planned, task in each.work if not tiers or follows(tiers[0], planned)
            ]
            if all(task.done() for _, task in ahead):
                return
            last = ahead[-1][0]
            due = self._due(last.demand, last.since, tiers) if tiers else self._deadline
            if due.has_passed or (tiers and self._stop_requested_at(tiers[0])):
                return
            # Another tier may be first once a client has gone, an eviction has failed or a container has turned up.
            clients = {uid for tier in tiers for planned in tier.pod_plans for uid in planned.earlier}
            of_clients = [task for uid, task in self._under_way().items() if uid in clients]
            await due.within(timeouts.MOMENT).first_of(_all_done([task for _, task in ahead]), _one_done(of_clients))

    def _due(self, running: Demand, since: float, queue: Sequence[Tier]) -> Deadline:
        demands = [tier.demand for tier in queue]
        return self._deadline.until(lambda t: latest_start(running, since, demands, self._pods_end(t), t))

    def _stop_requested_at(self, tier: Tier) -> float | None:
        """If all its pods are stopping already, its turn came when they were told."""
        times = [self._tracker.stop_requested_at(planned.pod) for planned in tier.pod_plans]
        return None if None in times else min(at or 0 for at in times)


async def _all_done(tasks: Sequence["asyncio.Task[None]"]) -> None:
    if tasks:
        await asyncio.wait(tasks)


async def _one_done(tasks: Sequence["asyncio.Task[None]"]) -> None:
    await (asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED) if tasks else forever())
