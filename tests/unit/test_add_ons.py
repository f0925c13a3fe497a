"""Beside what people run on top of k3s, and with k3s's own ways of stopping."""

import asyncio
from dataclasses import replace

import pytest

from k3s_shutdownd.core.errors import ApiRefusedError, CsiError
from k3s_shutdownd.core.mounts import Mount
from k3s_shutdownd.core.nodes import CONTROL_PLANE_LABEL, TUNNEL_LABEL, Node
from k3s_shutdownd.core.placement import Affinity, ClaimedVolume, Requirement
from k3s_shutdownd.core.pods import CRITICAL_PRIORITY, PodVolume, VolumeKind
from k3s_shutdownd.core.report import CALLED_OFF, Outcome, Result, Topic, Trigger
from k3s_shutdownd.core.services import Endpoint, Service
from k3s_shutdownd.k3s.releases import runs_on_after_term
from k3s_shutdownd.plan.pod_plan import Action
from tests.unit.fakes import as_only_server, as_server, begin_shutdown, dry_run_on, fail
from tests.unit.simulation import KUBELET_ROOT, LONGHORN, NEVER, SPARE_NODE, outcomes
from tests.unit.virtual_time import in_virtual_time

ONLY_HERE = [Affinity(((Requirement(None, "In", ("edge",)),),))]
OPENEBS = "zfs.csi.openebs.io"
THREE_SERVERS = ["one", "two", "three"]


def later(seconds, action, *arguments):
    asyncio.get_running_loop().call_later(seconds, action, *arguments)


def longhorn(node, *, shares=False):
    node.add_pod("engines", "InstanceManager", labels=LONGHORN, names_node=True)
    if shares:
        labels = {"longhorn.io/component": "share-manager", "longhorn.io/share-manager": "shared"}
        node.add_pod("share", "ShareManager", labels=labels)


def user(node, name, controller, volume, **options):
    node.claims[f"default/{volume}"] = ClaimedVolume(
        attaches_to_one_node=volume != "shared",
        driver="driver.longhorn.io",
        handle=volume,
        names=frozenset({f"pv-{volume}"}),
    )
    node.add_pod(name, controller, volumes=[PodVolume("data", VolumeKind.CLAIM, f"default/{volume}")], **options)


@in_virtual_time
async def test_a_share_is_evicted_once_its_user_has_gone_and_its_mount_too(node, machine):
    longhorn(node, shares=True)
    user(node, "app", "StatefulSet", "shared", exits_after=3, priority=CRITICAL_PRIORITY)
    node.mounts.append(
        Mount(9, 1, "0:9", "/", f"{KUBELET_ROOT}/pods/app/volumes/kubernetes.io~csi/pv-shared/mount", "nfs")
    )
    later(6, lambda: node.mounts.pop())
    assert "after default/app, which mounts its volume" in (await dry_run_on(machine)).plan.pod_plans["share"].reason
    report = await begin_shutdown(node, machine)
    assert 5.5 < node.when("evict", "share") < 6.5 and report.result is Result.CLEAN


@in_virtual_time
async def test_a_share_whose_volume_stays_mounted_stops_after_our_own_unmount(node, machine):
    longhorn(node, shares=True)
    user(node, "app", "StatefulSet", "shared")
    path = f"{KUBELET_ROOT}/pods/app/volumes/kubernetes.io~csi/pv-shared/mount"
    node.mounts.append(Mount(9, 1, "0:9", "/", path, "nfs"))
    await begin_shutdown(node, machine)
    expected = [("unmount", path), ("signal", "share/main")]
    assert node.order(*expected, ("evict", "share")) == expected


@in_virtual_time
async def test_a_share_whose_user_stays_is_deleted_after_both_have_stopped(node, machine):
    longhorn(node, shares=True)
    user(node, "app", "DaemonSet", "shared")
    await begin_shutdown(node, machine)
    expected = [("exited", "app/main"), ("signal", "share/main"), ("exited", "share/main"), ("drop", "share")]
    assert node.order(*expected) == expected


@pytest.mark.parametrize("why", ["no other node", "annotated", "only server"])
@in_virtual_time
async def test_a_share_that_nothing_would_replace_stays(node, machine, why):
    longhorn(node, shares=True)
    if why == "no other node":
        node.other_nodes = [replace(SPARE_NODE, cordoned=True)]
    elif why == "annotated":
        node.update_pod("share", safe_to_evict=False)
    else:
        user(node, "app", "DaemonSet", "shared")
        machine = as_server(node, machine)
    assert (await dry_run_on(machine)).plan.pod_plans["share"].action is Action.STAY


