import asyncio
from types import SimpleNamespace

import pytest

from k3s_shutdownd.core.errors import LogindError
from k3s_shutdownd.daemon.inhibitor import Inhibitor
from k3s_shutdownd.daemon.state import State
from k3s_shutdownd.host.systemd import Notifier
from k3s_shutdownd.node.machine import Machine
from k3s_shutdownd.store.checkpoint import Checkpoint
from tests.unit.fakes import FakeLogind, fail, hang
from tests.unit.simulation import NEVER, SimulatedNode
from tests.unit.virtual_time import in_virtual_time

LIMIT = 5


async def start_inhibitor(node: SimulatedNode, machine: Machine, state: State | None = None) -> FakeLogind:
    """Faults begin, and the node's clock starts, once the inhibitor has settled."""
    logind, faults = FakeLogind(node, LIMIT), node.faults
    node.faults = {}
    supervisor = SimpleNamespace(
        node=(machine, machine.live_view()),
        look_for_k3s=lambda: node.faults.get("discovery", lambda: asyncio.sleep(0))(),
    )
    logind.inhibitor = asyncio.ensure_future(
        Inhibitor(state or State(machine.paths, Notifier()), supervisor, logind, machine.systemd).run()
    )
    await asyncio.sleep(2)
    node.faults = faults
    node.start()
    return logind


async def inhibitor_until_release(node: SimulatedNode, machine: Machine) -> None:
    (await start_inhibitor(node, machine)).announce(preparing=True)
    await asyncio.sleep(2 * LIMIT)


@in_virtual_time
async def test_idle(node: SimulatedNode, machine: Machine) -> None:
    """The inhibitor takes one lock, asks for its deadline, and ignores a signal that logind doesn't confirm."""
    logind = await start_inhibitor(node, machine)
    logind.announce(preparing=False)
    await asyncio.sleep(5)
    assert [what for _, what, _ in node.history] == ["lock"]
    assert logind.requested == 150


@pytest.mark.parametrize("after", [0.2, 10], ids=["midway", "after the release"])
@in_virtual_time
async def test_called_off(node: SimulatedNode, machine: Machine, after: float) -> None:
    """When a shutdown is called off without a signal, k3s is started again and the next shutdown is protected."""
    node.add_pod("resident", None, exits_after=2)
    logind = await start_inhibitor(node, machine)
    logind.announce(preparing=True)
    await asyncio.sleep(after)
    logind.preparing = False
    await asyncio.sleep(5)
    assert node.when("start") > after and logind.holds_lock and Checkpoint(machine.paths).load() is None


@pytest.mark.parametrize("is_called_off", [True, False], ids=["called off", "the daemon is stopped"])
@in_virtual_time
async def test_chores_resume_only_if_the_shutdown_is_called_off(node, machine, is_called_off):
    """As systemd stops the daemon, they would write to the Node and the journal after the shutdown's last word."""
    state = State(machine.paths, Notifier())
    logind = await start_inhibitor(node, machine, state)
    logind.announce(preparing=True)
    await asyncio.sleep(2 * LIMIT)
    if is_called_off:
        logind.preparing = False
    else:
        logind.inhibitor.cancel()
    await asyncio.sleep(5)
    assert state.between_shutdowns.is_set() == is_called_off


@in_virtual_time
async def test_release_when_done(node: SimulatedNode, machine: Machine) -> None:
    """The lock goes as soon as the work is done, and the report names logind's action."""
    node.add_pod("resident", None)
    await inhibitor_until_release(node, machine)
    assert 0 <= node.when("release") - node.when("exited", "resident/main") < 0.5
    assert [report.action for report in machine.reports.saved.values()] == ["reboot"]


@pytest.mark.parametrize("stuck", ["api", "cri", "containerd", "mounts", "processes", "systemd", "discovery"])
@in_virtual_time
async def test_release_by_the_deadline(node: SimulatedNode, machine: Machine, stuck: str) -> None:
    """Whatever hangs, the lock is released within logind's limit."""
    node.add_pod("deaf", None, exits_after=NEVER, volume=True)
    node.faults[stuck] = hang
    await inhibitor_until_release(node, machine)
    assert node.when("release") < LIMIT


@in_virtual_time
async def test_nameless_shutdown(node: SimulatedNode, machine: Machine) -> None:
    """The node is drained in time even if logind won't say what kind of shutdown it is."""
    node.add_pod("resident", None)
    node.faults["logind"] = fail(LogindError("no such property"))
    await inhibitor_until_release(node, machine)
    assert node.when("exited", "resident/main") <= node.when("release") < LIMIT
