import asyncio
import math
from collections.abc import Awaitable, Callable

import pytest

from k3s_shutdownd.core.config import Config, Hook, Switch
from k3s_shutdownd.core.errors import (
    ApiUnavailableError,
    CriError,
    DisruptionBudgetError,
    K3sNotFoundError,
    SystemdError,
)
from k3s_shutdownd.core.report import Outcome, Result, Topic
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.node.machine import Machine
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.run_files import DeadlineOverride
from tests.unit.fakes import begin_shutdown, fail, hang
from tests.unit.simulation import LONGHORN, NEVER, SimulatedNode, outcomes
from tests.unit.virtual_time import in_virtual_time


@in_virtual_time
async def test_whole_sequence(node: SimulatedNode, machine: Machine) -> None:
    """Fence, evictions by priority, k3s, residents, their volumes and storage follow each other without idling."""
    node.add_pod("high", priority=10)
    node.add_pod("low")
    node.add_pod("resident", "DaemonSet", hook_takes=1, volume=True, priority=1000)
    node.add_pod("driver", "DaemonSet", shares_mounts=True)
    report = await begin_shutdown(node, machine)
    volume = node.volume_of("resident")
    expected = [
        ("cordoned", ""),
        ("not ready", ""),
        ("evict", "low"),
        ("exited", "low/main"),
        ("evict", "high"),
        ("exited", "high/main"),
        ("stop", "k3s"),
        ("unready", "resident"),
        ("hook", "resident/main"),
        ("signal", "resident/main"),
        ("exited", "resident/main"),
        ("sync", volume),
        ("unmount", volume),
        ("unready", "driver"),
        ("signal", "driver/main"),
    ]
    assert node.order(*expected) == expected
    assert outcomes(report) == dict.fromkeys(("low", "high", "resident", "driver"), Outcome.STOPPED)
    assert machine.reports.find(report.id).result is Result.CLEAN
    assert node.elapsed < 7 and not await machine.processes.scan()


@in_virtual_time
async def test_not_ready_is_held(node: SimulatedNode, machine: Machine) -> None:
    """Each time kubelet writes Ready=True, it is overwritten at once."""
    node.add_pod("slow", exits_after=25)
    await begin_shutdown(node, machine)
    assert node.times("not ready") == pytest.approx([0, 10, 20], abs=0.1)


@in_virtual_time
async def test_observe_only(node: SimulatedNode, machine: Machine) -> None:
    """In observe-only mode the plan is recorded and nothing is touched."""
    node.add_pod("web")
    report = await begin_shutdown(node, machine, Config(observe_only=True))
    assert (report.result, outcomes(report), node.history) == (Result.OBSERVED, {"web": Outcome.PLANNED}, [])


@in_virtual_time
async def test_stop_in_place(node: SimulatedNode, machine: Machine) -> None:
    """Stopped in place, a movable pod gets its signal from us and keeps its object."""
    node.add_pod("web")
    await begin_shutdown(node, machine, Config(stop_in_place=Switch.ALWAYS))
    assert node.when("signal", "web/main") < 1 and not node.objects["web"].terminating


@in_virtual_time
async def test_sidecars(node: SimulatedNode, machine: Machine) -> None:
    """Sidecars stop after the main container, in the reverse of their starting order."""
    node.add_pod("app", None, sidecars=["first", "second"])
    await begin_shutdown(node, machine)
    expected = [(what, f"app/{name}") for name in ("main", "second", "first") for what in ("signal", "exited")]
    assert node.order(*expected) == expected


@pytest.mark.parametrize("controller", ["ReplicaSet", "DaemonSet"])
@pytest.mark.parametrize("hook_takes", [None, NEVER])
@in_virtual_time
async def test_greedy_pod(node: SimulatedNode, machine: Machine, controller: str, hook_takes: float | None) -> None:
    """A pod that asks for 1800 s and never exits is killed and named, and later tiers and storage keep their time."""
    node.add_pod("greedy", controller, grace=1800, exits_after=NEVER, hook_takes=hook_takes)
    node.add_pod("later", controller, priority=1, exits_after=8)
    node.add_pod("storage", "DaemonSet", shares_mounts=True, exits_after=8)
    report = await begin_shutdown(node, machine)
    assert outcomes(report) == {"greedy": Outcome.KILLED, "later": Outcome.STOPPED, "storage": Outcome.STOPPED}
    assert node.when("killed", "greedy/main") > 90 and report.result is Result.UNCLEAN


