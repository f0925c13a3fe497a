"""Hand-overs, on a simulated node with a server's daemon beside it."""

import asyncio
import math
import random
from dataclasses import replace

import pytest

from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.errors import ApiRefusedError, Error
from k3s_shutdownd.core.messages import CordonRecord, HandOverRequest, Offer, Refusal, Rollout
from k3s_shutdownd.core.mounts import Mount
from k3s_shutdownd.core.placement import Toleration
from k3s_shutdownd.core.pods import ORPHAN_LABELS, TEMPLATE_HASH_LABEL, PodVolume, VolumeKind
from k3s_shutdownd.core.report import Outcome, Result, Topic
from k3s_shutdownd.core.services import Service
from k3s_shutdownd.core.timeouts import SPREAD
from k3s_shutdownd.core.workloads import Replacements
from tests.unit.fakes import as_only_server, begin_shutdown, fail, start_server_daemon
from tests.unit.simulation import NEVER, SPARE_NODE
from tests.unit.virtual_time import in_virtual_time

UNSCHEDULABLE = Refusal("no room", has_failed=True)
NFS = PodVolume("data", VolumeKind.NETWORK)
EMPTY_DIR = PodVolume("data", VolumeKind.EMPTY_DIR, mount_paths=["/data"])


def told(node, name):
    (at,) = [at for at, what, whom in node.history if whom == f"{name}/main" and what.endswith("signal")]
    return at


def about(report, service):
    return [
        (note.outcome, note.detail) for note in report.about(Topic.NOTE) if note.subject == f"Service default/{service}"
    ]


def as_server_with_an_agent(node, machine):
    machine = as_only_server(node, machine)
    node.other_nodes = [SPARE_NODE]
    return machine


async def with_a_server(node):
    daemon = start_server_daemon(node)
    await asyncio.sleep(0.01)
    return daemon


@pytest.mark.parametrize("role", ["agent", "only server"])
@in_virtual_time
async def test_all_begin_at_once_and_each_serves_until_it_is_replaced(node, machine, role):
    node.control_plane.add_app("web")
    node.control_plane.add_app("proxy", priority=1)
    machine = as_server_with_an_agent(node, machine) if role == "only server" else machine
    if role == "agent":
        await with_a_server(node)
    report = await begin_shutdown(node, machine)
    assert node.when("orphaned", "web") == node.when("orphaned", "proxy") < 0.1
    assert node.when("replaced", "web") <= node.when("unready", "web") == pytest.approx(told(node, "web") - SPREAD)
    assert node.when("exited", "web/main") <= told(node, "proxy") - SPREAD
    assert report.result is Result.CLEAN and not node.times("given back") and node.object.request is None


@in_virtual_time
async def test_one_of_several_is_kept_back_with_no_help(node, machine):
    node.control_plane.add_app("web", 3, "StatefulSet")
    node.control_plane.replacement_takes = 1  # All is over before kubelet writes the pods' status again.
    await begin_shutdown(node, machine)
    assert told(node, "web") == told(node, "web2") == SPREAD and not node.times("orphaned")
    assert told(node, "web3") == pytest.approx(node.when("replaced", "web") + SPREAD, abs=0.11)


@pytest.mark.parametrize(
    ("app", "config", "cause"),
    [
        ({"controller": "StatefulSet"}, {}, "isn't a Deployment"),
        ({"surge": False}, {}, "allows no surge"),
        ({"volumes": [NFS]}, {}, "two of it can write"),
        ({"volumes": [PodVolume("data", VolumeKind.DISK)]}, {}, "attaches to one node"),
        ({"hand_over": False}, {}, "is annotated"),
        ({}, {"hand_over_timeout": 0}, "handOverTimeout"),
    ],
)
@in_virtual_time
async def test_only_where_two_may_run_at_once(node, machine, app, config, cause):
    node.control_plane.add_app("web", **app)
    await with_a_server(node)
    report = await begin_shutdown(node, machine, Config(**config))
    ((outcome, detail),) = about(report, "web")
    assert not node.times("orphaned") and told(node, "web") < 1 and outcome is Outcome.NOTED and cause in detail


