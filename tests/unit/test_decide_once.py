"""`plan` and `check` say what a shutdown then does, since both go by the same facts and the same plan."""

import asyncio
import time
from dataclasses import replace
from pathlib import Path

import pytest

from k3s_shutdownd.cli.plan import _as_json
from k3s_shutdownd.core.config import Config, Switch
from k3s_shutdownd.core.errors import CriError, Error
from k3s_shutdownd.core.messages import ClusterShutdownStatus
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.placement import Affinity, Requirement
from k3s_shutdownd.core.pods import CRITICAL_PRIORITY
from k3s_shutdownd.core.report import Result, Topic, Trigger
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.plan.pod_plan import Action
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.run_files import keep_announcement
from tests.unit.cluster import SimulatedCluster
from tests.unit.fakes import as_only_server, as_server, begin_shutdown, dry_run_on, fail, start_server_daemon
from tests.unit.manifests import NOT_READY_FOR_300_S, claim, deploy
from tests.unit.simulation import NEVER, SPARE_NODE, outcomes
from tests.unit.virtual_time import in_virtual_time


def findings_on_budgets(dry_run):
    return [(each.level.value, each.message) for each in dry_run.findings if each.check == "budgets"]


def levels(dry_run):
    return [level for level, _ in findings_on_budgets(dry_run)]


def overridden(report):
    return set(outcomes(report, Topic.OVERRIDE))


def signalled(node, uid):
    return next(at for at, what, whom in node.history if whom == f"{uid}/main" and what.endswith("signal"))


@pytest.mark.parametrize("trigger", [Trigger.LOGIND, Trigger.DRAIN])
@in_virtual_time
async def test_the_budget_of_a_pinned_pod_is_overridden_on_the_record(tmp_path, trigger):
    cluster = SimulatedCluster(tmp_path, "server", "agent")
    (db,) = cluster.deploy("db", "agent", kind="StatefulSet", pinned_to="agent", min_available=1)
    await cluster.start()
    agent = cluster["agent"]
    assert levels(await dry_run_on(agent.machine)) == ["error"]
    report = await begin_shutdown(agent, agent.machine, trigger=trigger)
    assert overridden(report) == {db} and report.result is Result.UNCLEAN and agent.story(db) == ["signal", "exited"]


@in_virtual_time
async def test_a_pinned_pod_waits_for_its_budget(node, machine):
    node.add_pod("db", None)
    node.budgets["db"] = 12
    report = await begin_shutdown(node, machine)
    assert 12 <= node.when("stop", "k3s") < 13 and report.result is Result.CLEAN


@pytest.mark.parametrize("through_a_service", [True, False])
@pytest.mark.parametrize("volumes", [[], [claim("local-path")]], ids=["stateless", "local-path"])
@in_virtual_time
async def test_what_infrastructure_is_connected_to_outlives_it(node, machine, through_a_service, volumes):
    node.add_pod("writer", None, volume=True)
    node.add_pod("driver", "DaemonSet", shares_mounts=True, host_network=True, priority=CRITICAL_PRIORITY)
    deploy(node, "minio", *volumes, kind="StatefulSet")
    node.add_pod("index", "StatefulSet")
    node.connect("driver", "minio", through_a_service=through_a_service)
    node.connect("minio", "index")
    plan = (await dry_run_on(machine)).plan
    await begin_shutdown(node, machine)
    assert list(plan.seconds) == ["writer", "driver", "minio", "index"]
    expected = [("unmount", node.volume_of("writer"))]
    expected += [(what, f"{name}/main") for name in ("driver", "minio", "index") for what in ("signal", "exited")]
    assert node.order(*expected) == expected


@in_virtual_time
async def test_a_backend_whose_volume_the_driver_may_serve_outlives_only_the_workloads(node, machine):
    node.add_pod("writer", None, volume=True)
    node.add_pod("driver", "DaemonSet", shares_mounts=True)
    node.add_pod("files", ports=[2049])
    deploy(node, "minio", claim("block"), kind="StatefulSet", volume=True, exits_after=10)
    node.connect("driver", "minio")
    await begin_shutdown(node, machine)
    expected = [("unmount", node.volume_of("writer")), ("signal", "minio/main")]
    expected += [("unmount", node.volume_of("minio")), ("signal", "files/main"), ("signal", "driver/main")]
    assert node.order(*expected) == expected