@in_virtual_time
async def test_budget_that_yields(node: SimulatedNode, machine: Machine) -> None:
    """A disruption budget that yields after 5 s is honoured."""
    node.add_pod("web")
    node.budgets["web"] = 5
    report = await begin_shutdown(node, machine)
    assert 5 <= node.when("evict", "web") < 6 and report.result is Result.CLEAN


@pytest.mark.parametrize(("limit", "earliest", "latest"), [(math.inf, 19, 20), (60, 19, 20), (45, 1, 10)])
@in_virtual_time
async def test_budget_that_never_yields(
    node: SimulatedNode, machine: Machine, limit: float, earliest: float, latest: float
) -> None:
    """A budget is overridden, on the record, after its timeout or as soon as the pod's grace needs the time."""
    node.add_pod("web", exits_after=25)
    node.budgets["web"] = NEVER
    report = await begin_shutdown(node, machine, limit=limit)
    assert earliest <= node.when("disrupted", "web") <= node.when("delete", "web") <= latest
    assert outcomes(report, Topic.OVERRIDE) == {"web": Outcome.OVERRIDDEN}
    assert outcomes(report) == {"web": Outcome.STOPPED}


@in_virtual_time
async def test_two_budgets(node: SimulatedNode, machine: Machine) -> None:
    """Two budgets on one pod can never yield, so they aren't waited for."""
    node.add_pod("web")
    node.faults["api.evict"] = fail(DisruptionBudgetError("more than one", permanent=True))
    await begin_shutdown(node, machine)
    assert node.when("delete", "web") < 1


@pytest.mark.parametrize("fault", [hang, fail(ApiUnavailableError("refused"))], ids=["drops", "refuses"])
@pytest.mark.parametrize("after", [0, 0.5], ids=["from the start", "midway"])
@in_virtual_time
async def test_silent_api(
    node: SimulatedNode, machine: Machine, fault: Callable[[], Awaitable[None]], after: float
) -> None:
    """Without the API every pod still stops in order, and the silence costs under 10 s."""
    for priority in range(3):
        node.add_pod(f"p{priority}", priority=priority)
    asyncio.get_running_loop().call_later(after, node.faults.update, {"api": fault})
    report = await begin_shutdown(node, machine)
    assert (
        node.when("exited", "p0/main")
        <= node.when("signal", "p1/main")
        < node.when("exited", "p1/main")
        <= node.when("signal", "p2/main")
    )
    assert set(outcomes(report).values()) == {Outcome.STOPPED}
    assert node.elapsed < 3 + 10


@in_virtual_time
async def test_runtime_that_lags(node: SimulatedNode, machine: Machine) -> None:
    """An evicted pod that the runtime still lists isn't stopped, or recorded, a second time."""
    node.add_pod("web")
    node.runtime_lags = True
    report = await begin_shutdown(node, machine)
    assert [(entry.phase, entry.facts["method"]) for entry in report.about(Topic.POD)] == [("evict", "evicted")]


@in_virtual_time
async def test_restart_after_the_fence(node: SimulatedNode, machine: Machine) -> None:
    """A container that kubelet restarts while an earlier tier stops is waited for like the one before it."""
    node.add_pod("web", exits_after=5)
    node.add_pod("database", priority=1, exits_after=10)
    asyncio.get_running_loop().call_later(2, node.restart, "database")
    report = await begin_shutdown(node, machine)
    assert node.when("exited", "database/again") <= node.when("stop", "k3s")
    assert report.about(Topic.POD)[-1].detail.endswith("main exited with 0")


@pytest.mark.parametrize("error", [CriError("it exited"), K3sNotFoundError("no binary")])
@in_virtual_time
async def test_no_runtime(node: SimulatedNode, machine: Machine, error: Exception) -> None:
    """If containerd can't be started, pods get TERM, a wait and KILL, and the report says degraded."""
    node.add_pod("polite", None)
    node.add_pod("deaf", None, exits_after=NEVER, grace=5)
    node.faults["containerd.start"] = fail(error)
    report = await begin_shutdown(node, machine)
    assert outcomes(report) == {"polite": Outcome.STOPPED, "deaf": Outcome.KILLED}
    assert node.when("killed", "deaf/main") - node.when("signal", "deaf/main") == pytest.approx(5, abs=0.1)
    assert Outcome.DEGRADED in outcomes(report, Topic.NOTE).values()


@in_virtual_time
async def test_runtime_dies_during_the_grace(node: SimulatedNode, machine: Machine) -> None:
    """A container that has had its signal gets no second one when containerd dies."""
    node.add_pod("database", None, exits_after=20)
    asyncio.get_running_loop().call_later(10, lambda: node.end(node.containerd))
    await begin_shutdown(node, machine)
    assert len(node.times("signal", "database/main")) == 1