@pytest.mark.parametrize("app", [{}, {"surge": False}, {"hand_over": False}], ids=["default", "Recreate", "annotated"])
@in_virtual_time
async def test_a_pod_that_runs_alone_is_replaced_once_it_has_exited_and_its_volume_is_unmounted(node, machine, app):
    node.control_plane.add_app("db", volumes=[NFS], volume=True, has_external_volumes=True, hook_takes=10, **app)
    await with_a_server(node)
    report = await begin_shutdown(node, machine)
    expected = [("exited", "db/main"), ("unmount", node.volume_of("db")), ("replacement started", "db")]
    assert node.order(*expected) == expected and not node.times("evict") and report.result is Result.CLEAN


@in_virtual_time
async def test_a_pod_that_runs_alone_stays_on_the_only_server(node, machine):
    node.control_plane.add_app("db", volumes=[NFS])
    await begin_shutdown(node, as_server_with_an_agent(node, machine))
    assert node.story("db") == ["signal", "exited"] and "db" in node.objects and not node.times("replacement started")


@in_virtual_time
async def test_the_server_refuses_a_second_pod_that_a_node_asks_for_by_mistake(node, machine):
    node.control_plane.add_app("db", surge=False)
    node.update_node(
        cordoned=True, cordon_record=CordonRecord("id", "boot", True, True), request=HandOverRequest("id", 60, ["db"])
    )
    await with_a_server(node)
    await asyncio.sleep(5)
    assert not node.times("orphaned") and "must run alone" in node.other_nodes[0].offer.refusals["id/db"].reason


@pytest.mark.parametrize(("replicas", "elsewhere", "service"), [(1, 0, None), (2, 0, ()), (1, 1, ())])
@in_virtual_time
async def test_a_surge_meets_a_budget_that_spares_no_pod(node, machine, replicas, elsewhere, service):
    node.control_plane.add_app("web", replicas, elsewhere=elsewhere, service=service)
    node.budgets = dict.fromkeys(node.objects, node.control_plane.replacement_takes)
    await with_a_server(node)
    report = await begin_shutdown(node, machine)
    assert len(node.times("orphaned")) == replicas == len(node.times("evict")) and not report.problems
    assert max(node.times("replaced")) <= min(node.times("evict"))


@in_virtual_time
async def test_each_orphan_waits_for_a_replacement_of_its_own(node, machine):
    node.control_plane.add_app("web", 2, elsewhere=1, service=None)
    node.control_plane.replacement_takes = NEVER
    await with_a_server(node)
    await begin_shutdown(node, machine)
    assert sorted(pod.replaced_by for pod in node.objects.values()) == [2, 3] and not node.times("evict")


@in_virtual_time
async def test_a_replacement_without_a_probe_counts_once_it_listens(node, machine):
    node.control_plane.add_app("web", has_probe=False)
    node.control_plane.listens_after = 15
    await with_a_server(node)
    report = await begin_shutdown(node, machine)
    assert 15 <= node.times("unready", "web")[0] - node.when("replaced", "web") < 16 and not report.problems


@pytest.mark.parametrize("patience", [0, 3600], ids=["power-off", "reboot"])
@in_virtual_time
async def test_a_pod_whose_deployment_is_scaled_to_nothing_stops(node, machine, patience):
    node.control_plane.add_app("web")
    node.control_plane.replacement_takes = NEVER
    await with_a_server(node)
    shutdown = begin_shutdown(node, machine, patience=patience)
    await asyncio.sleep(8)
    node.control_plane.replicas["default/web"] = 0
    report = await shutdown
    assert 8 <= told(node, "web") < 9 and node.elapsed < 15 and report.result is Result.CLEAN


@pytest.mark.parametrize("change", [{"cordoned": True}, {"ready": False}])
@in_virtual_time
async def test_a_pod_is_evicted_on_what_is_true_at_its_turn(node, machine, change):
    node.add_pod("first", exits_after=10)
    node.add_pod("waits-for-its-budget")
    node.add_pod("later", priority=1)
    node.control_plane.add_app("web", priority=1)
    node.budgets["waits-for-its-budget"], node.control_plane.replacement_takes = 8, NEVER
    await with_a_server(node)
    shutdown = begin_shutdown(node, machine)
    await asyncio.sleep(5)
    node.other_nodes[0] = replace(node.other_nodes[0], **change)
    node.update_node()
    report = await shutdown
    assert sorted(node.objects) == ["later", "waits-for-its-budget", "web"] and node.elapsed < 20
    assert all(node.story(name) == ["signal", "exited"] for name in node.objects)
    assert "no other node is in service" in about(report, "web")[0][1] and report.result is Result.UNCLEAN