@pytest.mark.parametrize(("through_a_service", "is_evicted"), [(True, False), (False, True)])
@in_virtual_time
async def test_a_proxy_of_the_network_keeps_only_what_it_needs(node, machine, through_a_service, is_evicted):
    node.add_pod("envoy", "DaemonSet", labels={"k8s-app": "cilium-envoy"})
    node.add_pod("web")
    node.connect("envoy", "web", through_a_service=through_a_service)
    await begin_shutdown(node, machine)
    assert bool(node.times("evict", "web")) is is_evicted
    assert is_evicted or node.when("exited", "envoy/main") <= node.when("signal", "web/main")


@in_virtual_time
async def test_reboot_defers_not_ready_only_if_the_plan_does(node, machine):
    deploy(node, "logs", NOT_READY_FOR_300_S, kind="StatefulSet", exits_after=10)
    assert not (await dry_run_on(machine)).plan.defer_not_ready.applies
    report = await begin_shutdown(node, machine, trigger=Trigger.DRAIN, patience=3600)
    assert "deferNotReady" not in outcomes(report, Topic.NOTE)
    # The strict drain may last longer than the pod tolerates, so it comes after that.
    assert node.when("exited", "logs/main") <= node.when("not ready") <= node.when("stop", "k3s")


@in_virtual_time
async def test_a_client_and_its_dependency_with_long_graces_both_stay_up(tmp_path):
    cluster = SimulatedCluster(tmp_path, "server", "agent")
    client, dependency = (cluster.deploy(name, "agent", starts_in=10, options={"grace": 60})[0] for name in "ab")
    cluster["agent"].connect(client, dependency)
    await cluster.start()
    impacts = (await dry_run_on(cluster["agent"].machine)).plan.service_impacts
    report = await cluster["agent"].power_off()
    assert [each.stays_up for each in impacts] == [True, True] and impacts[0].reason.endswith("for 15 s at most")
    assert cluster.fewest_serving == {"a": 1, "b": 1} and report.result is Result.CLEAN
    assert cluster["agent"].when("exited", f"{client}/main") <= signalled(cluster["agent"], dependency)


@in_virtual_time
async def test_a_wait_that_would_cost_a_client_its_database_is_cut_and_the_plan_says_so(tmp_path):
    cluster = SimulatedCluster(tmp_path, "server", "agent")
    (client,) = cluster.deploy("app", "agent", starts_in=10, options={"grace": 60})
    (database,) = cluster.deploy("db", "agent", kind="StatefulSet", options={"grace": 60})
    cluster["agent"].connect(client, database)
    await cluster.start()
    impact, _ = (await dry_run_on(cluster["agent"].machine)).plan.service_impacts
    await cluster["agent"].power_off()
    assert not impact.stays_up and "only 4 s" in impact.reason
    assert 4 <= signalled(cluster["agent"], client) < 6


@in_virtual_time
async def test_a_recreate_replica_with_a_budget_that_spares_none(tmp_path):
    cluster = SimulatedCluster(tmp_path, "server", "agent")
    (app,) = cluster.deploy("app", "agent", surge=False, min_available=1)
    await cluster.start()
    agent = cluster["agent"]
    assert levels(await dry_run_on(agent.machine)) == ["error"]
    with pytest.raises(Error, match=f"^default/{app}"):
        await agent.run_reboot(timeout=5)
    assert not agent.times("cordoned") and overridden(await agent.power_off()) == {app}


@pytest.mark.parametrize("patience", [0, 100], ids=["power-off", "reboot"])
@pytest.mark.parametrize(("budget", "method"), [(0, "evict"), (NEVER, "in place")])
@in_virtual_time
async def test_a_pod_in_which_nothing_runs_is_listed_and_no_budget_is_overridden_for_it(
    node, machine, patience, budget, method
):
    node.add_pod("crashing", ready=False)
    node.end(node.programs["crashing/main"], 1)
    node.budgets["crashing"] = budget
    dry_run = await dry_run_on(machine)
    report = await begin_shutdown(node, machine, patience=patience)
    (listed,) = _as_json(dry_run)["pods"]
    assert (listed["name"], listed["tier"], listed["method"], levels(dry_run)) == ("crashing", 0, method, ["ok"])
    assert bool(node.times("evict")) is (method == "evict") and report.result is Result.CLEAN and node.elapsed < 5


@in_virtual_time
async def test_the_only_server_overrides_the_budget_of_a_pod_that_needs_the_api_on_the_record(tmp_path):
    cluster = SimulatedCluster(tmp_path, "server", "agent")
    own_account = {"has_own_account": True}
    (operator,) = cluster.deploy("operator", "server", pinned_to="server", min_available=1, options=own_account)
    await cluster.start()
    assert levels(await dry_run_on(cluster.server.machine)) == ["error"]
    report = await cluster.server.power_off()
    assert overridden(report) == {operator} and cluster.server.times("delete", operator)


