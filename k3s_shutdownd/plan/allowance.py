"""A pod's seconds: its grace, and each wait that comes before it.

Every optional wait is the smaller of its setting and the pod's slack. The plan works them out for the worst case, and
a shutdown works them out in the same way with the time that is really left as the pod's turn comes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.plan import timing
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.pod_plan import BudgetCheck, PodPlan, ServiceExit, grace_within
from k3s_shutdownd.plan.tiers import Demand, Slot, Tier, latest_start, own_end
from k3s_shutdownd.plan.timing import Timetable


@dataclass(frozen=True)
class Allowance:
    planned: PodPlan
    timetable: Timetable
    left: float
    """Until the pod is killed, whatever its grace."""
    until_next_tier: float

    @property
    def grace(self) -> int:
        return grace_within(self.planned.grace, self.left)

    @property
    def traffic_wait(self) -> float:
        """For its replacement, and again for its requests to go elsewhere."""
        lag = self.timetable.kubelet_lag if self.planned.is_evicted else 0
        return min(self.timetable.config.hand_over_timeout, self._slack(lag))

    @property
    def budget_wait(self) -> float:
        return min(self.timetable.config.disruption_budget_timeout, self._slack())

    @property
    def outage_wait(self) -> float:
        """For an API or a kubelet that has gone away. The plan has the setting."""
        return self._slack()

    @property
    def answer_wait(self) -> float:
        """An answer to its eviction is worth waiting for even when its budget isn't."""
        return timing.for_an_answer(self.left, self.until_next_tier, self.timetable.kubelet_lag)

    @property
    def remote_clients_wait(self) -> float:
        return timing.for_remote_clients(self.left, self.until_next_tier, self.planned.grace)

    def after(self, seconds: float) -> "Allowance":
        return replace(self, left=self.left - seconds, until_next_tier=self.until_next_tier - seconds)

    def _slack(self, lag: float = 0) -> float:
        planned, until_next_tier = self.planned, self.until_next_tier
        limits = [
            timing.slack(self.left, planned.grace, planned.pod.grace, lag),
            timing.before_the_next_tier(until_next_tier, planned.grace),
        ]
        if planned.has_dependencies:
            stays_up = planned.dependencies_stay_up
            limits.append(timing.before_a_dependency(until_next_tier, planned.grace, stays_up=stays_up))
        return max(0.0, min(limits))


@dataclass(frozen=True)
class PodSeconds:
    """What a pod can count on."""

    tier: int
    """From 1. It is 0 for a pod in which nothing runs, since that waits for no turn."""
    grace: int
    hand_over_wait: float = 0
    """For how long it serves if its replacement is late."""


def seconds_of_pods(slots: Sequence[Slot], facts: Facts, timetable: Timetable) -> dict[str, PodSeconds]:
    """By the pod's uid."""
    demands, found = [slot.tier.demand for slot in slots], {}
    staying = [slot.tier for slot in slots if not slot.tier.pod_plans[0].is_evicted]
    wait_in_place = _hand_over_wait_in_place(staying, facts.now, timetable)
    for index, slot in enumerate(slots):
        own, later = demands[index], demands[index + 1 :]
        # Hand-overs all begin at once, so the shortest wait is that of a tier whose turn comes at once.
        earliest = _room(own, facts.now, later, timetable)
        latest = _room(own, timetable.trigger + slot.start, later, timetable)
        for planned in slot.tier.pod_plans:
            if planned.is_evicted:
                grace = _after_its_waits(Allowance(planned, timetable, *latest), facts).grace
                wait = Allowance(planned, timetable, *earliest).traffic_wait
                wait = min(wait, max(0.0, timetable.last_hand_over() - facts.now))
            else:
                grace, wait = planned.grace, wait_in_place
            found[planned.pod.uid] = PodSeconds(index + 1, min(grace, slot.grace(planned)), wait)
    return found


def replacement_wait(staying: Iterable[PodPlan], left: float, timetable: Timetable) -> float:
    """For how long k3s may be kept up for a replacement, at the expense of the pods that stop in place."""
    slacks = (
        min(timing.slack(left, each.grace, each.pod.grace), timing.before_the_next_tier(left, each.grace))
        for each in staying
    )
    return min(timetable.config.hand_over_timeout, min(slacks, default=left))


def _room(tier: Demand, start: float, later: Sequence[Demand], timetable: Timetable) -> tuple[float, float]:
    """The seconds from an evicted tier's start until its end, and until the next is due."""
    end = own_end(tier, start, later, timetable.pods_end(), timetable)
    return end - start, latest_start(tier, start, later, timetable.pods_end_with_k3s(), timetable) - start


def _after_its_waits(allowance: Allowance, facts: Facts) -> Allowance:
    """They cost only a grace that is being cut anyway."""
    planned = allowance.planned
    if planned.hand_over:
        allowance = allowance.after(allowance.traffic_wait)
    if ServiceExit.BEFORE_ITS_EVICTION in planned.leaves_services and facts.services_of(planned.pod):
        allowance = allowance.after(min(timeouts.SPREAD, allowance.traffic_wait))
    if planned.budget is BudgetCheck.BY_EVICTION and planned.pod.uid in facts.refused_by_budget:
        allowance = allowance.after(allowance.budget_wait)
    return allowance


def _hand_over_wait_in_place(staying: Sequence[Tier], now: float, timetable: Timetable) -> float:
    """That wait comes before k3s stops, and ranks with a tier."""
    config, end = timetable.config, timetable.pods_end_with_k3s()
    wait = Demand(config.hand_over_timeout, config.groups[0])
    due = latest_start(wait, now, [tier.demand for tier in staying], end, timetable)
    pod_plans = [planned for tier in staying for planned in tier.pod_plans]
    return max(0.0, min(replacement_wait(pod_plans, end - now, timetable), min(due, timetable.api_end()) - now))