@in_virtual_time
async def test_a_pod_stays_if_its_empty_dir_gets_a_file_while_it_waits(node, machine):
    node.add_pod("first", exits_after=10)
    for name in ("filled", "still-empty"):
        node.add_pod(name, priority=1, volumes=[EMPTY_DIR])
    shutdown = begin_shutdown(node, machine)
    await asyncio.sleep(5)
    node.volumes_with_files = {("filled", "data")}
    await shutdown
    assert list(node.objects) == ["filled"] and node.story("filled") == ["signal", "exited"]


@in_virtual_time
async def test_a_pod_that_runs_alone_stays_if_it_writes_its_first_file_as_it_stops(node, machine):
    for name in ("filled", "still-empty"):
        node.control_plane.add_app(name, volumes=[EMPTY_DIR], hand_over=False, exits_after=10)
    shutdown = begin_shutdown(node, machine)
    await asyncio.sleep(8)
    node.volumes_with_files = {("filled", "data")}
    await shutdown
    assert list(node.objects) == ["filled"] and told(node, "filled") < 8


@in_virtual_time
async def test_a_deployment_that_changes_during_the_drain_is_heeded(node, machine):
    def offer(rollout):
        node.other_nodes = [replace(SPARE_NODE, is_server=True, offer=Offer("", {}, {"default/db": rollout}))]
        node.update_node()

    node.add_pod("first", exits_after=10)
    node.control_plane.add_app("db", elsewhere=1, priority=1, volumes=[EMPTY_DIR])
    node.volumes_with_files = {("db", "data")}
    offer(Rollout(has_several_replicas=True))
    shutdown = begin_shutdown(node, machine)
    await asyncio.sleep(5)
    offer(Rollout())
    await shutdown
    assert list(node.objects) == ["db"]


@in_virtual_time
async def test_a_dead_daemon_s_word_lets_no_two_pods_share_a_volume(node, machine):
    node.control_plane.add_app("db", volumes=[NFS], exits_after=2)
    stale = Offer("", {}, {"default/db": Rollout(has_several_replicas=True)})
    node.other_nodes = [replace(SPARE_NODE, is_server=True, offer=stale)]
    await begin_shutdown(node, machine)
    assert node.when("exited", "db/main") <= min(node.times("replacement started", "db"), default=math.inf)


@pytest.mark.parametrize(("fstype", "is_handed_over"), [("nfs4", False), ("fuse.glusterfs", False), ("ext4", True)])
@in_virtual_time
async def test_the_file_system_under_a_host_path_says_whether_it_is_shared(node, machine, fstype, is_handed_over):
    node.control_plane.add_app("db", volumes=[PodVolume("data", VolumeKind.HOST_PATH, "/nas/db")], safe_to_evict=True)
    own_mounts = machine.mounts.table
    machine.mounts.table = lambda: [*own_mounts(), Mount(999, 1, "0:99", "/", "/nas", fstype)]
    await with_a_server(node)
    await begin_shutdown(node, machine)
    assert bool(node.times("orphaned")) is is_handed_over and not node.objects


@pytest.mark.parametrize(("listens_after", "is_given_back_before_the_boot"), [(60, True), (NEVER, False)])
@in_virtual_time
async def test_a_pod_outlasts_a_replacement_that_does_not_listen(
    node, machine, listens_after, is_given_back_before_the_boot
):
    node.control_plane.add_app("web", has_probe=False)
    node.control_plane.listens_after = listens_after
    await with_a_server(node)
    report = await begin_shutdown(node, machine)
    assert "web" in node.objects and not node.times("given back")
    assert report.result is Result.UNCLEAN and "didn't listen after 45 s" in about(report, "web")[0][1]
    await asyncio.sleep(100)
    assert bool(node.times("given back")) is is_given_back_before_the_boot