@pytest.mark.parametrize("patience", [0, 100], ids=["power-off", "reboot"])
@in_virtual_time
async def test_no_budget_holds_the_only_node_even_if_its_pods_are_evicted(node, machine, patience):
    node.add_pod("db", "StatefulSet")
    node.budgets["db"], machine, config = NEVER, as_only_server(node, machine), Config(stop_in_place=Switch.NEVER)
    ((level, message),) = findings_on_budgets(await dry_run_on(machine, config))
    report = await begin_shutdown(node, machine, config, patience=patience)
    assert level == "warning" and "stops whatever its PDB says" in message
    assert report.result is Result.CLEAN and node.when("delete", "db") < 1


def announced_on_its_node(node, machine):
    node.other_nodes.append(Node("third", ready=True, cluster_shutdown=ClusterShutdownStatus(time.time())))


def announced_before_the_api_went(node, machine):
    keep_announcement(machine.paths, "third", now() + 60)


def silent_external_runtime(node, machine):
    machine.installation = replace(machine.installation, cri_socket=Path("/run/crio/crio.sock"))
    node.faults["cri.pods"] = fail(CriError("no answer"))


@pytest.mark.parametrize("cause", [announced_on_its_node, announced_before_the_api_went, silent_external_runtime])
@in_virtual_time
async def test_the_plan_knows_when_no_pod_will_move(node, machine, cause):
    node.add_pod("web")
    cause(node, machine)
    dry_run = await dry_run_on(machine)
    await begin_shutdown(node, machine)
    assert dry_run.plan.pod_plans["web"].action is Action.STAY and dry_run.caveats and not node.times("evict")


@in_virtual_time
async def test_one_of_three_servers_that_has_stored_nothing(node, machine):
    node.add_pod("operator", has_own_account=True, affinities=[Affinity(((Requirement(None, "In", ("edge",)),),))])
    node.api_servers, machine = ["one", "two", "three"], as_server(node, machine)
    plan = (await dry_run_on(machine)).plan
    await begin_shutdown(node, machine)
    assert plan.pod_plans["operator"].action is Action.STAY and "operator" in node.objects and not node.times("evict")


@pytest.mark.parametrize(("limit", "method"), [(5, "in place"), (150, "evict")])
@in_virtual_time
async def test_observe_only_records_what_its_deadline_allows(node, machine, limit, method):
    node.add_pod("web")
    observed = await begin_shutdown(node, machine, Config(observe_only=True), limit=limit)
    Checkpoint(machine.paths).discard()
    await begin_shutdown(node, machine, limit=limit)
    assert observed.about(Topic.POD)[0].detail.endswith(method) and bool(node.times("evict")) is (method == "evict")


@in_virtual_time
async def test_a_malformed_annotation_is_named_once_and_stops_nothing(node, machine):
    node.add_pod("web", exits_after=25)
    node.other_nodes = [replace(SPARE_NODE, unreadable=["k3s-shutdownd/offer"])]
    dry_run = await dry_run_on(machine)
    report = await begin_shutdown(node, machine)
    complaint = node.other_nodes[0].complaint
    assert dry_run.caveats == [complaint] and [each.level for each in dry_run.findings if each.message == complaint]
    assert [note.detail for note in report.about(Topic.NOTE)].count(complaint) == 1 and node.times("evict", "web")


@in_virtual_time
async def test_the_budget_of_a_daemon_set_s_pod_counts_if_it_is_annotated_to_move(node, machine):
    node.add_pod("agent", "DaemonSet", requested_class="movable")
    node.budgets["agent"] = NEVER
    assert levels(await dry_run_on(machine)) == ["error"]
    assert overridden(await begin_shutdown(node, machine)) == {"agent"}


@in_virtual_time
async def test_a_budget_that_is_slow_to_answer_is_taken_to_refuse(node, machine):
    node.control_plane.add_app("web", elsewhere=1)
    node.faults["api.evict"] = lambda: asyncio.sleep(4)
    start_server_daemon(node)
    await asyncio.sleep(0.01)
    plan = (await dry_run_on(machine)).plan
    await begin_shutdown(node, machine)
    assert plan.pod_plans["web"].action is Action.HAND_OVER and node.times("orphaned", "web")


@in_virtual_time
async def test_a_slow_runtime_is_not_taken_for_a_dead_api(node, machine):
    node.add_pod("web", grace=5)
    delays = [6]
    node.faults = {"api": lambda: asyncio.sleep(0.05), "cri.pods": lambda: asyncio.sleep(delays.pop() if delays else 0)}
    report = await begin_shutdown(node, machine, limit=30)
    assert node.times("evict", "web") and report.result is Result.CLEAN
