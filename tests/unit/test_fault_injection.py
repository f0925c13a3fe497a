import asyncio
import contextlib
import itertools
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from k3s_shutdownd.core.config import Config, Hook
from k3s_shutdownd.core.errors import (
    ApiRefusedError,
    ApiUnavailableError,
    CriError,
    DisruptionBudgetError,
    HookError,
    MountError,
    StoreError,
    SystemdError,
)
from k3s_shutdownd.core.report import Outcome, Report, Result, Topic
from k3s_shutdownd.host.waiting import now, within
from k3s_shutdownd.node.machine import Machine
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.plan import make_plan
from k3s_shutdownd.plan.tiers import order
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.pods.watchdog import HUNG
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.run_files import DeadlineOverride
from tests.unit.fakes import FakeReports, begin_shutdown, fail, hang, machine_of
from tests.unit.simulation import NEVER, SimulatedNode
from tests.unit.virtual_time import in_virtual_time, stall_this_thread

_OWN_ERRORS = {
    "api": [ApiUnavailableError("down"), ApiRefusedError(403, "no"), DisruptionBudgetError("no", permanent=False)],
    "containerd": [CriError("down")],
    "cri": [CriError("down")],
    "hooks": [HookError("failed")],
    "mounts": [MountError("busy", 16), MountError("broken", 5)],
    "processes": [OSError("too many files")],
    "systemd": [SystemdError("down")],
    "volumes": [OSError("broken")],
}


async def ignore_cancellation(seconds: float) -> None:
    sleep = asyncio.ensure_future(asyncio.sleep(seconds))
    while not sleep.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.shield(sleep)


def inject_faults(chance: random.Random, node: SimulatedNode, machine: Machine) -> None:
    def awaited(errors: list[Exception], rate: float) -> Callable[[], Awaitable[None]]:
        faults = [
            fail(chance.choice(errors)),
            fail(RuntimeError("a bug")),
            hang,
            lambda: asyncio.sleep(chance.uniform(0, 10)),
            lambda: ignore_cancellation(chance.choice([3, 30, 3000])),
        ]
        return lambda: chance.choice(faults)() if chance.random() < rate else asyncio.sleep(0)

    def immediate(call: Callable[..., Any], rate: float) -> Callable[..., Any]:
        def fallible(*arguments: Any) -> Any:
            if chance.random() < rate:
                raise chance.choice([OSError("broken"), RuntimeError("a bug")])
            return call(*arguments)

        return fallible

    rates = [0, 0, 0.02, 0.1, 0.3, 1]
    for adapter, errors in _OWN_ERRORS.items():
        node.faults[adapter] = awaited(errors, chance.choice(rates))
    for adapter, method in (
        (machine.mounts, "table"),
        (machine.mounts, "are_the_hosts"),
        (machine.processes, "find"),
        (machine.processes, "signal"),
    ):
        setattr(adapter, method, immediate(getattr(adapter, method), chance.choice([0, 0, 0, 0.3])))


def populate(chance: random.Random, node: SimulatedNode) -> None:
    for number in range(chance.randint(1, 6)):
        node.add_pod(
            f"pod{number}",
            chance.choice(["ReplicaSet", "Job", "DaemonSet", None]),
            exits_after=chance.choice([0.1, 3, NEVER]),
            hook_takes=chance.choice([None, 1, NEVER]),
            volume=chance.random() < 0.5,
            csi=chance.random() < 0.2,
            priority=chance.choice([0, 1, 2_000_000_000]),
            grace=chance.choice([0, 5, 30, 1800]),
            sidecars=chance.choice([[], ["proxy"]]),
            shares_mounts=chance.random() < 0.2,
        )
        node.budgets[f"pod{number}"] = chance.choice([0, 0, 3, NEVER])


def repeats(node: SimulatedNode) -> list[tuple[str, str]]:
    """If containerd dies just as it sends a signal, nobody can know whether that went out. Such a one doesn't count."""
    deaths = [*node.times("killed", "containerd"), *node.times("exited", "containerd")]
    ours = Counter(
        (what, whom)
        for at, what, whom in node.history
        if what in ("hook", "operator's hook") or (what == "signal" and not any(0 <= d - at <= 0.25 for d in deaths))
    )
    return [event for event, count in ours.items() if count > 1]


@pytest.mark.parametrize("seed", range(150))
@in_virtual_time
async def test_any_fault(node: SimulatedNode, machine: Machine, seed: int) -> None:
    """Whatever fails, crawls or hangs, a report comes by the deadline, and we repeat no hook and no signal."""
    chance = random.Random(seed)
    populate(chance, node)
    inject_faults(chance, node, machine)
    config = Config(before_drain=(Hook("a", ("a", "2")),), after_drain=(Hook("b", ("b", "2")),))
    limit = chance.choice([1, 5, 30, 60])
    shutdown = begin_shutdown(node, machine, config, limit)
    if chance.random() < 0.3:
        limit = min(limit, 15)
        asyncio.get_running_loop().call_later(
            3, Checkpoint(machine.paths).override_deadline, DeadlineOverride(now() + 15, chance.random() < 0.5)
        )
    assert await within(Timetable(config, limit).total + 0.001, shutdown)
    assert shutdown.result().result is not Result.UNFINISHED
    # A runtime that has fallen silent may have sent the signal first, and then a second one is the lesser evil.
    may_repeat = {"signal"} if HUNG in str(shutdown.result().problems) else set()
    assert {what for what, _ in repeats(node)} <= may_repeat