@pytest.mark.parametrize(("service", "result"), [((), Result.UNCLEAN), (None, Result.CLEAN)])
@in_virtual_time
async def test_a_late_replacement_is_a_problem_only_behind_a_service(node, machine, service, result):
    node.control_plane.add_app("web", service=service)
    node.control_plane.replacement_takes = 60
    await with_a_server(node)
    report = await begin_shutdown(node, machine)
    assert report.result is result and "couldn't hand over" in str(report.entries)


@in_virtual_time
async def test_an_orphan_is_given_back_if_its_replacement_has_started_on_its_own_node(node):
    node.control_plane.add_app("web")
    node.update_pod("web", labels={"app": "web", ORPHAN_LABELS[0]: "hash"}, ready=False)
    node.update_node(cordoned=True, cordon_record=CordonRecord("id", "boot", True, True))
    node.control_plane.replacements = lambda _: Replacements(ready_here=1)
    await with_a_server(node)
    await asyncio.sleep(10)
    assert not node.times("given back")
    node.update_node(boot_id="next")
    await asyncio.sleep(10)
    assert node.times("given back")


@pytest.mark.parametrize("label", ORPHAN_LABELS)
@pytest.mark.parametrize("sequel", ["replaced", "booted"])
@in_virtual_time
async def test_an_orphan_is_given_back_once_one_of_the_two_is_ready(node, label, sequel):
    node.control_plane.add_app("web")
    node.update_pod("web", labels={"app": "web", label: "hash"})
    node.update_node(cordoned=True, cordon_record=CordonRecord("id", "boot", True, True))
    await with_a_server(node)
    await asyncio.sleep(200)
    assert not node.times("given back")
    if sequel == "replaced":
        node.control_plane.replace(node.objects["web"])
    else:
        node.update_node(boot_id="next")
    await asyncio.sleep(10)
    assert node.objects["web"].labels == {"app": "web", TEMPLATE_HASH_LABEL: "hash"}


@pytest.mark.parametrize(
    ("offer", "wait"),
    [(None, 0), (Offer("", {}, {}), 5), (Offer("", {}), 0)],
    ids=["no offer", "a dead daemon's", "an earlier release's"],
)
@in_virtual_time
async def test_nobody_answers(node, machine, offer, wait):
    node.control_plane.add_app("web")
    node.other_nodes = [replace(SPARE_NODE, is_server=True, offer=offer)]
    report = await begin_shutdown(node, machine)
    assert told(node, "web") == pytest.approx(wait, abs=0.1) and "no server's daemon" in about(report, "web")[0][1]


@in_virtual_time
async def test_a_pod_whose_replacement_cannot_come_stops_in_place(node, machine):
    node.control_plane.add_app("web")
    node.control_plane.obstacle = UNSCHEDULABLE
    await with_a_server(node)
    report = await begin_shutdown(node, machine)
    assert told(node, "web") < 4 and not node.objects["web"].terminating and not node.times("given back")
    assert about(report, "web")[0][0] is Outcome.DEGRADED


@pytest.mark.parametrize("role", ["agent", "only server"])
@pytest.mark.parametrize(("limit", "longest"), [(150, 45.2 + SPREAD), (40, 10), (10, 1)])
@in_virtual_time
async def test_replacement_that_never_gets_ready(node, machine, role, limit, longest):
    node.control_plane.add_app("web", hook_takes=0.1)
    node.control_plane.replacement_takes = NEVER
    machine = as_server_with_an_agent(node, machine) if role == "only server" else machine
    if role == "agent":
        await with_a_server(node)
    report = await begin_shutdown(node, machine, limit=limit)
    assert node.story("web") == ["hook", "signal", "exited"] and told(node, "web") <= longest and about(report, "web")
    assert node.elapsed < min(limit - 1, 48) and not node.objects["web"].terminating


@in_virtual_time
async def test_budget_is_asked_before_the_pod_turns_unready(node, machine):
    node.control_plane.add_app("web", elsewhere=1)
    node.budgets["web"] = 4
    report = await begin_shutdown(node, machine)
    assert 4 <= node.when("unready", "web") == told(node, "web") - SPREAD and not report.problems


@in_virtual_time
async def test_kubelet_undoes_the_withdrawal(node, machine):
    node.control_plane.add_app("web")
    node.control_plane.replacement_takes = 9
    await with_a_server(node)
    await begin_shutdown(node, machine)
    assert told(node, "web") == node.when("ready again", "web") + SPREAD


