"""Pods that stop together form a tier. This says when each tier starts: order gives way before grace does."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.config import PriorityGroup, Role
from k3s_shutdownd.plan.dependencies import depths
from k3s_shutdownd.plan.infrastructure import Layer
from k3s_shutdownd.plan.pod_plan import PodPlan, grace_within
from k3s_shutdownd.plan.timing import Timetable, fair_share


@dataclass(frozen=True)
class Demand:
    """What a tier asks of the time."""

    seconds: float
    group: PriorityGroup
    layer: int = 0
    """0 for workloads. Each layer of infrastructure serves those below it."""
    holds_storage: bool = False
    """It is storage, or storage comes after it."""

    def waits_for(self, earlier: "Demand") -> bool:
        """Whether it may never run beside that tier."""
        return self.group.priority > earlier.group.priority or self.serves(earlier)

    def serves(self, earlier: "Demand") -> bool:
        return self.holds_storage and self.layer > earlier.layer


def _kept_back(tier: Demand, later: Sequence[Demand], timetable: Timetable) -> float:
    """The seconds that a tier must leave for those that wait for it."""

    def periods(demands: Sequence[Demand]) -> float:
        asked: dict[PriorityGroup, float] = defaultdict(float)
        for demand in demands:
            asked[demand.group] += demand.seconds
        return sum(min(seconds, timetable.period_kept(group.seconds)) for group, seconds in asked.items())

    higher = [demand for demand in later if demand.group.priority > tier.group.priority]
    storage = storage_reserves([demand for demand in later if demand.serves(tier)], timetable)
    return max(periods(higher), periods([demand for demand in higher if not demand.serves(tier)]) + storage)


def own_end(tier: Demand, since: float, later: Sequence[Demand], end: float, timetable: Timetable) -> float:
    """When a tier's pods are killed, whatever their grace. One that starts late is still sure of a reserve."""
    share = fair_share(min(tier.seconds, timetable.reserve), [each.seconds for each in later], max(0.0, end - since))
    return max(end - _kept_back(tier, later, timetable), since + share)


def storage_reserves(storage: Sequence[Demand], timetable: Timetable) -> float:
    layers: dict[int, float] = defaultdict(float)
    for demand in storage:
        layers[demand.layer] = max(layers[demand.layer], min(demand.seconds, timetable.reserve))
    return sum(layers.values())


def latest_start(running: Demand, since: float, queue: Sequence[Demand], end: float, timetable: Timetable) -> float:
    """When the first of the queue starts beside a tier that overstays.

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
    """Pods that stop together."""

    pod_plans: tuple[PodPlan, ...]
    demand: Demand

    @property
    def is_infrastructure(self) -> bool:
        return self.demand.layer != Layer.WORKLOAD

    def follows(self, planned: PodPlan) -> bool:
        """Whether that pod should be gone before this tier begins."""
        return planned.rank < self.pod_plans[0].rank or any(planned.pod.uid in own.earlier for own in self.pod_plans)


@dataclass(frozen=True)
class Slot:
    """A tier's place in time, in seconds after the trigger."""

    tier: Tier
    start: float
    end: float

    def grace(self, planned: PodPlan) -> int:
        return grace_within(planned.grace, self.end - self.start)


def order(pod_plans: Iterable[PodPlan], begun: Iterable[str] = ()) -> list[Tier]:
    """`begun` are the uids of further pods, which are stopping. A server moves up as soon as its clients are gone."""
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


def _seconds_asked(planned: PodPlan) -> float:
    """DNS has no data to save, and would be taken from a slow pod for the sake of a grace that it never uses."""
    return min(planned.grace, timeouts.SETTLE) if planned.layer is Layer.DNS else planned.grace
