import itertools
import math
from dataclasses import replace
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from k3s_shutdownd.model.budget import budget_for
from k3s_shutdownd.model.classes import PodClass
from k3s_shutdownd.model.config import Config, PriorityGroup
from k3s_shutdownd.model.plan import Tier, plan, plan_within
from k3s_shutdownd.model.pods import CRITICAL_PRIORITY, Pod

KUBELET = Config(grace_period=30, critical_grace_period=10)


def pod(priority: int = 0, grace: int = 1000, controller: str = "ReplicaSet", **fields: Any) -> Pod:
    return Pod("uid", "default", "pod", "uid", priority, grace, controller, **fields)


def listed(*groups: tuple[int, float]) -> Config:
    return Config(priority_groups=tuple(PriorityGroup(*group) for group in groups))


def planned(config: Config, *pods: Pod) -> list[Tier]:
    return plan_within(pods, config, budget_for(config))


@pytest.mark.parametrize(
    ("config", "pods", "graces"),
    [
        pytest.param(KUBELET, [pod(), pod(CRITICAL_PRIORITY)], [20, 10], id="30s and 10s"),
        pytest.param(KUBELET, [pod(grace=2), pod(grace=1000)], [2, 20], id="the smaller of pod and group"),
        pytest.param(KUBELET, [pod(CRITICAL_PRIORITY + 1000)], [10], id="critical alone"),
        pytest.param(KUBELET, [pod(CRITICAL_PRIORITY - 1)], [20], id="almost critical"),
        pytest.param(KUBELET, [pod(grace=0)], [1], id="grace 0"),
        pytest.param(Config(30, 30), [pod(), pod(CRITICAL_PRIORITY)], [1, 29], id="critical is the total"),
        pytest.param(listed((0, 0), (10, 20)), [pod(), pod(10, 5)], [1, 5], id="a group of 0 s"),
        pytest.param(listed((100, 7), (0, 3), (10, 5)), [pod(100), pod(10), pod()], [3, 5, 7], id="unsorted"),
        pytest.param(listed((10, 5), (20, 9)), [pod(-5)], [5], id="below every threshold"),
        pytest.param(Config(), [pod(), pod(1), pod(2, 4)], [106, 10, 4], id="later tiers keep a reserve"),
        pytest.param(Config(15), [pod(), pod(1), pod(2)], [7, 3, 3], id="reserves take at most half"),
    ],
)
def test_graces(config: Config, pods: list[Pod], graces: list[int]) -> None:
    """Pods get the grace that kubelet's rules and the later tiers' reserves allow, but never 0."""
    assert [stop.grace for tier in planned(config, *pods) for stop in tier.stops] == graces


@pytest.mark.parametrize(
    ("config", "groups"),
    [(listed((1, 5), (2, 5), (3, 5), (4, 5)), [{0, 1}, {2}, {3}, {4, 5}]), (Config(), [{0}, {1}, {2}, {3}, {4}, {5}])],
)
def test_grouping(config: Config, groups: list[set[int]]) -> None:
    """A pod joins the highest threshold not above its priority; without the list, each priority is a tier."""
    tiers = planned(config, *map(pod, (5, 3, 1, 0, 2, 4)))
    assert [{stop.pod.priority for stop in tier.stops} for tier in tiers] == groups


def test_class_before_priority() -> None:
    """Movable pods go first, then residents, file servers, and infrastructure on the pod network and the host's."""
    pods = [
        pod(5),
        pod(4, controller="DaemonSet"),
        pod(3, ports=[2049]),
        pod(2, shares_mounts=True),
        pod(1, shares_mounts=True, host_network=True),
    ]
    assert [tier.priority for tier in planned(Config(), *reversed(pods))] == [5, 4, 3, 2, 1]


def test_short_time_keeps_proportions() -> None:
    """With half the configured time, the critical pods keep half of theirs."""
    assert [tier.limit for tier in plan([pod(), pod(CRITICAL_PRIORITY)], KUBELET, 15, share=0.5)] == [10, 5]


@pytest.mark.parametrize(
    ("limit", "total", "pods"),
    [(math.inf, 149, 120), (600, 149, 120), (100, 99, 70), (30, 29, 18), (5, 4.5, 3), (0, 0, 0), (-3, 0, 0)],
)
def test_budget(limit: float, total: float, pods: float) -> None:
    """The budget fits the limit less a margin, and the pods' time shrinks before the clean-up's."""
    budget = budget_for(Config(), limit)
    assert (budget.total, budget.pods) == pytest.approx((total, pods))


priorities = st.sampled_from([-10, 0, 1, 2, 1000, CRITICAL_PRIORITY, CRITICAL_PRIORITY + 1000])
any_pod = st.builds(
    pod, priorities, st.integers(0, 2000), st.sampled_from(["ReplicaSet", "DaemonSet"]), shares_mounts=st.booleans()
)
any_config = st.one_of(
    st.builds(lambda rest, critical: Config(rest + critical, critical), st.integers(1, 300), st.integers(0, 300)),
    st.dictionaries(priorities, st.integers(0, 100), min_size=1).map(lambda groups: listed(*groups.items())),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(any_pod, max_size=12), any_config, st.floats(0, 700))
def test_any_plan(pods: list[Pod], config: Config, limit: float) -> None:
    """Every pod is planned once, in order of class and priority, within the deadline and never with grace 0."""
    pods = [replace(each, uid=f"{number:02}") for number, each in enumerate(pods)]
    budget = budget_for(config, limit)
    tiers = plan_within(pods, config, budget)
    assert sorted(stop.pod.uid for tier in tiers for stop in tier.stops) == [each.uid for each in pods]
    assert sum(tier.limit for tier in tiers) - 1e-6 <= budget.pods <= budget.total <= limit
    for tier in tiers:
        assert all(1 <= stop.grace <= max(1, min(stop.pod.grace, tier.limit + 1e-6)) for stop in tier.stops)
    ranks = [[(list(PodClass).index(s.verdict.pod_class), s.pod.priority) for s in tier.stops] for tier in tiers]
    assert all(max(earlier) < min(later) for earlier, later in itertools.pairwise(ranks))
