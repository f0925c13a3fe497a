"""One node's part when every node goes down."""

import asyncio
import time
from dataclasses import replace

import pytest

from k3s_shutdownd.core.errors import ApiUnavailableError
from k3s_shutdownd.core.messages import ClusterShutdownStatus
from k3s_shutdownd.core.processes import Socket
from k3s_shutdownd.core.report import Result, Trigger
from k3s_shutdownd.core.timeouts import ANNOUNCEMENT_LIFE
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.run_files import DeadlineOverride, keep_announcement
from tests.unit.fakes import as_only_server, begin_shutdown, fail
from tests.unit.simulation import LONGHORN, NEVER, SPARE_NODE
from tests.unit.virtual_time import in_virtual_time

HERE, THERE = "10.42.0.2", "10.42.1.2"
AGENT = replace(SPARE_NODE, name="agent", networks=["10.42.1.0/24"])


def with_cluster(node, machine, within=100):
    Checkpoint(machine.paths).override_deadline(DeadlineOverride(now() + within, cluster=True))
    return begin_shutdown(node, machine)


def serve_remote_client(node, pod, hangs_up_after):
    node.sockets[pod].append(Socket((HERE, 5432), (THERE, 40000), was_accepted=True))
    if hangs_up_after != NEVER:
        asyncio.get_running_loop().call_later(hangs_up_after, node.sockets[pod].clear)


@pytest.mark.parametrize(("fenced_after", "stops_at"), [(6, 6), (NEVER, 20)])
@in_virtual_time
async def test_a_server_outlives_the_other_nodes_fences_for_a_bounded_time(node, machine, fenced_after, stops_at):
    def fence():
        node.other_nodes = [replace(AGENT, cluster_shutdown=ClusterShutdownStatus())]
        node.update_node()

    node.add_pod("web")
    node.other_nodes = [AGENT]
    asyncio.get_running_loop().call_later(min(fenced_after, 999), fence)
    report = await with_cluster(node, as_only_server(node, machine))
    assert node.when("stop", "k3s") == pytest.approx(stops_at, abs=0.5) and report.result is Result.CLEAN
    assert node.object.cluster_shutdown.announced_at and not node.times("evict")


@pytest.mark.parametrize(
    "options",
    [{}, {"labels": LONGHORN}, {"requested_class": "infrastructure"}],
    ids=["plain", "engine", "annotated"],
)
@pytest.mark.parametrize(("hangs_up_after", "earliest", "latest"), [(0, 0, 1), (12, 12, 13), (NEVER, 30, 70)])
@in_virtual_time
async def test_a_pod_outlives_its_clients_on_other_nodes(node, machine, options, hangs_up_after, earliest, latest):
    node.add_pod("db", address=HERE, exits_after=5, **options)
    node.other_nodes = [AGENT]
    serve_remote_client(node, "db", hangs_up_after)
    report = await with_cluster(node, machine)
    assert earliest <= node.when("signal", "db/main") <= latest and report.result is Result.CLEAN


@pytest.mark.parametrize(
    "cluster_shutdown",
    [
        ClusterShutdownStatus(ranks={THERE: (0, 1000)}),
        ClusterShutdownStatus(ranks={THERE: (0, 0)}, pairs=[(HERE, THERE)]),
    ],
    ids=["its priority is higher", "a cycle"],
)
@in_virtual_time
async def test_a_client_that_doesn_t_stop_first_isn_t_waited_for(node, machine, cluster_shutdown):
    node.add_pod("db", address=HERE)
    node.other_nodes = [replace(AGENT, cluster_shutdown=cluster_shutdown)]
    serve_remote_client(node, "db", NEVER)
    await with_cluster(node, machine)
    assert node.when("signal", "db/main") < 1


@pytest.mark.parametrize(
    ("age", "trigger", "evictions"),
    [(10, Trigger.LOGIND, 0), (ANNOUNCEMENT_LIFE + 1, Trigger.LOGIND, 1), (10, Trigger.DRAIN, 1)],
)
@in_virtual_time
async def test_another_node_s_word_counts_for_a_power_off_until_it_lapses(node, machine, age, trigger, evictions):
    node.add_pod("web")
    node.other_nodes = [SPARE_NODE, replace(AGENT, cluster_shutdown=ClusterShutdownStatus(time.time() - age))]
    await begin_shutdown(node, machine, trigger=trigger)
    assert len(node.times("evict")) == evictions
    assert node.object.cluster_shutdown is None or node.object.cluster_shutdown.announced_at is None


@in_virtual_time
async def test_an_api_that_has_gone_as_announced_is_no_fault(node, machine):
    node.add_pod("web")
    node.faults["api"] = node.faults["proxy"] = fail(ApiUnavailableError("refused"))
    keep_announcement(machine.paths, "server", now() + 60)
    report = await begin_shutdown(node, machine)
    assert node.when("signal", "web/main") < 2 and report.result is Result.CLEAN
