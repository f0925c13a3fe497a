"""The plan's pods in tiers, and the time that each tier gets at worst."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from k3s_shutdownd.model.dependencies import depths
from k3s_shutdownd.model.infrastructure import Layer, Role
from k3s_shutdownd.model.stops import Stop
from k3s_shutdownd.model.timing import DNS_EXIT, Timetable
from k3s_shutdownd.model.turns import Demand, grace_within, latest_start, own_end


@dataclass(frozen=True)
class Tier:
    """Pods that stop together."""

    stops: tuple[Stop, ...]
    demand: Demand

    @property
    def is_infrastructure(self) -> bool:
        return self.demand.layer != Layer.WORKLOAD

    def follows(self, stop: Stop) -> bool:
        """Whether that pod should be gone before this tier begins."""
        return stop.rank < self.stops[0].rank or any(stop.pod.uid in own.earlier for own in self.stops)


@dataclass(frozen=True)
class Slot:
    """A tier's place in time, in seconds after the trigger."""

    tier: Tier
    start: float
    end: float

    def grace(self, stop: Stop) -> int:
        return grace_within(stop.grace, self.end - self.start)


def order(stops: Iterable[Stop], begun: Iterable[str] = ()) -> list[Tier]:
    """`begun` are the uids of further pods, which are stopping. A server moves up as soon as its clients are gone."""
    stops = sorted(stops, key=lambda stop: str(stop.pod))
    earlier = {stop.pod.uid: stop.earlier for stop in stops}
    depth, members = depths(earlier, {*earlier, *begun}), defaultdict(list)
    for stop in stops:
        members[stop.rank, depth[stop.pod.uid]].append(stop)
    tiers, holds_storage = [], False
    for ((layer, _, _), _), own in sorted(members.items(), reverse=True):
        is_storage = any(stop.verdict.role not in (Role.DNS, Role.NETWORK) for stop in own)
        holds_storage = layer is not Layer.WORKLOAD and (holds_storage or is_storage)
        tiers.append(Tier(tuple(own), Demand(max(map(_seconds_asked, own)), own[0].group, layer, holds_storage)))
    return tiers[::-1]


def worst_case(tiers: Sequence[Tier], timetable: Timetable) -> list[Slot]:
    """Every pod uses up its grace. A shutdown takes the same turns as they come."""
    demands, end = [tier.demand for tier in tiers], timetable.pods_end_with_k3s()
    slots: list[Slot] = []
    for index, tier in enumerate(tiers):
        start = timetable.trigger + timetable.elapsed
        if slots:
            due = latest_start(demands[index - 1], slots[-1].start, demands[index:], end, timetable)
            waited_for = [slot.end for slot in slots if tier.demand.waits_for(slot.tier.demand)]
            start = max([min(due, max(slot.end for slot in slots)), slots[-1].start, *waited_for])
        killed_at = own_end(tier.demand, start, demands[index + 1 :], end, timetable)
        slots.append(Slot(tier, start, max(start, min(start + max(stop.grace for stop in tier.stops), killed_at))))
    return [Slot(slot.tier, slot.start - timetable.trigger, slot.end - timetable.trigger) for slot in slots]


def _seconds_asked(stop: Stop) -> float:
    """DNS has no data to save, and would be taken from a slow pod for the sake of a grace that it never uses."""
    return min(stop.grace, DNS_EXIT) if stop.layer is Layer.DNS else stop.grace
