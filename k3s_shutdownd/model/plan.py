"""The order in which pods stop and the time that each gets: a pure function of pods, config and time left."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from k3s_shutdownd.model.budget import Budget
from k3s_shutdownd.model.classes import PodClass, Verdict, classify
from k3s_shutdownd.model.config import Config, PriorityGroup
from k3s_shutdownd.model.infrastructure import Role
from k3s_shutdownd.model.pods import CRITICAL_PRIORITY, Pod

RESERVE = 10.0
"""What a later tier keeps, however long an earlier one would like. Most pods ask for 30 s and need far less."""


@dataclass(frozen=True)
class Stop:
    pod: Pod
    verdict: Verdict
    grace: int

    @property
    def cut_short(self) -> bool:
        return self.grace < self.pod.grace


@dataclass(frozen=True)
class Tier:
    """Pods that stop together."""

    pod_class: PodClass
    priority: int
    stops: tuple[Stop, ...]
    limit: float
    """How long the slowest pod may take."""
    window: float
    """How long the tier could take without harm to later ones. A disruption budget may use the difference."""
    reserve: float
    """What earlier work must leave for the tier."""


@dataclass(frozen=True)
class _Batch:
    """A tier that has no time yet."""

    priority: int
    group: PriorityGroup
    members: list[tuple[Pod, Verdict]]
    wanted: float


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


def plan(pods: Iterable[Pod], config: Config, seconds: float, share: float = 1.0) -> list[Tier]:
    """The worst case, in which every tier uses up its limit. Plan again after each, and unused time passes on.

    `share` is the part of the configured time for pods that the whole shutdown was given.
    """
    groups = priority_groups(config)
    batches = _batches(pods, config, groups)
    tiers = []
    seconds = max(0.0, seconds)
    for index, batch in enumerate(batches):
        window = _window(batches[index:], seconds, share)
        limit = min(batch.wanted, window)
        # Grace 0 would drop the pod object while its containers still run.
        stops = tuple(Stop(pod, why, max(1, min(pod.grace, math.floor(limit + 1e-6)))) for pod, why in batch.members)
        reserve = min(limit, RESERVE) if batch.group == groups[0] else limit
        tiers.append(Tier(stops[0].verdict.pod_class, batch.priority, stops, limit, window, reserve))
        seconds = max(0.0, seconds - limit)
    return tiers


def plan_within(pods: Iterable[Pod], config: Config, budget: Budget, seconds: float = math.inf) -> list[Tier]:
    return plan(pods, config, min(budget.pods, seconds), budget.pods / max(1.0, config.pod_seconds))


def _batches(pods: Iterable[Pod], config: Config, groups: Sequence[PriorityGroup]) -> list[_Batch]:
    members = defaultdict(list)
    for pod in sorted(pods, key=str):
        verdict = classify(pod, config.infrastructure)
        priority = group_of(pod.priority, groups).priority if config.priority_groups else pod.priority
        members[_rank(pod, verdict), priority].append((pod, verdict))
    batches = []
    for (_, priority), batch in sorted(members.items()):
        group = group_of(priority, groups)
        batches.append(_Batch(priority, group, batch, max(1, min(group.seconds, max(pod.grace for pod, _ in batch)))))
    return batches


def _rank(pod: Pod, verdict: Verdict) -> int:
    if verdict.pod_class is not PodClass.INFRASTRUCTURE:
        return 0 if verdict.pod_class is PodClass.MOVABLE else 1
    if verdict.role is Role.FILE_SERVER or pod.has_external_volumes:
        return 2  # It stands on other storage, which must outlive it.
    # Tearing down a sandbox on the pod network needs the CNI's agent, which is on the host's.
    return 4 if pod.host_network else 3


def _window(batches: Sequence[_Batch], seconds: float, share: float) -> float:
    """The first batch's time. Higher groups keep their configured periods; other batches keep a small reserve."""
    claims: dict[PriorityGroup, float] = defaultdict(float)
    reserves = []
    for batch in batches:
        if batch.group.priority > batches[0].group.priority:
            claims[batch.group] += batch.wanted
        else:
            reserves.append(min(batch.wanted, RESERVE))
    claimed = sum(min(wanted, group.seconds * share) for group, wanted in claims.items())
    # Even so, each of the others gets a second while there are seconds to give.
    available = max(seconds - claimed, min(len(reserves), seconds * len(reserves) / len(batches)))
    # Most pods need little of their reserve, so however many batches follow, the first gets half.
    return max(available / 2, available - sum(reserves[1:]))
