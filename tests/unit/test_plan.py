import itertools
import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from k3s_shutdownd.core.config import Config, PriorityGroup
from k3s_shutdownd.core.pods import CRITICAL_PRIORITY, Pod
from k3s_shutdownd.plan import tiers as tiering
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.plan import make_plan
from k3s_shutdownd.plan.pod_plan import PodClass
from k3s_shutdownd.plan.timing import Timetable

KUBELET = Config(grace_period=30, critical_grace_period=10)
STORAGE = {"controller": "DaemonSet", "shares_mounts": True}
NETWORK = {"controller": "DaemonSet", "labels": {"k8s-app": "cilium"}}


def pod(priority=0, grace=1000, controller="ReplicaSet", **fields):
    return Pod("uid", "default", "pod", "uid", priority, grace, controller, **fields)


def listed(*groups):
    return Config(priority_groups=tuple(PriorityGroup(*group) for group in groups))


def order(pods, config):
    pods = [replace(each, uid=f"{number:02}") for number, each in enumerate(pods)]
    return tiering.order(make_plan(pods, Facts(), config).pod_plans.values())


def plan(pods, timetable):
    return tiering.worst_case(order(pods, timetable.config), timetable)


def planned(config, *pods):
    return plan(pods, Timetable(config))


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
    ],
)
def test_graces(config, pods, graces):
    """Periods that were configured by priority keep kubelet's meaning, but no grace is 0."""
    assert [slot.grace(stop) for slot in planned(config, *pods) for stop in slot.tier.pod_plans] == graces


@pytest.mark.parametrize(
    ("pods", "turns"),
    [
        pytest.param([pod(0, 30), pod(1, 30), pod(2, 30)], [(0, 30), (30, 60), (60, 90)], id="enough for all"),
        pytest.param([pod(0, 3600), pod(1, 60)], [(0, 120), (60, 120)], id="beside one that overstays"),
        pytest.param([pod(0, 30), pod(1, 100)], [(0, 30), (20, 120)], id="order gives way before grace"),
        pytest.param([pod(0, 30), pod(1, 1800)], [(0, 30), (30, 120)], id="a modest tier keeps its place"),
        pytest.param([pod(0), pod(1), pod(2)], [(0, 120), (40, 120), (80, 120)], id="fair shares"),
        pytest.param([pod(0), pod(1, 2), pod(2, 60)], [(0, 120), (58, 60), (60, 120)], id="the next but one"),
        pytest.param(
            [pod(0), pod(1, 60), pod(2, 30), pod(3, 30)],
            [(0, 120), (60, 120), (80, 110), (90, 120)],
            id="followers keep their own order",
        ),
        pytest.param([pod(0), pod(grace=30, **STORAGE)], [(0, 110), (110, 120)], id="storage waits"),
        pytest.param([pod(0), pod(grace=4, **STORAGE)], [(0, 116), (116, 120)], id="no more than it asks for"),
        pytest.param([pod(0), pod(grace=30, **NETWORK)], [(0, 120), (90, 120)], id="the network doesn't"),
        pytest.param(
            [pod(0), pod(ports=[2049]), pod(**STORAGE)], [(0, 100), (100, 110), (110, 120)], id="storage on storage"
        ),
    ],
)
def test_turns(pods, turns):
    assert [(slot.start, slot.end) for slot in planned(Config(), *pods)] == turns


@pytest.mark.parametrize(
    ("config", "groups"),
    [(listed((1, 5), (2, 5), (3, 5), (4, 5)), [{0, 1}, {2}, {3}, {4, 5}]), (Config(), [{0}, {1}, {2}, {3}, {4}, {5}])],
)
def test_grouping(config, groups):
    """A pod joins the highest threshold not above its priority; without the list, each priority is a tier."""
    tiers = order(map(pod, (5, 3, 1, 0, 2, 4)), config)
    assert [{stop.pod.priority for stop in tier.pod_plans} for tier in tiers] == groups


def test_class_before_priority():
    """Movable pods go first, then residents, file servers, and infrastructure on the pod network and the host's."""
    pods = [
        pod(5),
        pod(4, controller="DaemonSet"),
        pod(3, ports=[2049]),
        pod(2, shares_mounts=True),
        pod(1, shares_mounts=True, host_network=True),
    ]
    assert [tier.pod_plans[0].priority for tier in order(reversed(pods), Config())] == [5, 4, 3, 2, 1]


def test_short_time_keeps_proportions():
    """The critical pods keep their third of whatever there is."""
    ordinary, critical = plan([pod(), pod(CRITICAL_PRIORITY)], Timetable(KUBELET, 30))
    assert critical.start == ordinary.end == pytest.approx(critical.end * 2 / 3) and critical.end < 20


@pytest.mark.parametrize(("limit", "total"), [(math.inf, 149), (600, 149), (100, 99), (5, 4.5), (0, 0), (-3, 0)])
def test_total(limit, total):
    """The deadline fits the limit, less a margin."""
    assert Timetable(Config(), limit).total == pytest.approx(total)


priorities = st.sampled_from([-10, 0, 1, 2, 1000, CRITICAL_PRIORITY, CRITICAL_PRIORITY + 1000])
any_pod = st.builds(
    pod, priorities, st.integers(0, 2000), st.sampled_from(["ReplicaSet", "DaemonSet"]), shares_mounts=st.booleans()
)
any_config = st.one_of(
    st.builds(lambda rest, critical: Config(rest + critical, critical), st.integers(1, 300), st.integers(0, 300)),
    st.dictionaries(priorities, st.integers(0, 100), min_size=1).map(lambda groups: listed(*groups.items())),
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@seeded
@given(any_config, st.floats(0, 700), st.floats(0, 1), st.integers(0, 250))
def test_any_timetable(config, limit, spent, pods):
    """However late the limit becomes known, every part has some of what is left, in order."""
    elapsed = spent * Timetable(config, limit).total
    times = Timetable(config, limit, 0, elapsed, pods)
    ends = [
        *(elapsed, times.pods_end_with_k3s(), times.pods_end(), times.infrastructure_end(), times.sweep_end()),
        *(times.hooks_end(), times.finalize_end(), times.phases_end(), times.end()),
    ]
    assert all(earlier <= later + 1e-6 for earlier, later in itertools.pairwise(ends)) and ends[-1] <= limit


@seeded
@given(st.lists(any_pod, max_size=12), any_config, st.floats(0, 700))
def test_any_plan(pods, config, limit):
    """Every pod is planned once, in order of class and priority, within the deadline and never with grace 0."""
    pods = [replace(each, uid=f"{number:02}") for number, each in enumerate(pods)]
    slots = plan(pods, Timetable(config, limit))
    assert sorted(stop.pod.uid for slot in slots for stop in slot.tier.pod_plans) == [each.uid for each in pods]
    for slot in slots:
        assert 0 <= slot.start <= slot.end <= min(limit, config.pod_seconds) + 1e-6
        assert all(1 <= slot.grace(stop) <= max(1, stop.pod.grace) for stop in slot.tier.pod_plans)
    for earlier, later in itertools.combinations(slots, 2):
        is_storage_of = later.tier.is_infrastructure and not earlier.tier.is_infrastructure
        assert later.start >= (earlier.end if is_storage_of else earlier.start)
    ranks = [
        [(list(PodClass).index(s.classification.pod_class), s.pod.priority) for s in slot.tier.pod_plans]
        for slot in slots
    ]
    assert all(max(earlier) < min(later) for earlier, later in itertools.pairwise(ranks))