@pytest.mark.parametrize("seed", range(60))
@in_virtual_time
async def test_however_slow_the_node_no_container_is_killed_without_its_signal(node, machine, seed):
    chance = random.Random(seed)
    populate(chance, node)
    calls = ("cri.pods", "processes.scan", "containerd.start", "systemd", "api")
    node.faults = {call: partial(asyncio.sleep, chance.choice([0, 1, 3, 16])) for call in calls}
    await begin_shutdown(node, machine, limit=chance.choice([1, 5, 10, 30]))
    await asyncio.sleep(1)
    stories = [node.story(name) for name in node.sandboxes]
    assert [story for story in stories if "killed" in story and "signal" not in story] == []


@pytest.mark.parametrize("seed", range(60))
@in_virtual_time
async def test_grace_and_order(node, machine, seed):
    """With or without the API, judged by what the containers went through."""
    chance, config = random.Random(seed), Config(disruption_budget_timeout=0)
    for number in range(chance.randint(2, 6)):
        node.add_pod(
            f"pod{number}",
            chance.choice(["ReplicaSet", "StatefulSet", "DaemonSet", None]),
            exits_after=chance.choice([0.1, 3, 12, NEVER]),
            hook_takes=chance.choice([None, 1]),
            csi=chance.random() < 0.4,
            priority=chance.choice([0, 1, 2]),
            grace=chance.choice([5, 30, 60, 1800]),
            shares_mounts=chance.random() < 0.2,
        )
    if chance.random() < 0.3:
        node.faults["api"] = hang
    facts = Facts(obstacle="no API" if node.faults else None)
    tiers = order(make_plan(node.objects.values(), facts, config).pod_plans.values())
    report = await begin_shutdown(node, machine, config)

    lives = {}
    for tier, pod in ((each, stop.pod) for each in tiers for stop in each.pod_plans):
        program = node.programs[f"{pod.name}/main"]
        story = [(at, what.removeprefix("kubelet's ")) for at, what, whom in node.history if whom == f"{pod.name}/main"]
        (told, _), (ended, ending) = story[0], story[-1]
        assert [what for _, what in story[:-1]] == (["hook", "signal"] if program.hook_takes else ["signal"]), pod
        (entry,) = [each for each in report.about(Topic.POD) if each.subject == str(pod)]
        assert (entry.outcome is Outcome.KILLED) is (ending == "killed")
        is_storage = tier.is_infrastructure
        if ending == "killed" and not is_storage:  # At its own grace, or else at the pods' deadline.
            assert ended - told >= pod.grace - 0.5 or (ended > 105 and ended - told > 100 / len(tiers) - 2), pod
        elif ending == "killed":
            assert ended - told >= min(pod.grace, 5) - 0.5, pod
        lives[pod.name] = tiers.index(tier), told, ended, is_storage
    fits = sum(tier.demand.seconds for tier in tiers) < 80
    for (rank, told, ended, serves), (later_rank, later_told, _, is_storage) in itertools.permutations(
        lives.values(), 2
    ):
        if rank < later_rank:
            overstayed = later_told - told >= 2 and not fits and (serves or not is_storage)
            assert later_told >= ended or overstayed, lives


class BrokenDisk(FakeReports):
    def __init__(self, error: Exception | None) -> None:
        super().__init__()
        self._error = error

    def save(self, report: Report) -> None:
        if self._error:
            raise self._error
        stall_this_thread()


@pytest.mark.parametrize("error", [None, StoreError("full"), PermissionError(), RuntimeError("a bug")], ids=repr)
@in_virtual_time
async def test_report_cannot_be_saved(node: SimulatedNode, machine: Machine, error: Exception | None) -> None:
    """A disk that stalls or fails keeps neither the pods from stopping nor the shutdown from ending on time."""
    node.add_pod("web")
    await begin_shutdown(node, replace(machine, reports=BrokenDisk(error)), limit=5)
    assert node.when("exited", "web/main") < node.elapsed < 5


@in_virtual_time
async def test_no_runtime_directory(node: SimulatedNode, tmp_path: Path) -> None:
    """The drain goes on when the checkpoint file can't be written."""
    (tmp_path / "file").touch()
    node.add_pod("resident", None)
    report = await begin_shutdown(node, machine_of(node, Paths(tmp_path / "config", tmp_path / "file/run", tmp_path)))
    assert report.result is Result.CLEAN and node.times("exited", "resident/main")
