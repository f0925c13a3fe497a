import asyncio
import time
from dataclasses import replace
from typing import Any
from unittest.mock import AsyncMock

import pytest

from k3s_shutdownd.core.config import Config, Hook
from k3s_shutdownd.core.errors import ApiRefusedError, Error
from k3s_shutdownd.core.messages import CordonRecord
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.pods import PodVolume, VolumeKind
from k3s_shutdownd.core.report import Result, Topic, Trigger
from k3s_shutdownd.host.waiting import within
from k3s_shutdownd.node.machine import Machine
from k3s_shutdownd.store.checkpoint import Checkpoint
from tests.unit.fakes import begin_shutdown, machine_of
from tests.unit.simulation import NEVER, SimulatedNode
from tests.unit.virtual_time import in_virtual_time


@pytest.mark.parametrize("dies_after", [0.25 + 0.5 * step for step in range(16)])
@in_virtual_time
async def test_taking_over(node: SimulatedNode, machine: Machine, dies_after: float) -> None:
    """Whenever the first process dies, the next finishes the same shutdown and repeats no hook or signal."""
    node.add_pod("movable", hook_takes=1)
    node.add_pod("resident", None, hook_takes=1, volume=True)
    node.add_pod("driver", None, hook_takes=1, shares_mounts=True)
    config = Config(
        before_drain=(
            Hook(
                "a",
                ("a", "1"),
            ),
        ),
        after_drain=(Hook("b", ("b", "1")),),
    )
    first = begin_shutdown(node, machine, config)
    assert not await within(dies_after, first)
    await asyncio.sleep(0.01)
    begun = Checkpoint(machine.paths).load()
    report = await begin_shutdown(node, machine_of(node, machine.paths), config, trigger=Trigger.STOP_HOOK)
    assert report.id == begun.id
    assert {entry.topic for entry in report.problems} <= {Topic.HOOK}  # One that was cut off.
    for pod in ("movable", "resident", "driver"):
        assert node.story(pod) == ["hook", "signal", "exited"]
    assert len(node.times("operator's hook")) == 2
    assert len(report.about(Topic.POD)) == 3


@in_virtual_time
async def test_deadline_is_inherited(node: SimulatedNode, machine: Machine) -> None:
    """The process that takes over keeps the first one's deadline."""
    node.add_pod("deaf", None, grace=1800, exits_after=NEVER)
    await within(10, begin_shutdown(node, machine, limit=30))
    await begin_shutdown(node, machine, trigger=Trigger.STOP_HOOK)
    assert node.when("killed", "deaf/main") <= node.elapsed < 30


@in_virtual_time
async def test_two_triggers(node: SimulatedNode, machine: Machine) -> None:
    """A second trigger waits for the first, and gets its report without running anything."""
    node.add_pod("resident", None, exits_after=5)
    first, second = await asyncio.gather(
        begin_shutdown(node, machine), begin_shutdown(node, machine, trigger=Trigger.STOP_HOOK)
    )
    assert first.id == second.id and len(node.times("excluded")) == 1


@in_virtual_time
async def test_no_drain_during_a_shutdown(node: SimulatedNode, machine: Machine) -> None:
    """A drain by hand is refused once a shutdown has begun."""
    await begin_shutdown(node, machine)
    with pytest.raises(Error, match="shutting down"):
        await begin_shutdown(node, machine, trigger=Trigger.DRAIN)


@pytest.mark.parametrize("k3s_ran", [True, False])
@in_virtual_time
async def test_calling_off(node: SimulatedNode, machine: Machine, k3s_ran: bool) -> None:
    """After a shutdown that is called off, k3s is started only if we stopped it."""
    if not k3s_ran:
        node.end(node.k3s)
    report = await begin_shutdown(node, machine)
    checkpoint = Checkpoint(machine.paths)
    checkpoint.load()
    await machine.recovery.restore_k3s(checkpoint)
    assert bool(node.times("start")) is k3s_ran
    assert machine.reports.find(report.id).result is Result.CALLED_OFF and checkpoint.load() is None


FENCED = Node(
    "edge",
    ready=True,
    boot_id="boot",
    cordoned=True,
    cordon_record=CordonRecord("id", "earlier", cordon=True, label=True),
)


@pytest.mark.parametrize(
    ("changes", "stay_cordoned", "lifted"),
    [
        ({}, False, True),
        ({}, True, False),
        ({"ready": False}, False, False),
        ({"boot_id": "earlier"}, False, False),
        ({"cordon_record": None}, False, False),
        ({"cordoned": False, "ready": False}, True, True),
    ],
)
@in_virtual_time
async def test_returning(
    node: SimulatedNode, machine: Machine, changes: dict[str, Any], stay_cordoned: bool, lifted: bool
) -> None:
    """Our marks go once kubelet is Ready in this boot, or at once when someone has uncordoned the node."""
    await machine.recovery.return_to_service(replace(FENCED, **changes), stay_cordoned=stay_cordoned)
    assert bool(node.times("patch")) is lifted


@in_virtual_time
async def test_only_a_conflict_at_the_uncordon_is_waited_out(machine, monkeypatch):
    """kubelet writes to the Node just as it gets ready, so a conflict then is no trouble worth a message."""
    refusals = [ApiRefusedError(409, "the object has been modified"), ApiRefusedError(403, "forbidden")]
    monkeypatch.setattr(machine.api, "patch_node", AsyncMock(side_effect=refusals))
    assert await machine.recovery.return_to_service(FENCED) == "the uncordon"
    with pytest.raises(ApiRefusedError, match="forbidden"):
        await machine.recovery.return_to_service(FENCED)


@pytest.mark.parametrize(
    ("cordoned_in", "grace_left", "lifted"), [("boot", 60, False), ("boot", -60, True), ("earlier", 60, True)]
)
@in_virtual_time
async def test_the_cordon_outlasts_an_evicted_pod_that_still_has_its_volume(
    node, machine, cordoned_in, grace_left, lifted
):
    node.add_pod("db", volumes=[PodVolume("data", VolumeKind.CLAIM, "default/db")])
    node.update_pod("db", terminating=True, grace_ends=time.time() + grace_left)
    await machine.recovery.return_to_service(
        replace(FENCED, cordon_record=replace(FENCED.cordon_record, boot_id=cordoned_in))
    )
    assert bool(node.times("patch")) is lifted


@in_virtual_time
async def test_no_return_during_a_shutdown(node: SimulatedNode, machine: Machine) -> None:
    """Nothing is uncordoned while the checkpoint file stands."""
    await begin_shutdown(node, machine)
    assert await machine.recovery.return_to_service(FENCED)
    assert node.object.cordoned