@in_virtual_time
async def test_systemctl_fails(node: SimulatedNode, machine: Machine) -> None:
    """k3s is gone before a resident is signalled even if systemctl fails, or kubelet would restart the resident."""
    node.add_pod("resident", None)
    node.faults["systemd.stop"] = fail(SystemdError("no answer"))
    await begin_shutdown(node, machine)
    assert node.when("exited", "containerd") <= node.when("signal", "resident/main")


@in_virtual_time
async def test_bug_in_one_hook(node: SimulatedNode, machine: Machine) -> None:
    """An unexpected error in a pod's hook costs neither that pod its signal nor a later tier its place."""
    node.add_pod("odd", None, hook_takes=1)
    node.add_pod("later", None, priority=1, volume=True)
    node.add_pod("driver", None, shares_mounts=True)
    node.faults["cri.execute"] = fail(KeyError("port"))
    await begin_shutdown(node, machine)
    assert node.when("exited", "odd/main") <= node.when("signal", "later/main")
    assert node.when("unmount", node.volume_of("later")) <= node.when("signal", "driver/main")


@in_virtual_time
async def test_frozen_mount(node: SimulatedNode, machine: Machine) -> None:
    """A frozen mount delays no other, and is named as forced."""
    for name in ("frozen", "healthy"):
        node.add_pod(name, None, volume=True)
    node.frozen.add(node.volume_of("frozen"))
    report = await begin_shutdown(node, machine)
    assert node.when("unmount", node.volume_of("healthy")) < 2
    assert outcomes(report, Topic.MOUNT)[node.volume_of("frozen")] is Outcome.FORCED


@pytest.mark.parametrize("hurried", [False, True])
@in_virtual_time
async def test_unmount_that_never_returns(node: SimulatedNode, machine: Machine, hurried: bool) -> None:
    """A mount that is gone from the table is still named, also if the phase was cut off meanwhile."""
    node.add_pod("writer", None, volume=True)
    node.serverless.add(node.volume_of("writer"))
    shutdown = begin_shutdown(node, machine)
    if hurried:
        await asyncio.sleep(5)
        Checkpoint(machine.paths).override_deadline(DeadlineOverride(now() + 20))
    assert outcomes(await shutdown, Topic.MOUNT) == {node.volume_of("writer"): Outcome.DETACHED}


@in_virtual_time
async def test_longhorn(node: SimulatedNode, machine: Machine) -> None:
    """With Longhorn, Ready=False comes only after the volumes are unmounted."""
    node.add_pod("writer", None, volume=True, exits_after=20)
    node.add_pod("engine", "InstanceManager", labels=LONGHORN)
    await begin_shutdown(node, machine)
    expected = [("unmount", node.volume_of("writer")), ("not ready", ""), ("exited", "engine/main")]
    assert node.order(*expected) == expected


@pytest.mark.parametrize("controller", ["ReplicaSet", "DaemonSet"])
@in_virtual_time
async def test_urgency_mid_tier(node: SimulatedNode, machine: Machine, controller: str) -> None:
    """A shorter deadline cuts the tier under way short, repeats no hook or signal, and leaves the next tier time."""
    node.add_pod("slow", controller, grace=100, exits_after=NEVER, hook_takes=1)
    node.add_pod("later", controller, priority=1)
    shutdown = begin_shutdown(node, machine)
    await asyncio.sleep(10)
    Checkpoint(machine.paths).override_deadline(DeadlineOverride(now() + 20))
    assert outcomes(await shutdown) == {"slow": Outcome.KILLED, "later": Outcome.STOPPED}
    assert node.elapsed < 30
    assert node.story("slow") == ["hook", "signal", "killed"]


@in_virtual_time
async def test_operator_hooks(node: SimulatedNode, machine: Machine) -> None:
    """A hook that hangs is ended at its timeout, before any pod is touched, and the last hook follows the last pod."""
    node.add_pod("web")
    config = Config(before_drain=(Hook("snapshot", ("a", "999"), 5),), after_drain=(Hook("notify", ("b", "1")),))
    report = await begin_shutdown(node, machine, config)
    assert node.when("evict", "web") == pytest.approx(5, abs=0.1)
    assert node.when("operator's hook", "b") >= node.when("exited", "web/main")
    assert outcomes(report, Topic.HOOK) == {"snapshot": Outcome.TIMED_OUT, "notify": Outcome.DONE}
