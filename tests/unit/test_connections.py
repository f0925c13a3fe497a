"""From sockets to an order."""

import asyncio
import itertools
import os
import random
import socket
from dataclasses import replace

import pytest

from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.errors import ApiRefusedError, Error
from k3s_shutdownd.core.pods import Pod, names_in
from k3s_shutdownd.core.processes import Socket
from k3s_shutdownd.core.report import Result, Topic
from k3s_shutdownd.core.services import Endpoint, Service
from k3s_shutdownd.host.processes import sockets_here, sockets_of_pods
from k3s_shutdownd.host.procfs import identify
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.order import connections_among
from k3s_shutdownd.plan.plan import make_plan
from tests.unit.fakes import begin_shutdown, fail
from tests.unit.simulation import NEVER
from tests.unit.virtual_time import in_virtual_time

APP, DB, FRONT, API = ("10.42.0.2", 40000), ("10.42.0.3", 5432), ("10.43.0.9", 5432), ("10.43.0.1", 443)
BRIDGE = ("10.42.0.1", 50000)
SERVICE = Service("default", "db", {"app": "db"}, frozenset({FRONT}), [Endpoint("db", "edge")])
SPREAD = replace(SERVICE, endpoints=[*SERVICE.endpoints, Endpoint("twin", "other")])


def pod(name, **fields):
    return Pod(name, "default", name, name, labels={"app": name}, **fields)


@pytest.mark.parametrize(
    ("client", "server", "service", "on_the_host", "is_seen"),
    [
        pytest.param((APP, DB), (DB, APP), SPREAD, False, True, id="direct"),
        pytest.param((APP, FRONT), (DB, APP), SPREAD, False, True, id="through a Service"),
        pytest.param((APP, FRONT), (DB, BRIDGE), SERVICE, True, True, id="masqueraded"),
        pytest.param((APP, FRONT), (DB, BRIDGE), SPREAD, False, False, id="to a twin, while kubelet probes"),
        pytest.param((("::1", 9), ("::1", 80)), (("::1", 80), ("::1", 9)), SERVICE, True, True, id="one loopback"),
        pytest.param((("::1", 9), ("::1", 80)), (("::1", 80), ("::1", 9)), SERVICE, False, False, id="two loopbacks"),
    ],
)
def test_who_is_connected(client, server, service, on_the_host, is_seen):
    sockets = {"app": [Socket(*client, was_accepted=False)], "db": [Socket(*server, was_accepted=True)]}
    found = connections_among([pod(name, host_network=on_the_host) for name in sockets], sockets, [service])
    assert found.pairs == ({("app", "db")} if is_seen else set())


@pytest.mark.parametrize(("peer", "is_the_api"), [(API, True), (("192.0.2.1", 6443), True), (FRONT, False)])
def test_clients_of_the_api(peer, is_the_api):
    server = Endpoint("", "", addresses=frozenset({("192.0.2.1", 6443)}))
    api = Service("default", "kubernetes", addresses=frozenset({API}), endpoints=[server])
    found = connections_among([pod("app")], {"app": [Socket(APP, peer, was_accepted=False)]}, [api, SERVICE])
    assert bool(found.api_clients) is is_the_api


@pytest.mark.parametrize(
    ("listening", "address"), [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("::ffff:127.0.0.1", "127.0.0.1")]
)
def test_the_kernel_s_sockets(listening, address):
    with socket.socket(socket.AF_INET6 if ":" in listening else socket.AF_INET) as server:
        try:
            server.bind((listening, 0))
        except OSError:
            pytest.skip("no IPv6")
        server.listen()
        with socket.create_connection((address, server.getsockname()[1])) as client, server.accept()[0]:
            ends = client.getsockname()[:2], client.getpeername()[:2]
            found = {each for each in sockets_here().values() if each.local in ends}
    assert found == {Socket(*ends, was_accepted=False), Socket(*reversed(ends), was_accepted=True)}


def test_a_process_that_has_exited_since_the_scan_hides_no_connection():
    myself = replace(identify(os.getpid()), owners=frozenset({"pod"}))
    exited = replace(myself, pid=2**30, started=myself.started + 1)
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        found = sockets_of_pods({"pod"}, [exited, myself])
        assert client.getsockname() in [each.local for each in found["pod"]]


@pytest.mark.parametrize(
    "text", ["db,data/cache", " db ,  data/cache\n", '["db", "data/cache"]', "- DB\r\n- data/cache"]
)
def test_the_annotation_as_people_type_it(text):
    assert names_in(text, "shop") == ["shop/db", "data/cache"]