@pytest.mark.parametrize(
    ("has_longhorn", "others", "action"),
    [(True, [SPARE_NODE], Action.REPLACE_AT_BOOT), (False, [SPARE_NODE], Action.STAY), (True, [], Action.STAY)],
)
@in_virtual_time
async def test_a_pinned_pod_is_evicted_only_if_that_lets_longhorn_answer(node, machine, has_longhorn, others, action):
    node.other_nodes = others
    user(node, "app", "StatefulSet", "disk", affinities=ONLY_HERE, priority=1000)
    node.add_pod("shipper", "DaemonSet")
    if has_longhorn:
        longhorn(node)
    assert (await dry_run_on(machine)).plan.pod_plans["app"].action is action


@in_virtual_time
async def test_a_refusal_that_we_cause_is_neither_waited_for_nor_overridden(node, machine):
    longhorn(node)
    user(node, "app", "DaemonSet", "disk")
    node.budgets["engines"] = NEVER
    (finding,) = [each for each in (await dry_run_on(machine)).findings if each.check == "budgets"]
    report = await begin_shutdown(node, machine)
    assert finding.holds_reboot and "default/app would stop in place" in finding.message
    assert report.result is Result.CLEAN and node.elapsed < 4
    assert "last healthy replica" in report.note("default/engines").detail


@in_virtual_time
async def test_the_sandbox_of_a_share_that_has_gone_holds_nothing(node, machine):
    longhorn(node, shares=True)
    node.end(node.programs["share/main"])
    node.sandboxes["share"] = replace(node.sandboxes["share"], object_uid=None)
    del node.objects["share"]
    assert (await dry_run_on(machine)).plan.pod_plans["engines"].doubt == ""


@pytest.mark.parametrize(("controller", "cause"), [("DaemonSet", "nothing tells"), ("StatefulSet", "refuses")])
@in_virtual_time
async def test_reboot_does_not_go_without_longhorn_s_consent(node, machine, controller, cause):
    longhorn(node)
    user(node, "app", controller, "disk")
    node.budgets["engines"] = NEVER
    report = await begin_shutdown(node, machine, trigger=Trigger.DRAIN, patience=100)
    assert cause in report.note(CALLED_OFF).detail and node.story("engines") == []


@pytest.mark.parametrize("affinities", [ONLY_HERE, []], ids=["stays", "moves"])
@pytest.mark.parametrize("patience", [0, 100], ids=["power-off", "reboot"])
@in_virtual_time
async def test_a_primary_is_signalled_only_when_its_switchover_has_ended(node, machine, patience, affinities):
    def label(role):
        node.update_pod("db", labels={"cnpg.io/instanceRole": role})

    node.add_pod("db", "Cluster", affinities=affinities, grace=1800)
    node.budgets["db"] = 3
    for at, role in ((0, "primary"), (2.9, "unhealthy"), (8, "replica")):
        later(at, label, role)
    trigger = Trigger.DRAIN if patience else Trigger.LOGIND
    report = await begin_shutdown(node, machine, trigger=trigger, patience=patience)
    assert 9 < node.when("exited", "db/main") - 1 < 11.5 and report.result is Result.CLEAN


@pytest.mark.parametrize(("servers", "is_first"), [(THREE_SERVERS, True), (["one"], False), (None, False)])
@in_virtual_time
async def test_kube_vip_lets_go_before_k3s_only_where_another_server_can_take_over(node, machine, servers, is_first):
    node.add_pod("vip", "DaemonSet", container_names=["kube-vip"], host_network=True, priority=CRITICAL_PRIORITY)
    node.add_pod("app", "DaemonSet")
    node.api_servers = servers or THREE_SERVERS
    report = await begin_shutdown(node, as_server(node, machine) if servers else machine)
    vip, rest = [("signal", "vip/main"), ("exited", "vip/main")], [("stop", "k3s"), ("exited", "app/main")]
    assert node.order(*vip, *rest) == ([*vip, *rest] if is_first else [*rest, *vip])
    assert report.result is Result.CLEAN and outcomes(report)["vip"] is Outcome.STOPPED


@pytest.mark.parametrize(
    ("driver", "is_only_server", "result"),
    [(OPENEBS, True, Result.CLEAN), (OPENEBS, False, Result.UNCLEAN), ("driver", True, Result.UNCLEAN)],
)
@in_virtual_time
async def test_a_driver_that_needs_the_api_and_fails_without_it_costs_a_note(
    node, machine, driver, is_only_server, result
):
    node.csi_driver = driver
    node.add_pod("db", None, csi=True)
    node.faults["csi.release"] = fail(CsiError("can't get the volume's object"))
    report = await begin_shutdown(node, as_only_server(node, machine) if is_only_server else machine)
    assert report.result is result and node.times("unmount", node.volume_of("db"))


@pytest.mark.parametrize(
    ("proxy", "elsewhere", "is_cut_off"), [("flannel", 0, True), ("cilium", 0, False), ("cilium", 1, True)]
)
@in_virtual_time
async def test_under_a_proxy_that_outlives_k3s_a_pod_without_a_standby_stays_ready(
    node, machine, proxy, elsewhere, is_cut_off
):
    node.add_pod("proxy", "DaemonSet", labels={"k8s-app": proxy})
    node.control_plane.add_app("store", controller="DaemonSet", elsewhere=elsewhere)
    await begin_shutdown(node, machine)
    assert (node.times("unready", "store")[0] < node.when("exited", "store/main")) is is_cut_off


