"""Order gives way before grace does, and the local path is funded first."""

import asyncio
from dataclasses import replace

import pytest

from k3s_shutdownd.core.config import Config, Hook
from k3s_shutdownd.core.pods import CRITICAL_PRIORITY
from k3s_shutdownd.core.report import Outcome, Result, Topic
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.run_files import DeadlineOverride
from tests.unit.fakes import as_only_server, begin_shutdown, hang
from tests.unit.simulation import LONGHORN, NEVER, outcomes
from tests.unit.virtual_time import in_virtual_time

GRACEFUL = ["hook", "signal", "exited"]


@pytest.mark.parametrize("last", [{}, {"shares_mounts": True}], ids=["resident", "storage"])
@pytest.mark.parametrize("alone", [True, False], ids=["one node", "agent"])
@in_virtual_time
async def test_slow_app_on_a_short_deadline(node, machine, last, alone):
    node.add_pod("app", exits_after=12, hook_takes=0.1)
    node.add_pod("dns", exits_after=0.2, priority=CRITICAL_PRIORITY)
    node.add_pod("logs", "DaemonSet", exits_after=0.2)
    node.add_pod("last", "DaemonSet", exits_after=0.2, priority=CRITICAL_PRIORITY, **last)
    report = await begin_shutdown(node, as_only_server(node, machine) if alone else machine, limit=20)
    assert node.story("app") == GRACEFUL and report.result is Result.CLEAN


@pytest.mark.parametrize("hog", ["ReplicaSet", "DaemonSet"])
@pytest.mark.parametrize("database", ["StatefulSet", "DaemonSet"])
@in_virtual_time
async def test_database_behind_a_pod_that_overstays(node, machine, hog, database):
    """It gets its whole grace, and the other is neither killed while time remains nor signalled twice."""
    node.add_pod("hog", hog, grace=3600, exits_after=NEVER, hook_takes=1)
    node.add_pod(
        "database", database, priority=1, grace=60, exits_after=58, hook_takes=1, tolerates_cordon=hog == "DaemonSet"
    )
    node.add_pod("logs", "DaemonSet", priority=2)
    report = await begin_shutdown(node, machine)
    assert (node.story("hog"), node.story("database")) == (["hook", "signal", "killed"], GRACEFUL)
    assert node.when("killed", "hog/main") >= 120 and node.when("exited", "database/main") > 115
    assert [(e.subject, e.facts["grace"]) for e in report.problems] == [("default/hog", 120)]


@in_virtual_time
async def test_resident_between_two_critical_tiers(node, machine):
    """The critical pods' period mustn't leave it nothing."""
    node.add_pod("app", grace=90, exits_after=85)
    node.add_pod("ingress", priority=CRITICAL_PRIORITY, exits_after=15)
    node.add_pod("database", None, exits_after=6, hook_takes=1)
    node.add_pod("balancer", "DaemonSet", priority=CRITICAL_PRIORITY)
    assert (await begin_shutdown(node, machine, Config(120, 30))).problems == []


@in_virtual_time
async def test_containerd_that_never_answers(node, machine):
    node.add_pod("database", None, grace=90, exits_after=85)
    node.faults["containerd.start"] = hang
    await begin_shutdown(node, machine)
    assert node.story("database") == ["signal", "exited"]


@pytest.mark.parametrize("limit", [5, 10, 20])
@in_virtual_time
async def test_dead_api_on_a_short_deadline(node, machine, limit):
    """Nor does Ready=False come early on a Longhorn node when the API returns."""
    node.add_pod("database", hook_takes=0.1, exits_after=limit / 10, volume=True)
    node.add_pod("engine", "InstanceManager", hook_takes=0.1, exits_after=0.1, labels=LONGHORN)
    node.faults["api"] = hang
    asyncio.get_running_loop().call_later(limit / 4, node.faults.clear)
    report = await begin_shutdown(node, machine, limit=limit)
    assert node.story("database") == node.story("engine") == GRACEFUL and len(report.about(Topic.POD)) == 2
    assert min(node.times("not ready")) >= node.when("unmount", node.volume_of("database"))


