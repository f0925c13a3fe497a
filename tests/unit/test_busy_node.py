"""What keeps a shutdown quick and its record whole when the runtime is overloaded."""

import asyncio

import pytest

from k3s_shutdownd.core.report import Topic
from tests.unit.fakes import begin_shutdown, hang
from tests.unit.virtual_time import in_virtual_time


@pytest.mark.parametrize(("from_kernel", "ending"), [(True, "main exited with 0"), (False, "main exited")])
@in_virtual_time
async def test_exit_codes_need_no_runtime(node, machine, from_kernel, ending):
    """An old kernel doesn't tell them, and then none is made up."""
    node.add_pod("web")
    node.kernel_tells_exit_codes, node.faults["cri.exit_code"] = from_kernel, hang
    report = await begin_shutdown(node, machine)
    assert report.about(Topic.POD)[0].detail.endswith(ending)


@in_virtual_time
async def test_shim_priority(node, machine):
    """A shim yields from its pod's exit until the evictions end, and then is as it was."""
    node.add_pod("low")
    node.add_pod("high", priority=10, exits_after=3)
    node.add_pod("resident", None)
    node.programs["shim of low"].niceness = 5
    await begin_shutdown(node, machine)
    assert node.when("exited", "low/main") <= node.when("nice 19", "shim of low") < node.when("exited", "high/main")
    assert node.when("exited", "high/main") <= node.when("nice 5", "shim of low") <= node.when("stop", "k3s")
    assert [node.programs[f"shim of {pod}"].niceness for pod in ("low", "high", "resident")] == [5, 0, 0]


@in_virtual_time
async def test_shim_priority_when_k3s_dies(node, machine):
    """The shims get their priority back however the evictions end."""
    node.add_pod("low")
    node.add_pod("high", priority=10, exits_after=3)
    asyncio.get_running_loop().call_later(2, node.end, node.k3s)
    await begin_shutdown(node, machine)
    assert node.when("nice 19", "shim of low") < node.when("nice 0", "shim of low") == pytest.approx(2, abs=0.1)


@in_virtual_time
async def test_deletions_do_not_wait_for_containerd(node, machine):
    """They are completed while it loads, and only once."""
    node.add_pod("db", "StatefulSet")
    node.faults["containerd.start"] = lambda: asyncio.sleep(5)
    await begin_shutdown(node, machine)
    assert node.when("exited", "k3s") <= node.when("drop", "db") < 2


@in_virtual_time
async def test_slow_deletions_hold_up_neither_the_next_tier_nor_a_stateful_set(node, machine):
    for number in range(40):
        node.add_pod(f"app{number}", exits_after=0.5)
    node.add_pod("db", "StatefulSet", exits_after=0.5)
    node.add_pod("slow", exits_after=2)
    node.add_pod("high", priority=10, exits_after=5)
    node.faults["api.delete"] = lambda: asyncio.sleep(3)
    await begin_shutdown(node, machine)
    assert node.when("evict", "high") == pytest.approx(node.when("exited", "slow/main"), abs=0.1)
    assert node.when("drop", "db") < node.when("exited", "db/main") + 4.1


@pytest.mark.parametrize(("controller", "earliest", "latest"), [("ReplicaSet", 0.5, 1), ("StatefulSet", 0, 0.5)])
@in_virtual_time
async def test_only_a_deletion_that_can_wait_gives_way_to_an_eviction(node, machine, controller, earliest, latest):
    node.add_pod("app", controller, exits_after=0.8)
    node.add_pod("high", priority=10, exits_after=5)
    await begin_shutdown(node, machine)
    assert earliest <= node.when("drop", "app") - node.when("evict", "high") < latest


@in_virtual_time
async def test_deletion_waits_for_a_process_that_we_had_not_seen(node, machine):
    """Or the replacement would run beside it."""
    node.add_pod("db", "StatefulSet")
    node.add_pod("resident", None, exits_after=3)
    asyncio.get_running_loop().call_later(0.5, lambda: node.spawn("latecomer", owners=["db"]))
    await begin_shutdown(node, machine)
    assert node.when("killed", "latecomer") <= node.when("drop", "db")


@pytest.mark.parametrize(("under_runc", "early"), [(True, True), (False, False)])
@in_virtual_time
async def test_deletion_beside_a_sandbox(node, machine, under_runc, early):
    """A pause process does no work, but a virtual machine may hide some."""
    node.add_pod("db", "StatefulSet")
    node.add_pod("resident", None, exits_after=3)
    node.spawn("sandbox", node.programs["shim of db"].process.pid if under_runc else 1, ["db", "sandbox of db"])
    await begin_shutdown(node, machine)
    assert (node.when("drop", "db") < node.when("killed", "sandbox")) is early


@pytest.mark.parametrize(("lag", "wait"), [(0.3, 0.3), (10, 0.5)])
@in_virtual_time
async def test_runtime_may_finish_with_the_last_exit(node, machine, lag, wait):
    """k3s takes containerd with it, so it gets a moment, even when the kernel has told us the exit code."""
    node.add_pod("web")
    node.kernel_tells_exit_codes, node.faults["cri.exit_code"] = True, lambda: asyncio.sleep(lag)
    await begin_shutdown(node, machine)
    assert node.when("stop", "k3s") - node.when("exited", "web/main") == pytest.approx(wait, abs=0.02)