@in_virtual_time
async def test_kubelet_undoes_it_while_the_eviction_is_on_its_way(node, machine):
    node.control_plane.add_app("web", elsewhere=1)
    node.budgets["web"] = 6.5
    node.faults["api.evict"] = lambda: asyncio.sleep(0.4)
    await begin_shutdown(node, machine)
    assert node.times("unready", "web")[0] + SPREAD < node.when("ready again", "web") < told(node, "web") - SPREAD


def add_svclb(node):
    node.add_pod("svclb", "DaemonSet", labels={"svccontroller.k3s.cattle.io/svcname": "web"})


@pytest.mark.parametrize("has_svclb", [False, True])
@pytest.mark.parametrize("evictions_take", [0, 4.5, 8, 9.9, 11, 14, 16, 19.5])
@in_virtual_time
async def test_the_only_server_s_k3s_exits_between_two_of_kubelet_s_writes(node, machine, evictions_take, has_svclb):
    node.control_plane.add_app("web", controller="DaemonSet", elsewhere=1)
    node.add_pod("worker", exits_after=evictions_take)
    if has_svclb:
        add_svclb(node)
    report = await begin_shutdown(node, as_server_with_an_agent(node, machine))
    stop = node.when("stop", "k3s")
    assert 0.4 < stop - max(node.times("ready")) <= 5 and not report.problems
    if has_svclb and evictions_take == 11:  # That pod has shown when kubelet writes, so nothing is waited for.
        assert stop == pytest.approx(node.when("unready", "web"), abs=0.5)


@in_virtual_time
async def test_a_service_s_only_pod_serves_on_while_kubelet_s_write_is_awaited(node, machine):
    node.control_plane.add_app("db", controller="DaemonSet", elsewhere=1, labels={"role": "primary"})
    node.services.append(Service("default", "writes", {"role": "primary", "statefulset": "db-0"}))
    node.update_pod("db", labels={**node.objects["db"].labels, "statefulset": "db-0"})
    add_svclb(node)
    await begin_shutdown(node, as_server_with_an_agent(node, machine))
    assert 10 < node.when("unready", "db") <= node.when("stop", "k3s") < 11


@pytest.mark.parametrize(
    ("elsewhere", "config", "limit"),
    [(0, Config(), math.inf), (1, Config(hand_over_timeout=0), math.inf), (1, Config(), 30)],
    ids=["no other node serves", "hand-overs are off", "the pod needs the time"],
)
@in_virtual_time
async def test_kubelet_s_write_is_not_awaited(node, machine, elsewhere, config, limit):
    node.control_plane.add_app("web", controller="DaemonSet", elsewhere=elsewhere)
    add_svclb(node)
    await begin_shutdown(node, as_server_with_an_agent(node, machine), config, limit)
    assert node.when("stop", "k3s") < 1


@in_virtual_time
async def test_a_server_that_stays_for_its_client_hands_over_all_the_same(node, machine):
    node.control_plane.add_app("store")
    node.add_pod("shipper", "DaemonSet")
    node.connect("shipper", "store")
    await with_a_server(node)
    await begin_shutdown(node, machine)
    expected = [
        ("replaced", "store"),
        ("stop", "k3s"),
        ("exited", "shipper/main"),
        ("signal", "store/main"),
        ("drop", "store"),
    ]
    assert node.order(*expected) == expected and not node.times("given back")


@in_virtual_time
async def test_a_scraper_holds_nothing_back(node, machine):
    node.control_plane.add_app("web", elsewhere=1)
    node.add_pod("scraper", "DaemonSet")
    node.connect("scraper", "web", through_a_service=False)
    await begin_shutdown(node, machine)
    assert node.when("evict", "web") < node.when("stop", "k3s")


@pytest.mark.parametrize(
    ("role", "app", "waits"),
    [
        ("only server", {}, True),
        ("leader", {}, True),
        ("follower", {}, False),
        ("agent", {}, False),
        ("agent", {"labels": {"k8s-app": "kube-dns"}}, True),
    ],
)
@in_virtual_time
async def test_k3s_stays_for_a_replacement(node, machine, role, app, waits):
    node.control_plane.add_app("db", controller="StatefulSet", **app)
    node.add_pod("resident", None)
    node.control_plane.is_led_here = role == "leader"
    machine = machine if role == "agent" else as_server_with_an_agent(node, machine)
    shutdown = begin_shutdown(node, machine)
    machine.api.servers = ["one", "two", "three"] if role in ("leader", "follower") else []
    await shutdown
    assert (node.when("stop", "k3s") > node.control_plane.replacement_takes + 1) is waits