@pytest.mark.parametrize("has_tunnel", [True, False])
@in_virtual_time
async def test_behind_the_tunnel_deletions_come_before_k3s_stops(node, machine, has_tunnel):
    node.update_node(labels={TUNNEL_LABEL: "true"} if has_tunnel else {})
    node.add_pod("db", "StatefulSet")
    await begin_shutdown(node, machine)
    events = [("drop", "db"), ("stop", "k3s")]
    assert node.order(*events) == (events if has_tunnel else events[::-1])


@pytest.mark.parametrize("has_peers", [True, False])
@in_virtual_time
async def test_servers_that_cannot_be_listed_are_counted_by_their_nodes_and_that_is_said(node, machine, has_peers):
    node.other_nodes = [Node("spare", ready=True, labels={CONTROL_PLANE_LABEL: "true"} if has_peers else {})]
    node.faults["proxy.api_servers"] = fail(ApiRefusedError(403, "forbidden"))
    dry_run = await dry_run_on(as_server(node, machine))
    assert dry_run.plan.facts.is_only_server is not has_peers
    assert "the API servers are unknown (forbidden)" in dry_run.caveats
    assert [each.level.value for each in dry_run.findings if each.check == "quorum"] == ["warning"]


@pytest.mark.parametrize(
    ("version", "runs_on"),
    [
        *((version, False) for version in ("", "v1.30.14+k3s2", "v1.31.13+k3s1", "v1.33.5+k3s1", "v1.34.1+k3s1")),
        *((version, True) for version in ("v1.31.14+k3s1", "v1.32.10+k3s1", "v1.34.2-rc1+k3s1", "v1.35.0+k3s1")),
    ],
)
def test_which_releases_run_on(version, runs_on):
    assert runs_on_after_term(version) is runs_on


@pytest.mark.parametrize(
    ("version", "exits_after", "killed_at"),
    [("v1.33.5+k3s1", 2, [0]), ("v1.33.6+k3s1", 2, []), ("v1.33.6+k3s1", 9, [4])],
)
@in_virtual_time
async def test_k3s_is_killed_for_wireguard_only_where_flannel_would_be_told(
    node, machine, version, exits_after, killed_at
):
    node.update_node(kubelet_version=version)
    node.k3s.exits_after = exits_after
    await begin_shutdown(node, replace(machine, has_wireguard=lambda: True))
    assert [round(at) for at in node.times("killed", "k3s")] == killed_at


@in_virtual_time
async def test_while_k3s_runs_on_the_runtime_is_paused_and_a_pod_is_kept_out_of_its_service(node, machine):
    node.control_plane.add_app("web", controller="DaemonSet", elsewhere=1)
    node.k3s.exits_after = 3
    later(12, lambda: node.update_pod("web", ready=True))
    await begin_shutdown(node, as_server(node, machine))
    assert node.when("paused", "containerd") == node.when("stop", "k3s")
    assert [round(at) for at in node.times("unready", "web")] == [0, 10, 12]


@in_virtual_time
async def test_kube_vip_stops_last_when_every_node_is_going(node, machine):
    node.add_pod("vip", "DaemonSet", container_names=["kube-vip"])
    node.api_servers = THREE_SERVERS
    plan = (await dry_run_on(as_server(node, machine), whole_cluster=True)).plan
    assert plan.pod_plans["vip"].classification.pod_class.value == "infrastructure"


@in_virtual_time
async def test_an_evicted_pod_s_object_goes_while_the_next_tier_stops(node, machine):
    node.add_pod("db", "StatefulSet")
    node.add_pod("slow", "StatefulSet", priority=1000, exits_after=10)
    await begin_shutdown(node, machine)
    assert 0 < node.when("drop", "db") - node.when("exited", "db/main") <= 1.1


@in_virtual_time
async def test_a_pod_serves_until_the_last_of_many_slices_has_dropped_it(node, machine):
    def drop(index):
        node.services[index] = replace(node.services[index], endpoints=[elsewhere])
        node.update_node()

    node.control_plane.add_app("web", controller="DaemonSet", service=None)
    here, elsewhere = Endpoint("web", "edge"), Endpoint("twin", "spare")
    node.services = [Service("default", f"web{n}", {"app": "web"}, endpoints=[here, elsewhere]) for n in range(20)]
    for index in range(20):
        later(1 + index / 4, drop, index)
    report = await begin_shutdown(node, machine)
    assert node.when("signal", "web/main") == pytest.approx(5.75 + 3, abs=0.2) and not report.about(Topic.OVERRIDE)
