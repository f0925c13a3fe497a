"""What keeps a shutdown quick and its record whole when the runtime is overloaded."""

import asyncio

import pytest

from k3s_shutdownd.model.errors import ApiUnavailableError
from k3s_shutdownd.model.report import Result, Topic
from tests.unit.fakes import begin_shutdown, fail, hang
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
async def test_back_seat(node, machine):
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
async def test_back_seat_when_k3s_dies(node, machine):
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


@in_virtual_time
async def test_deletions_while_kubelet_runs(node, machine):
    """Only a ReplicaSet's stateless pods are taken out of its hands, and only once they have exited."""
    node.add_pod("web")
    node.add_pod("slow", exits_after=3)
    node.add_pod("cache", has_external_volumes=True)
    node.add_pod("db", "StatefulSet")
    node.add_pod("batch", "Job")
    node.add_pod("last", priority=10, exits_after=2)
    await begin_shutdown(node, machine)
    assert [whom for at, what, whom in node.history if what == "drop" and at < 4.5] == ["web", "slow"]
    assert node.when("exited", "slow/main") <= node.when("drop", "slow")


@in_virtual_time
async def test_slow_deletions_hold_up_no_eviction(node, machine):
    for number in range(100):
        node.add_pod(f"web{number}")
    node.add_pod("slow", exits_after=3)
    node.add_pod("db", priority=10)
    node.faults["api.delete"] = lambda: asyncio.sleep(2)
    await begin_shutdown(node, machine)
    assert node.when("evict", "db") == pytest.approx(node.when("exited", "slow/main"), abs=0.01)


@pytest.mark.parametrize("fault", [hang, fail(ApiUnavailableError())], ids=["hangs", "fails"])
@in_virtual_time
async def test_trouble_with_early_deletions(node, machine, fault):
    """A webhook on DELETE that doesn't answer costs no later tier its eviction."""
    node.add_pod("web")
    node.add_pod("slow", exits_after=15)
    node.add_pod("db", priority=10)
    node.faults["api.delete"] = fault
    asyncio.get_running_loop().call_later(15.5, node.faults.clear)
    report = await begin_shutdown(node, machine)
    assert node.times("evict", "db") and (report.result, node.objects) == (Result.CLEAN, {})


@pytest.mark.parametrize(("lag", "wait"), [(0.3, 0.3), (10, 0.5)])
@in_virtual_time
async def test_runtime_may_finish_with_the_last_exit(node, machine, lag, wait):
    """k3s takes containerd with it, so it gets a moment, even when the kernel has told us the exit code."""
    node.add_pod("web")
    node.kernel_tells_exit_codes, node.faults["cri.exit_code"] = True, lambda: asyncio.sleep(lag)
    await begin_shutdown(node, machine)
    assert node.when("stop", "k3s") - node.when("exited", "web/main") == pytest.approx(wait, abs=0.02)