@pytest.mark.parametrize("role", ["agent", "only server"])
@in_virtual_time
async def test_a_resident_is_signalled_once_its_withdrawal_has_spread(node, machine, role):
    node.control_plane.add_app("ingress", controller="DaemonSet", elsewhere=1)
    await begin_shutdown(node, machine if role == "agent" else as_server_with_an_agent(node, machine))
    stop, unready = ("stop", "k3s"), ("unready", "ingress")
    # The only server waits for kubelet to undo the first withdrawal.
    assert node.order(stop, unready) == ([stop, unready] if role == "agent" else [unready, unready, stop])
    assert told(node, "ingress") >= node.times("unready", "ingress")[-1] + SPREAD


@in_virtual_time
async def test_addresses(node, machine):
    node.control_plane.add_app("web", service={"is_announced_locally": True})
    node.control_plane.replacement_takes = 12
    add_svclb(node)
    await with_a_server(node)
    await begin_shutdown(node, machine)
    assert node.times("unready", "svclb") == pytest.approx([0, 10], abs=0.1)
    assert node.when("replaced", "web") <= node.when("excluded") < told(node, "web")


@in_virtual_time
async def test_short_toleration(node, machine):
    impatient = Toleration("node.kubernetes.io/not-ready", "NoExecute", None, 10)
    node.add_pod("resident", None, tolerations=[impatient], grace=100, exits_after=65)
    await begin_shutdown(node, machine)
    assert node.when("not ready") >= node.when("exited", "resident/main") and len(node.times("lease")) == 6


@pytest.mark.parametrize(
    "flaw",
    [
        {"cordoned": False},
        {"cordon_record": None},
        {"cordon_record": CordonRecord("other", "boot", True, True)},
        {"boot_id": "next"},
        {"name": "other"},
    ],
    ids=["not cordoned", "not fenced", "another shutdown", "another boot", "another node's pod"],
)
@in_virtual_time
async def test_the_server_checks_for_itself(node, flaw):
    node.control_plane.add_app("web")
    asking = {
        "cordoned": True,
        "cordon_record": CordonRecord("id", "boot", True, True),
        "request": HandOverRequest("id", 60, ["web"]),
    }
    node.update_node(**asking | flaw)
    await with_a_server(node)
    await asyncio.sleep(5)
    assert not node.times("orphaned")
    node.update_node(request=None, boot_id="boot", name="edge")
    await asyncio.sleep(1)
    node.update_node(**asking)
    await asyncio.sleep(1)
    assert node.times("orphaned")


@pytest.mark.parametrize("seed", range(40))
@in_virtual_time
async def test_no_orphan_outlives_it(node, machine, seed):
    """Whenever the node's daemon dies, and whenever the servers' daemons are restarted."""
    chance = random.Random(seed)
    node.control_plane.add_app("web")
    node.control_plane.replacement_takes = chance.choice([1, 8, NEVER])
    servers = [await with_a_server(node) for _ in range(2)]
    shutdown = begin_shutdown(node, machine)
    await asyncio.sleep(chance.uniform(0.01, 6))
    shutdown.cancel()
    await asyncio.sleep(0.1)
    sequel = chance.choice(["taken over", "power cut", "rebooted", "nothing"])
    if sequel == "taken over":
        await begin_shutdown(node, machine)
        assert len(node.times("orphaned")) == 1 and node.story("web") == ["signal", "exited"]
    node.update_node(is_unreachable=sequel == "power cut", boot_id="next" if sequel == "rebooted" else "boot")
    await asyncio.sleep(chance.uniform(0, 160))
    servers[0].cancel()
    await with_a_server(node)
    await asyncio.sleep(310)
    node.update_node(is_unreachable=False, ready=True, boot_id="last")
    node.update_pod("web", ready=True)
    await asyncio.sleep(5)
    assert not [pod for pod in node.objects.values() if pod.is_orphan and not pod.terminating]
    assert len(node.times("orphaned")) <= 2


