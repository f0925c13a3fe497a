"""When each tier's turn comes. Order gives way before grace does."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from k3s_shutdownd.model.config import PriorityGroup
from k3s_shutdownd.model.timing import HEAD_START, STAGGER, Timetable, fair_share

_JITTER = 0.1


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
        ahead = sum(min(each.seconds, STAGGER) for each in queue[:index])
        start = end - _kept_back(demand, queue[index + 1 :], timetable) - demand.seconds - ahead
        starts.append(start if start >= since + min(share, HEAD_START) else since + share)
    return min(starts)


def grace_within(asked: int, seconds: float) -> int:
    """Never 0, which would drop the pod's object while its containers still run."""
    return max(1, min(asked, math.floor(seconds + _JITTER)))
