"""What the cluster is told, and when."""

import asyncio

import pytest

from k3s_shutdownd.core.errors import ApiUnavailableError, CriError
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.report import Result, Topic
from k3s_shutdownd.core.services import Endpoint, Service
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.run_files import DeadlineOverride
from tests.unit.fakes import as_only_server, begin_shutdown, fail, hang
from tests.unit.simulation import NEVER
from tests.unit.virtual_time import in_virtual_time


@pytest.mark.parametrize(
    ("others", "withdrawn"),
    [([], []), ([Node("off")], []), ([Node("agent", ready=True, cordoned=True)], ["dns"])],
    ids=["alone", "the other is off", "with an agent"],
)
@in_virtual_time
async def test_only_server(node, machine, others, withdrawn):
    """Endpoints go only for the sake of other nodes, and never storage's: the pods here would lose them too."""
    node.other_nodes = others
    node.add_pod("dns", "DaemonSet")
    node.add_pod("files", ports=[2049])
    report = await begin_shutdown(node, as_only_server(node, machine))
    assert [whom for _, what, whom in node.history if what == "unready"] == withdrawn
    assert report.result is Result.CLEAN


@pytest.mark.parametrize("has_a_standby", [True, False])
@in_virtual_time
async def test_only_server_leaves_its_own_pods_a_way_to_a_last_endpoint(node, machine, has_a_standby):
    node.other_nodes = [Node("agent", ready=True, cordoned=True)]
    node.add_pod("db", None, labels={"app": "db"})
    node.services = [Service("default", "db", {"app": "db"}, endpoints=[Endpoint("twin", "agent", has_a_standby)])]
    await begin_shutdown(node, as_only_server(node, machine))
    assert bool(node.times("unready", "db")) is has_a_standby


@in_virtual_time
async def test_only_server_that_cannot_list_nodes(node, machine):
    """In doubt, pods keep their objects and emptyDirs."""
    node.add_pod("web")
    node.faults["proxy"] = hang
    report = await begin_shutdown(node, as_only_server(node, machine))
    assert not node.times("evict") and node.times("signal", "web/main")
    assert "stopInPlace" in [note.subject for note in report.about(Topic.NOTE)]


@in_virtual_time
async def test_cni_that_needs_the_api(node, machine):
    """On the only server that is the usual course: it costs one wait, and the shutdown is clean."""

    async def time_out():
        await asyncio.sleep(15)
        raise CriError("can't reach the API")

    node.add_pod("web")
    for priority in range(3):
        node.add_pod(f"driver{priority}", priority=priority, shares_mounts=True)
    node.faults["cri.stop_sandbox"] = time_out
    report = await begin_shutdown(node, as_only_server(node, machine))
    assert report.result is Result.CLEAN and node.elapsed < 25


@in_virtual_time
async def test_whole_cluster(node, machine):
    """When every node is going, a resident serves for as long as it runs."""
    node.add_pod("database", None)
    Checkpoint(machine.paths).override_deadline(DeadlineOverride(now() + 60, cluster=True))
    await begin_shutdown(node, machine)
    assert node.when("exited", "database/main") <= node.when("unready", "database")


@in_virtual_time
async def test_api_that_comes_back(node, machine):
    """After a silence that ended the API's part, the seal still withdraws the endpoints."""
    node.add_pod("resident", None, exits_after=5)
    node.faults["api.mark_unready"] = fail(ApiUnavailableError("no leader"))
    asyncio.get_running_loop().call_later(9, node.faults.clear)
    await begin_shutdown(node, machine)
    assert node.when("unready", "resident") > 9 and not node.object.ready


@in_virtual_time
async def test_override_whose_answer_is_lost(node, machine):
    """It is on the record all the same."""
    node.add_pod("web")
    node.budgets["web"] = NEVER
    node.faults["api.delete"] = hang
    report = await begin_shutdown(node, machine)
    assert [entry.subject for entry in report.about(Topic.OVERRIDE)] == ["default/web"]


@in_virtual_time
async def test_at_a_busy_api_a_resident_leaves_its_services_while_the_node_is_read(node, machine):
    node.add_pod("resident", None)

    async def busy_once_k3s_has_stopped():
        await asyncio.sleep(0.4 if node.times("stop", "k3s") else 0)

    node.faults["api"] = busy_once_k3s_has_stopped
    await begin_shutdown(node, machine)
    assert node.when("unready", "resident") <= node.when("signal", "resident/main") < node.when("stop", "k3s") + 0.7
