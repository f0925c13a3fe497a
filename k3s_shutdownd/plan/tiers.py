"""This module works out when each tier of pods starts, and each pod's seconds. Order gives way before grace does.

Every optional wait is the smaller of its setting and the pod's slack. The plan works them out for the worst case, and
a shutdown works them out in the same way with the time that is really left as the pod's turn comes.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.config import Config, PriorityGroup, Role
from k3s_shutdownd.plan import timing
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.infrastructure import Layer
from k3s_shutdownd.plan.order import depths
from k3s_shutdownd.plan.pod_plan import BudgetCheck, PodPlan, ServiceExit, grace_within
from k3s_shutdownd.plan.timing import Timetable, fair_share


@dataclass(frozen=True)
class Demand:
    """A demand is what a tier asks of the time."""

    seconds: float
    group: PriorityGroup
    layer: int = 0
    """It is 0 for workloads. Each layer of infrastructure serves those below it."""
    holds_storage: bool = False
    """It is storage, or storage comes after it."""

    def waits_for(self, earlier: "Demand") -> bool:
        """Says whether it may never run beside that tier."""
        return self.group.priority > earlier.group.priority or self.serves(earlier)

    def serves(self, earlier: "Demand") -> bool:
        return self.holds_storage and self.layer > earlier.layer


def _kept_back(tier: Demand, later: Sequence[Demand], timetable: Timetable) -> float:
    """Returns the seconds that a tier must leave for those that wait for it."""

    def periods(demands: Sequence[Demand]) -> float:
        asked: dict[PriorityGroup, float] = defaultdict(float)
        for demand in demands:
            asked[demand.group] += demand.seconds
        return sum(min(seconds, timetable.period_kept(group.seconds)) for group, seconds in asked.items())

    higher = [demand for demand in later if demand.group.priority > tier.group.priority]
    storage = storage_reserves([demand for demand in later if demand.serves(tier)], timetable)
    return max(periods(higher), periods([demand for demand in higher if not demand.serves(tier)]) + storage)


def own_end(tier: Demand, since: float, later: Sequence[Demand], end: float, timetable: Timetable) -> float:
    """Returns when a tier's pods are killed, whatever their grace. One that starts late is still sure of a reserve."""
    share = fair_share(min(tier.seconds, timetable.reserve), [each.seconds for each in later], max(0.0, end - since))
    return max(end - _kept_back(tier, later, timetable), since + share)


def storage_reserves(storage: Sequence[Demand], timetable: Timetable) -> float:
    layers: dict[int, float] = defaultdict(float)
    for demand in storage:
        layers[demand.layer] = max(layers[demand.layer], min(demand.seconds, timetable.reserve))
    return sum(layers.values())


def latest_start(running: Demand, since: float, queue: Sequence[Demand], end: float, timetable: Timetable) -> float:
    """Returns when the first of the queue starts beside a tier that overstays.

    That is the last moment that gives every tier of the queue its own grace. If that would leave the running tier
    no head start, they all ask for more than there is, and it keeps its fair share instead.
    """
    killed_at = own_end(running, since, queue, end, timetable)
    if not queue or queue[0].waits_for(running):
        return killed_at
    rivals = {index: demand for index, demand in enumerate(queue) if not demand.waits_for(running)}
    share = fair_share(running.seconds, [demand.seconds for demand in rivals.values()], max(0.0, killed_at - since))
    starts = []
    for index, demand in rivals.items():
        ahead = sum(min(each.seconds, timeouts.STAGGER) for each in queue[:index])
        start = end - _kept_back(demand, queue[index + 1 :], timetable) - demand.seconds - ahead
        starts.append(start if start >= since + min(share, timeouts.HEAD_START) else since + share)
    return min(starts)


@dataclass(frozen=True)
class Tier:
    """A tier is the pods that stop together."""

    pod_plans: tuple[PodPlan, ...]
    demand: Demand

    @property
    def is_infrastructure(self) -> bool:
        return self.demand.layer != Layer.WORKLOAD

    def follows(self, planned: PodPlan) -> bool:
        """Says whether that pod should be gone before this tier begins."""
        return planned.rank < self.pod_plans[0].rank or any(planned.pod.uid in own.earlier for own in self.pod_plans)


@dataclass(frozen=True)
class Slot:
    """A slot is a tier's place in time, in seconds after the trigger."""

    tier: Tier
    start: float
    end: float

    def grace(self, planned: PodPlan) -> int:
        return grace_within(planned.grace, self.end - self.start)