@pytest.mark.parametrize("role", ["agent", "only server"])
@in_virtual_time
async def test_a_webhook_stays_even_if_the_services_cannot_be_listed(node, machine, role):
    node.control_plane.add_app("policy-webhook", has_own_account=True)
    node.webhooks["default/policy-webhook"] = True
    node.faults["proxy.services"] = fail(ApiRefusedError(403, "forbidden"))
    await begin_shutdown(node, as_only_server(node, machine) if role == "only server" else machine)
    assert not node.times("evict") and node.story("policy-webhook") == ["signal", "exited"]


@in_virtual_time
async def test_a_server_is_not_evicted_for_the_api_while_its_clients_are_unknown(node, machine):
    node.control_plane.add_app("db", controller="StatefulSet", has_own_account=True)
    node.faults["processes.sockets"] = fail(Error("it needs the module tcp_diag"))
    await begin_shutdown(node, as_only_server(node, machine))
    assert not node.times("evict") and node.story("db") == ["signal", "exited"]


@in_virtual_time
async def test_a_slow_hand_over_does_not_cost_a_client_its_server(node, machine):
    node.control_plane.add_app("app", exits_after=25)
    node.add_pod("db", "StatefulSet")
    node.connect("app", "db")
    node.control_plane.add_app("proxy", elsewhere=1, grace=60, priority=1)
    node.control_plane.replacement_takes = 40
    await with_a_server(node)
    await begin_shutdown(node, machine)
    assert node.when("exited", "app/main") <= told(node, "db")


@in_virtual_time
async def test_a_server_stays_ready_until_its_clients_here_have_gone(node, machine):
    node.control_plane.add_app("db", controller="StatefulSet")
    node.add_pod("app", "DaemonSet", exits_after=3)
    node.connect("app", "db")
    await begin_shutdown(node, machine)
    assert node.when("exited", "app/main") <= node.when("unready", "db") <= told(node, "db")


@in_virtual_time
async def test_waiting_for_a_replacement_takes_at_most_a_quarter_of_a_residents_time(node, machine):
    node.control_plane.add_app("web", controller="StatefulSet")
    node.add_pod("db", None, grace=1800, exits_after=90)
    node.control_plane.replacement_takes = 44
    await begin_shutdown(node, as_server_with_an_agent(node, machine))
    assert node.story("db") == ["signal", "exited"]


@in_virtual_time
async def test_a_grace_that_fits_survives_a_slow_hand_over_and_a_slow_kubelet(node, machine):
    node.control_plane.add_app("web", grace=100, exits_after=98)
    node.kubelet_lag, node.control_plane.replacement_takes = 2.5, 44
    await with_a_server(node)
    await begin_shutdown(node, machine)
    assert node.story("web") == ["signal", "exited"]


@in_virtual_time
async def test_dns_whose_replacement_is_late_outlives_the_residents(node, machine):
    node.control_plane.add_app("coredns", labels={"k8s-app": "kube-dns"}, priority=1)
    node.add_pod("resident", "DaemonSet")
    node.control_plane.replacement_takes = NEVER
    await with_a_server(node)
    report = await begin_shutdown(node, machine)
    assert node.when("exited", "resident/main") <= told(node, "coredns") and "coredns" in node.objects
    assert report.result is Result.UNCLEAN


@in_virtual_time
async def test_a_successor_takes_no_orphan_for_replaced(node, machine):
    node.control_plane.add_app("web")
    node.control_plane.replacement_takes = NEVER
    await with_a_server(node)
    first = begin_shutdown(node, machine)
    await asyncio.sleep(1)
    first.cancel()
    node.other_nodes[0] = replace(node.other_nodes[0], cordoned=True)
    report = await begin_shutdown(node, machine)
    assert not node.objects["web"].terminating and report.result is Result.UNCLEAN


@in_virtual_time
async def test_a_successors_request_lasts_as_long_as_the_first(node, machine):
    node.add_pod("app", grace=100, exits_after=90)
    node.control_plane.add_app("db", grace=10)
    node.connect("app", "db")
    await with_a_server(node)
    first = begin_shutdown(node, machine)
    await asyncio.sleep(78)
    first.cancel()
    await begin_shutdown(node, machine)
    assert not node.times("given back") and node.when("exited", "app/main") <= told(node, "db")