@pytest.mark.parametrize("limit", [10, 20, 150])
@in_virtual_time
async def test_evictions_that_hang(node, machine, limit):
    """They cost no hook and no order, and there is no budget to override."""
    for priority, name in enumerate(("web", "database")):
        node.add_pod(name, priority=priority, hook_takes=0.1, exits_after=0.5)
    node.add_pod("resident", None, priority=2, hook_takes=0.1, exits_after=0.5)
    node.faults = {"api.evict": hang, "containerd.start": lambda: asyncio.sleep(2)}
    report = await begin_shutdown(node, machine, limit=limit)
    assert [node.story(name) for name in ("web", "database", "resident")] == [GRACEFUL] * 3
    expected = [("exited", f"{name}/main") for name in ("web", "database", "resident")]
    assert node.order(*expected) == expected and not report.about(Topic.OVERRIDE)


@pytest.mark.parametrize(("limit", "delay"), [(20, 8), (150, 40)])
@in_virtual_time
async def test_slow_containerd(node, machine, limit, delay):
    node.add_pod("resident", None, hook_takes=0.1)
    node.faults["containerd.start"] = lambda: asyncio.sleep(delay)
    report = await begin_shutdown(node, machine, limit=limit)
    assert node.story("resident") == GRACEFUL and report.result is Result.CLEAN


@in_virtual_time
async def test_containerd_that_comes_too_late_for_the_first_tier(node, machine):
    node.add_pod("first", None, hook_takes=0.1, exits_after=8, grace=10)
    node.add_pod("second", None, hook_takes=0.1, priority=1, grace=5)
    node.faults["containerd.start"] = lambda: asyncio.sleep(90)
    report = await begin_shutdown(node, machine)
    assert (node.story("first"), node.story("second")) == (["signal", "exited"], GRACEFUL)
    assert outcomes(report, Topic.NOTE)["Runtime"] is Outcome.DEGRADED


@in_virtual_time
async def test_slow_tmpfs_is_not_frozen(node, machine):
    node.add_pod("resident", None, exits_after=4.5, volume=True)
    node.mounts[-1] = replace(node.mounts[-1], fstype="tmpfs")
    node.faults["mounts.perform"] = lambda: asyncio.sleep(1.5)
    assert (await begin_shutdown(node, machine, limit=10)).problems == []


@pytest.mark.parametrize("later_grace", [30, 1800])
@in_virtual_time
async def test_budget_of_a_pod_whose_grace_is_cut_anyway(node, machine, later_grace):
    node.add_pod("database", grace=1800)
    node.add_pod("later", priority=1, grace=later_grace)
    node.budgets["database"] = 8
    report = await begin_shutdown(node, machine)
    assert 8 <= node.when("evict", "database") < node.when("evict", "later") and report.result is Result.CLEAN


@in_virtual_time
async def test_budget_gives_way_before_order(node, machine):
    node.add_pod("web")
    node.add_pod("database", priority=1)
    node.budgets["web"] = NEVER
    await begin_shutdown(node, machine, limit=60)
    assert node.when("exited", "web/main") <= node.when("evict", "database")


@in_virtual_time
async def test_operators_hook_gets_what_is_left(node, machine):
    node.add_pod("database", hook_takes=1, exits_after=3)
    report = await begin_shutdown(node, machine, Config(before_drain=(Hook("a", ("a", "99")),)), limit=20)
    assert node.story("database") == GRACEFUL and outcomes(report, Topic.HOOK) == {"a": Outcome.TIMED_OUT}


@in_virtual_time
async def test_late_hurry(node, machine):
    """What is left is divided, and not the whole, most of which has passed."""
    node.add_pod("hog", None, grace=3600, exits_after=NEVER, volume=True)
    node.add_pod("later", None, priority=1, hook_takes=1, grace=5)
    shutdown = begin_shutdown(node, machine)
    await asyncio.sleep(100)
    Checkpoint(machine.paths).override_deadline(DeadlineOverride(now() + 10))
    assert [entry.subject for entry in (await shutdown).problems] == ["default/hog"]
    assert node.story("later") == GRACEFUL and node.elapsed < 110