def order(pod_plans: Iterable[PodPlan], begun: Iterable[str] = ()) -> list[Tier]:
    """`begun` are the uids of further pods, which are stopping.

    A dependency moves up as soon as its clients are gone.
    """
    pod_plans = sorted(pod_plans, key=lambda planned: str(planned.pod))
    earlier = {planned.pod.uid: planned.earlier for planned in pod_plans}
    depth, members = depths(earlier, {*earlier, *begun}), defaultdict(list)
    for planned in pod_plans:
        members[planned.rank, depth[planned.pod.uid]].append(planned)
    tiers, holds_storage = [], False
    for ((layer, _, _), _), own in sorted(members.items(), reverse=True):
        is_storage = any(planned.classification.role not in (Role.DNS, Role.NETWORK) for planned in own)
        holds_storage = layer is not Layer.WORKLOAD and (holds_storage or is_storage)
        tiers.append(Tier(tuple(own), Demand(max(map(_seconds_asked, own)), own[0].group, layer, holds_storage)))
    return tiers[::-1]


def worst_case(tiers: Sequence[Tier], timetable: Timetable) -> list[Slot]:
    """Every pod uses up its grace. A shutdown takes the same turns as they come."""
    demands = [tier.demand for tier in tiers]
    end = min(timetable.pods_end_with_k3s(), timetable.trigger + max(timetable.config.pod_seconds, timetable.elapsed))
    slots: list[Slot] = []
    for index, tier in enumerate(tiers):
        start = timetable.trigger + timetable.elapsed
        if slots:
            due = latest_start(demands[index - 1], slots[-1].start, demands[index:], end, timetable)
            waited_for = [slot.end for slot in slots if tier.demand.waits_for(slot.tier.demand)]
            start = max([min(due, max(slot.end for slot in slots)), slots[-1].start, *waited_for])
        killed_at = own_end(tier.demand, start, demands[index + 1 :], end, timetable)
        slots.append(
            Slot(tier, start, max(start, min(start + max(planned.grace for planned in tier.pod_plans), killed_at)))
        )
    return [Slot(slot.tier, slot.start - timetable.trigger, slot.end - timetable.trigger) for slot in slots]


def with_whole_graces(config: Config, tiers: Sequence[Tier], spare: float) -> Config:
    """Returns the settings under which each tier has all that it asks for, as far as `spare` more seconds allow."""

    def shortfall(group: PriorityGroup) -> float:
        asked = sum(tier.demand.seconds for tier in tiers if tier.demand.group.priority == group.priority)
        return asked + timeouts.SLOW_CALL - group.seconds if asked > group.seconds else 0

    granted = min(1.0, max(0.0, spare) / max(1.0, sum(map(shortfall, config.groups))))
    return config.with_periods(lambda group: group.seconds + granted * shortfall(group))


def _seconds_asked(planned: PodPlan) -> float:
    """DNS has no data to save, and would be taken from a slow pod for the sake of a grace that it never uses."""
    return min(planned.grace, timeouts.SETTLE) if planned.layer is Layer.DNS else planned.grace


@dataclass(frozen=True)
class Allowance:
    planned: PodPlan
    timetable: Timetable
    left: float
    """This many seconds are left until the pod is killed, whatever its grace."""
    until_next_tier: float

    @property
    def grace(self) -> int:
        return grace_within(self.planned.grace, self.left)

    @property
    def traffic_wait(self) -> float:
        """The pod waits this long for its replacement, and again for its requests to go elsewhere."""
        lag = self.timetable.kubelet_lag if self.planned.is_evicted else 0
        return min(self.timetable.config.hand_over_timeout, self._slack(lag))

    @property
    def budget_wait(self) -> float:
        return min(self.timetable.config.disruption_budget_timeout, self._slack())

    @property
    def unmount_wait(self) -> float:
        """The pod waits this long for kubelet to unmount the volume that the pod serves."""
        return min(self.timetable.config.cleanup_grace_period, self._slack())

    @property
    def outage_wait(self) -> float:
        """The pod waits this long for an API or a kubelet that has gone away. The plan has the setting."""
        return self._slack()

    @property
    def answer_wait(self) -> float:
        """An answer to its eviction is worth waiting for even when its PDB isn't."""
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
    """A pod can count on these."""

    tier: int
    """Tiers count from 1. It is 0 for a pod in which nothing runs, since that waits for no turn."""
    grace: int
    hand_over_wait: float = 0
    """The pod serves for this long if its replacement is late."""


def seconds_of_pods(slots: Sequence[Slot], facts: Facts, timetable: Timetable) -> dict[str, PodSeconds]:
    """The keys are the pods' uids."""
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
    """Returns for how long k3s may be kept up for a replacement, at the expense of the pods that stop in place."""
    slacks = (
        min(timing.slack(left, each.grace, each.pod.grace), timing.before_the_next_tier(left, each.grace))
        for each in staying
    )
    return min(timetable.config.hand_over_timeout, min(slacks, default=left))


def _room(tier: Demand, start: float, later: Sequence[Demand], timetable: Timetable) -> tuple[float, float]:
    """Returns the seconds from an evicted tier's start until its end, and until the next is due."""
    end = own_end(tier, start, later, timetable.pods_end(), timetable)
    return end - start, latest_start(tier, start, later, timetable.pods_end_with_k3s(), timetable) - start


def _after_its_waits(allowance: Allowance, facts: Facts) -> Allowance:
    """The waits cost only a grace that is being cut anyway."""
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