def test_the_annotation_names_pods_workloads_and_services():
    names = [f"default/{name}" for name in ("bare", "cache", "db", "low", "typo")]
    servers = [pod("bare"), pod("cache-0", workload_name="cache"), replace(pod("pg"), labels={"app": "db"})]
    plan = make_plan(
        [pod("app", stop_before=names), *servers, pod("low", priority=-1)], Facts(services=[SERVICE]), Config()
    )
    assert [plan[each].why_after for each in servers] == ["after default/app, whose annotation says so"] * 3
    assert [caveat.split(": ")[1] for caveat in plan.caveats] == [
        "default/low, but priority, class or a cycle decides",
        "default/typo, but no pod on this node goes by that name",
    ]


def told(node, name):
    return next(at for at, what, whom in node.history if whom == f"{name}/main" and what.endswith("signal"))


@pytest.mark.parametrize("seed", range(40))
@in_virtual_time
async def test_any_graph(node, machine, seed):
    """A pod is told as soon as all that lead to it are gone, but for those in a cycle with it, and no sooner."""
    chance = random.Random(seed)
    names, controller = [f"pod{n}" for n in range(chance.randint(2, 7))], chance.choice(["ReplicaSet", None])
    for name in names:
        node.add_pod(name, controller, exits_after=chance.choice([0.5, 2, 5]), grace=10)
    reaches = {pair for pair in itertools.permutations(names, 2) if chance.random() < 0.2}
    for client, server in reaches:
        node.connect(client, server)
    for via, start, end in itertools.product(names, repeat=3):
        if {(start, via), (via, end)} <= reaches:
            reaches.add((start, end))
    assert (await begin_shutdown(node, machine)).result is Result.CLEAN
    began = min(told(node, name) for name in names)
    for server in names:
        earlier = [each for each in names if (each, server) in reaches and (server, each) not in reaches]
        due = max((node.when("exited", f"{each}/main") for each in earlier), default=began)
        assert due <= told(node, server) < due + 0.3, (server, reaches, node.history)


@pytest.mark.parametrize("controller", ["ReplicaSet", None])
@in_virtual_time
async def test_slow_client(node, machine, controller):
    node.add_pod("app", controller, grace=3600, exits_after=NEVER)
    node.add_pod("db", controller, grace=60, exits_after=59)
    node.connect("app", "db")
    await begin_shutdown(node, machine)
    assert 55 < told(node, "db") < node.when("exited", "db/main")


@in_virtual_time
async def test_turned_off(node, machine):
    for name in ("app", "db"):
        node.add_pod(name, None)
    node.connect("app", "db")
    await begin_shutdown(node, machine, Config(order_by_connections=False))
    assert told(node, "db") == told(node, "app")


@in_virtual_time
async def test_client_that_the_api_keeps(node, machine):
    for name in ("app", "db"):
        node.add_pod(name)
    node.connect("app", "db")
    node.faults = dict.fromkeys(("api.evict", "api.delete"), fail(ApiRefusedError(403, "no")))
    asyncio.get_running_loop().call_later(0.01, node.faults.clear)
    await begin_shutdown(node, machine)
    assert node.when("exited", "app/main") <= node.when("signal", "db/main")


@in_virtual_time
async def test_order_outlasts_the_process_and_the_connection(node, machine):
    node.add_pod("app", None, exits_after=5)
    node.add_pod("db", None)
    node.connect("app", "db")
    first = begin_shutdown(node, machine)
    await asyncio.sleep(2)
    first.cancel()
    node.sockets.clear()
    await asyncio.sleep(0.1)
    await begin_shutdown(node, machine)
    assert node.when("exited", "app/main") <= told(node, "db")


@in_virtual_time
async def test_connections_that_cannot_be_read(node, machine):
    node.add_pod("app")
    node.faults["processes.sockets"] = fail(Error("no tcp_diag"))
    report = await begin_shutdown(node, machine)
    assert "no tcp_diag" in str(report.about(Topic.NOTE)) and node.times("exited", "app/main")


@in_virtual_time
async def test_dns_outlives_a_pod_that_takes_nearly_all_the_time(node, machine):
    node.other_nodes = []
    node.add_pod("slow", None, grace=3600, exits_after=115)
    node.add_pod("dns", labels={"k8s-app": "kube-dns"})
    await begin_shutdown(node, machine)
    assert node.when("exited", "slow/main") <= told(node, "dns")
