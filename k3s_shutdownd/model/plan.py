"""The order in which pods stop and the time that each gets: a pure function of pods, config and time left."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from k3s_shutdownd.model.classes import PodClass, Verdict, classify
from k3s_shutdownd.model.config import Config, PriorityGroup
from k3s_shutdownd.model.infrastructure import Role
from k3s_shutdownd.model.pods import CRITICAL_PRIORITY, Pod
from k3s_shutdownd.model.timing import Timetable
from k3s_shutdownd.model.turns import Demand, grace_within, latest_start, own_end


@dataclass(frozen=True)
class Stop:
    pod: Pod
    verdict: Verdict
    grace: int
    """The pod's own, within its group's period. The deadline may still cut it short."""


@dataclass(frozen=True)
class Tier:
    """Pods that stop together."""

    pod_class: PodClass
    priority: int
    stops: tuple[Stop, ...]
    demand: Demand


@dataclass(frozen=True)
class Slot:
    """A tier's place in time, in seconds after the trigger."""

    tier: Tier
    start: float
    end: float

    def grace(self, stop: Stop) -> int:
        return grace_within(stop.grace, self.end - self.start)


def plan(pods: Iterable[Pod], timetable: Timetable) -> list[Slot]:
    """The worst case, in which every pod uses up its grace. A shutdown takes the same turns as they come."""
    tiers, end = order(pods, timetable.config), timetable.pods_end_with_k3s()
    demands = [tier.demand for tier in tiers]
    slots: list[Slot] = []
    for index, tier in enumerate(tiers):
        start = timetable.trigger + timetable.elapsed
        if slots:
            due = latest_start(demands[index - 1], slots[-1].start, demands[index:], end, timetable)
            waited_for = [slot.end for slot in slots if tier.demand.waits_for(slot.tier.demand)]
            start = max([min(due, max(slot.end for slot in slots)), slots[-1].start, *waited_for])
        killed_at = own_end(tier.demand, start, demands[index + 1 :], end, timetable)
        slots.append(Slot(tier, start, max(start, min(start + tier.demand.seconds, killed_at))))
    return [Slot(slot.tier, slot.start - timetable.trigger, slot.end - timetable.trigger) for slot in slots]


def order(pods: Iterable[Pod], config: Config) -> list[Tier]:
    groups = priority_groups(config)
    members = defaultdict(list)
    for pod in sorted(pods, key=str):
        verdict, group = classify(pod, config.infrastructure), group_of(pod.priority, groups)
        priority = group.priority if config.priority_groups else pod.priority
        place = _layer(pod, verdict), verdict.pod_class is not PodClass.MOVABLE, priority
        members[place].append(Stop(pod, verdict, grace_within(pod.grace, group.seconds)))
    tiers, holds_storage = [], False
    for (layer, _, priority), stops in sorted(members.items(), reverse=True):
        holds_storage = bool(layer) and (holds_storage or any(s.verdict.role is not Role.NETWORK for s in stops))
        demand = Demand(max(stop.grace for stop in stops), group_of(priority, groups), layer, holds_storage)
        tiers.append(Tier(stops[0].verdict.pod_class, priority, tuple(stops), demand))
    return tiers[::-1]


def priority_groups(config: Config) -> list[PriorityGroup]:
    """kubelet's groups, lowest first."""
    if config.priority_groups:
        return sorted(config.priority_groups, key=lambda group: group.priority)
    if critical := config.critical_grace_period:
        return [PriorityGroup(0, config.grace_period - critical), PriorityGroup(CRITICAL_PRIORITY, critical)]
    return [PriorityGroup(0, config.grace_period)]


def group_of(priority: int, groups: Sequence[PriorityGroup]) -> PriorityGroup:
    """The highest group not above the priority, or the first if all are."""
    return next((group for group in reversed(groups) if group.priority <= priority), groups[0])


def _layer(pod: Pod, verdict: Verdict) -> int:
    if verdict.pod_class is not PodClass.INFRASTRUCTURE:
        return 0
    if verdict.role is Role.FILE_SERVER or pod.has_external_volumes:
        return 1  # It stands on other storage, which must outlive it.
    # Tearing down a sandbox on the pod network needs the CNI's agent, which is on the host's.
    return 3 if pod.host_network else 2
