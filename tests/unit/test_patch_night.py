"""`reboot` from its gates until its pods are back, on simulated nodes that each run the real daemon."""

import asyncio
import fcntl
import json
import os
import time

import pytest

from k3s_shutdownd.core.config import Config, Hook
from k3s_shutdownd.core.errors import Error, NotAFailureError
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.report import CALLED_OFF, GAVE_UP, Result, Topic, Trigger
from k3s_shutdownd.host.logind import Lock
from k3s_shutdownd.host.updates import needs_restarting
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.kube.nodes import node_from_api
from k3s_shutdownd.kube.objects import budget_from_api
from k3s_shutdownd.reboot.ending import record_failure
from k3s_shutdownd.reboot.gates import NoRebootRequiredError
from k3s_shutdownd.store.reports import Reports
from tests.unit.cluster import BOOT_TAKES, SimulatedCluster
from tests.unit.fakes import begin_shutdown, dry_run_on
from tests.unit.simulation import NEVER, outcomes
from tests.unit.test_live_view import JOINING, after
from tests.unit.virtual_time import in_virtual_time

STAYS = {"kind": "StatefulSet", "options": {"requested_class": "resident"}}


async def started(tmp_path, *deployments, names=("server", "a", "b"), **settings):
    """Each deployment is a name, its nodes and its options."""
    cluster = SimulatedCluster(tmp_path, *names, config=Config(**settings))
    for name, nodes, options in deployments:
        cluster.deploy(name, *nodes, **options)
    await cluster.start()
    return cluster


def begin(member, **options):
    return asyncio.ensure_future(member.run_reboot(**options))


async def order_of_reboots(cluster, **delays):
    """Each node begins its `reboot` after that many seconds."""
    order = []

    async def reboot(name, delay):
        await asyncio.sleep(delay)
        await cluster[name].run_reboot()
        order.append(name)

    await asyncio.gather(*(reboot(name, delay) for name, delay in delays.items()))
    return order


@pytest.mark.parametrize("options", [STAYS, {"kind": "StatefulSet", "has_service": False}], ids=["stays", "moves"])
@in_virtual_time
async def test_the_next_node_waits_until_the_pods_are_ready_again(tmp_path, options):
    cluster = await started(tmp_path, ("db", "ab", options | {"starts_in": 90}))
    await asyncio.gather(cluster["a"].run_reboot(), cluster["b"].run_reboot())
    assert cluster.fewest_serving["db"] == 1


@in_virtual_time
async def test_a_pod_that_does_not_recover_stops_the_queue_and_is_named(tmp_path):
    cluster = await started(tmp_path, ("db", "a", STAYS), after_return=(Hook("tell", ("tell", "0")),))
    a, cluster.workloads["db"].starts_in = cluster["a"], 400
    await a.run_reboot()
    with pytest.raises(Error, match="a is still recovering: default/db-0 isn't ready"):
        await cluster["b"].run_reboot(timeout=200)
    assert [reason for reason, _ in a.events].count("PodsNotRecovered") == 1 and not a.hook_environments
    assert (a.status.not_recovered, cluster["b"].status.reboot_lock) == (["default/db"], "a")
    with pytest.raises(Error, match="this node isn't back"):
        await a.run_reboot(timeout=5)
    assert a.object.holds_reboot_lock

    await cluster["b"].run_reboot()
    assert [each["SHUTDOWN_RESULT"] for each in a.hook_environments] == ["clean"] and not a.status.not_recovered


@pytest.mark.parametrize("mishap", ["was broken before", "is deleted meanwhile"])
@in_virtual_time
async def test_a_pod_holds_nothing_that(tmp_path, mishap):
    cluster = await started(tmp_path, ("db", "a", STAYS))
    a, cluster.workloads["db"].starts_in = cluster["a"], 3000
    if mishap == "was broken before":
        a.stop_serving("db-0")
    await a.run_reboot()
    if mishap == "is deleted meanwhile":
        after(BOOT_TAKES + 10, setattr, cluster.workloads["db"], "replicas", 0)
        after(BOOT_TAKES + 10.001, a.delete, "db-0", 0)
    await cluster["b"].run_reboot(timeout=BOOT_TAKES + (70 if "deleted" in mishap else 10))
    assert cluster["b"].times("reboot")


@in_virtual_time
async def test_a_replacement_that_is_created_late_is_waited_for(tmp_path):
    cluster = await started(tmp_path, ("db", "ab", {"kind": "StatefulSet", "starts_in": 30}))
    cluster.workloads["db"].pinned_to = "no node, for a time"
    after(BOOT_TAKES + 30, setattr, cluster.workloads["db"], "pinned_to", None)
    await asyncio.gather(cluster["a"].run_reboot(), cluster["b"].run_reboot())
    assert cluster.fewest_serving["db"] == 1


@in_virtual_time
async def test_a_reboot_that_is_cancelled_keeps_the_lock_until_the_pods_that_it_stopped_are_back(tmp_path):
    slow = STAYS | {"starts_in": 40, "options": STAYS["options"] | {"exits_after": 10}}
    cluster = await started(tmp_path, ("db", "ab", slow))
    cancelled = begin(cluster["a"])
    after(5, lambda: cluster["a"].interruption.set_result("cancelled"))
    after(16, lambda: (cluster["a"].end(cluster["a"].k3s, 0), cluster["a"].start_k3s("k3s")))  # It restarts the pod.
    await asyncio.sleep(1)
    await cluster["b"].run_reboot(timeout=120)
    assert isinstance(cancelled.exception(), NotAFailureError) and cluster.fewest_serving["db"] == 1


@in_virtual_time
async def test_an_outage_lasts_until_the_service_has_a_ready_endpoint_again(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", asyncio.get_running_loop().time)
    cluster = await started(tmp_path, ("db", "a", STAYS | {"starts_in": 30}))
    await cluster["a"].run_reboot()
    await asyncio.sleep(100)
    outage = cluster["a"].last_report.note("Outage of default/db")
    assert outage.duration == pytest.approx(BOOT_TAKES + 32, abs=2) and not outage.facts
    assert cluster["a"].last_report.result is Result.CLEAN and cluster["a"].last_report.duration < 5


@in_virtual_time
async def test_no_turn_begins_until_the_clients_of_the_api_have_recovered(tmp_path):
    cluster = await started(tmp_path)
    await cluster.server.run_reboot()
    began = now()
    await cluster["a"].run_reboot()
    assert BOOT_TAKES + 120 < now() - began < BOOT_TAKES + 140


@in_virtual_time
async def test_agents_go_before_the_server_and_in_the_order_of_their_waiting(tmp_path):
    cluster = await started(tmp_path, names=("server", "a", "b", "c"))
    assert await order_of_reboots(cluster, server=0, c=2, b=4, a=6) == ["c", "b", "a", "server"]


@pytest.mark.parametrize(
    ("nodes", "options", "expected"),
    [
        ("a", {"kind": "StatefulSet"}, ["b", "server", "a"]),
        ("ab", {"kind": "StatefulSet"}, ["a", "b", "server"]),
        ("a", STAYS, ["a", "b", "server"]),
        ("a", {}, ["a", "b", "server"]),
    ],
    ids=["is down while it moves", "has another replica", "stays", "is handed over"],
)
@in_virtual_time
async def test_a_node_goes_last_if_a_pod_there(tmp_path, nodes, options, expected):
    cluster = await started(tmp_path, ("db", nodes, options))
    assert await order_of_reboots(cluster, a=0, b=2, server=3) == expected


@in_virtual_time
async def test_every_node_has_its_turn_although_each_would_go_last(tmp_path):
    names = ("server", "a", "b")
    cluster = await started(tmp_path, *((f"db-of-{name}", [name], {"kind": "StatefulSet"}) for name in names))
    await asyncio.gather(*(cluster[name].run_reboot() for name in names))
    assert [cluster[name].times("reboot") != [] for name in names] == [True] * 3


@pytest.mark.parametrize("options", [{"kind": "StatefulSet"}, STAYS], ids=["evicted", "in place"])
@in_virtual_time
async def test_a_pod_gets_its_whole_grace(tmp_path, options):
    slow = options | {"options": options.get("options", {}) | {"grace": 200, "exits_after": 190}}
    cluster = await started(tmp_path, ("db", "a", slow))
    await cluster["a"].run_reboot(timeout=400, drain_timeout=60)
    assert cluster["a"].story("db-0") == ["signal", "exited"] and cluster["a"].last_report.result is Result.CLEAN


@in_virtual_time
async def test_a_power_off_in_a_long_grace_keeps_its_own_deadline(tmp_path):
    slow = STAYS | {"options": STAYS["options"] | {"grace": 1200, "exits_after": NEVER}}
    cluster = await started(tmp_path, ("db", "a", slow))
    rebooting = begin(cluster["a"])
    await asyncio.sleep(20)
    cluster["a"].logind.announce(preparing=True)
    await asyncio.sleep(150)
    assert rebooting.done() and cluster["a"].story("db-0") == ["signal", "killed"]


@in_virtual_time
async def test_the_timeout_holds_and_costs_no_pod_its_grace(tmp_path):
    cluster = await started(tmp_path, ("db", "a", {"kind": "StatefulSet", "options": {"grace": 90, "exits_after": 80}}))
    began = now()
    with pytest.raises(Error, match="time ran out in the drain: waiting for default/db-0 to exit"):
        await cluster["a"].run_reboot(timeout=25)
    assert now() - began < 28
    await asyncio.sleep(100)
    assert cluster["a"].story("db-0") == ["signal", "exited"] and not cluster["a"].object.cordoned


@pytest.mark.parametrize(("needed", "goes"), [(2, False), (1, True)])
@in_virtual_time
async def test_pods_that_cannot_leave_count_against_their_budget_together(tmp_path, needed, goes):
    cluster = await started(tmp_path, ("db", "aab", STAYS | {"min_available": needed}))
    rebooting = begin(cluster["a"], timeout=30)
    await asyncio.wait([rebooting])
    assert goes or "default/db lets 1 pod go, and 2 would stop together" in str(rebooting.exception())
    assert bool(cluster["a"].times("reboot")) is goes and cluster.fewest_serving["db"] >= needed


@in_virtual_time
async def test_a_power_off_records_the_pod_that_is_one_too_many_for_its_budget(tmp_path):
    cluster = await started(tmp_path, ("db", "aab", STAYS | {"min_available": 2}))
    assert list(outcomes(await cluster["a"].power_off(), Topic.OVERRIDE)) == ["db-1"]


@in_virtual_time
async def test_without_a_server_s_word_reboot_does_not_stop_siblings_together(node, machine):
    node.control_plane.add_app("db", 2, "StatefulSet", requested_class="resident")
    assert [each.check for each in (await dry_run_on(machine)).findings if each.holds_reboot] == ["budgets"]
    assert (await begin_shutdown(node, machine, patience=20)).result is Result.CALLED_OFF and not node.story("db")


def test_which_budgets_a_server_lists():
    def listed(allowed, selector):
        status = {"disruptionsAllowed": allowed, "currentHealthy": 3}
        return budget_from_api({"metadata": {"namespace": "a", "name": "b"}, "spec": selector, "status": status})

    expression = {"key": "tier", "operator": "NotIn", "values": ["cache"]}
    budget = listed(1, {"selector": {"matchLabels": {"app": "db"}, "matchExpressions": [expression]}})
    labels = {"app": "db"}, {"app": "db", "tier": "cache"}, {}
    assert [budget.selects(Pod("", "a", "", labels=each)) for each in labels] == [True, False, False]
    assert (
        listed(0, {"selector": {}}).selects(Pod("", "a", "")) and not listed(3, {"selector": {}}) and not listed(1, {})
    )


@in_virtual_time
async def test_every_consent_must_hold_as_the_first_pod_stops_in_place(node, machine):
    for name in ("db", "other"):
        node.add_pod(name, requested_class="resident")
    node.budgets["other"] = 30
    after(20, node.budgets.update, db=60)
    await begin_shutdown(node, machine, patience=100)
    assert 60 < node.when("signal", "db/main") < 65 and node.times("not ready")[0] >= 60


@in_virtual_time
async def test_a_block_lock_that_comes_in_mid_drain_keeps_the_pods_running(tmp_path):
    slow = {"kind": "StatefulSet", "options": {"exits_after": 10}}
    cluster = await started(tmp_path, ("db", "a", STAYS), ("slow", "a", slow))
    after(JOINING + 5, cluster["a"].inhibitors.append, Lock("apt", "block", 7))
    after(JOINING + 50, cluster["a"].inhibitors.clear)
    await cluster["a"].run_reboot()
    assert cluster["a"].when("signal", "db-0/main") > 48


@in_virtual_time
async def test_the_deletion_of_a_storage_pod_is_no_consent(node, machine):
    node.add_pod("osd", labels={"app": "rook-ceph-osd"}, exits_after=10)
    node.add_pod("db", requested_class="resident")
    node.budgets["osd"] = 20
    after(20, node.delete, "osd", 30)
    report = await begin_shutdown(node, machine, patience=100)
    assert "default/osd was deleted" in report.note(CALLED_OFF).detail and not node.story("db")


@pytest.mark.parametrize(
    ("options", "is_awaited"),
    [
        ({"controller": "Job", "runs_to_completion": True}, True),
        ({"controller": None, "runs_to_completion": True, "safe_to_evict": False}, True),
        ({"controller": None, "has_deadline": True, "do_not_disrupt": True}, True),
        ({"controller": None, "runs_to_completion": True}, False),
        ({"safe_to_evict": False, "do_not_disrupt": True}, False),
    ],
    ids=str,
)
@in_virtual_time
async def test_work_that_ends_by_itself_is_left_to_finish(node, machine, options, is_awaited):
    node.add_pod("work", **options)
    node.add_pod("web")
    after(300, node.end, node.programs["work/main"], 0)
    after(300, node.update_pod, "work", finished=True)
    await begin_shutdown(node, machine, patience=1000)
    assert ("signal" not in node.story("work"), node.when("evict", "web") >= 300) == (is_awaited, is_awaited)


@in_virtual_time
async def test_a_stuck_drain_gives_way_and_tries_again(tmp_path):
    cluster = await started(tmp_path, ("job", "a", {"kind": "Job", "options": {"runs_to_completion": True}}))
    stuck = begin(cluster["a"], drain_timeout=100)
    await asyncio.sleep(10)
    assert cluster["a"].object.reboot.waiting.detail == "still running: default/job-0"
    await cluster["b"].run_reboot(timeout=110)
    cluster["a"].update_pod("job-0", finished=True)
    await stuck
    assert [each.result for each in cluster["a"].reports.saved.values()] == [Result.CALLED_OFF, Result.CLEAN]
    assert cluster.most_down == 1


@in_virtual_time
async def test_it_names_the_pod_that_it_waits_for_and_the_cause(node, machine):
    node.add_pod("quick")
    node.add_pod("broken", ready=False, trouble="ErrImageNeverPull")
    node.budgets.update(quick=4, broken=NEVER)
    cause = (await begin_shutdown(node, machine, patience=60)).note(CALLED_OFF).detail
    assert (
        "default/broken isn't ready (ErrImageNeverPull); unhealthyPodEvictionPolicy" in cause and "quick" not in cause
    )


@pytest.mark.parametrize("where", ["node", "pod", "gate"])
@in_virtual_time
async def test_a_hold_or_a_gate_keeps_one_node_back_and_no_other(tmp_path, where):
    cluster = await started(tmp_path, ("db", "a", STAYS), before_reboot=(Hook("backup", ("backup", "1")),))
    a = cluster["a"]

    def steer(reason):
        a.update_node(hold=reason if where == "node" else None)
        a.update_pod("db-0", hold=reason if where == "pod" else None)
        a.closed_gates = {"backup"} if reason and where == "gate" else set()

    steer("not now")
    held = begin(a)
    await asyncio.sleep(5)
    assert a.object.reboot.waiting.detail.endswith("not now")
    await cluster["b"].run_reboot(timeout=10)
    await asyncio.sleep(100)
    assert not (held.done() or a.object.cordoned)
    steer(None)
    await held


@in_virtual_time
async def test_a_gate_that_hangs_does_not_outlast_the_timeout(tmp_path):
    cluster = await started(tmp_path, before_reboot=(Hook("slow", ("slow", "500"), 600),))
    began = now()
    with pytest.raises(Error, match="haven't answered"):
        await cluster["a"].run_reboot(timeout=25)
    assert now() - began < 28 and not cluster["a"].object.reboot


@in_virtual_time
async def test_maintenance_keeps_the_cordon_and_holds_up_nobody(tmp_path):
    cluster = await started(tmp_path)
    a = cluster["a"]
    await a.cut_power()
    a.update_node(ready=False, maintenance="a new disk")
    await cluster["b"].run_reboot(timeout=5)
    a.boot()
    await asyncio.sleep(100)
    assert a.object.cordoned and "a new disk" in a.status.waiting_for
    a.update_node(maintenance=None)
    await asyncio.sleep(1)
    assert not (a.object.cordoned or a.object.cordon_record)


@pytest.mark.parametrize(("manager", "expected"), [("k3s-shutdownd", (True, True)), ("kubectl", None)])
def test_what_we_have_set_is_known_without_our_record(manager, expected):
    label = {"f:node.kubernetes.io/exclude-from-external-load-balancers": {}}
    fields = {"f:metadata": {"f:labels": label}, "f:spec": {"f:unschedulable": {}}}
    metadata = {
        "name": "a",
        "uid": "",
        "resourceVersion": "",
        "managedFields": [{"manager": manager, "fieldsV1": fields}],
    }
    found = node_from_api({"metadata": metadata}).unrecorded
    assert (found and (found.cordon, found.label)) == expected


@in_virtual_time
async def test_it_asks_again_whether_a_reboot_is_required_when_its_turn_comes(tmp_path):
    cluster = await started(tmp_path)
    with pytest.raises(NoRebootRequiredError):
        await cluster["a"].run_reboot(is_required=lambda: False)
    assert not (cluster["a"].object.reboot or cluster["a"].reports.saved)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("exit 0", False),
        ('[ "$LC_ALL" = C ] && echo Reboot is required || echo Wymagane jest ponowne uruchomienie; exit 1', True),
        ("echo Failed to open the database >&2; exit 1", "Failed to open the database"),
        ("exit 2", "exited with 2"),
    ],
)
def test_needs_restarting_says_yes_or_no_or_fails(tmp_path, monkeypatch, script, expected):
    (tmp_path / "needs-restarting").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "needs-restarting").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("LC_ALL", "pl_PL.UTF-8")
    if isinstance(expected, bool):
        assert needs_restarting() is expected
    else:
        with pytest.raises(Error, match=expected):
            needs_restarting()


@in_virtual_time
async def test_a_cancelled_drain_is_called_off_with_its_cause_and_its_duration(tmp_path):
    cluster = await started(tmp_path, ("job", "a", {"kind": "Job", "options": {"runs_to_completion": True}}))
    a, rebooting = cluster["a"], begin(cluster["a"])
    await asyncio.sleep(40)
    a.interruption.set_result("cancelled")
    with pytest.raises(NotAFailureError):
        await rebooting
    report = a.last_report
    assert (report.result, report.note(CALLED_OFF).detail, round(report.duration)) == ("called-off", "cancelled", 40)
    assert not (a.object.cordoned or a.object.reboot)


def test_a_reboot_that_never_had_its_turn_leaves_a_report(paths):
    record_failure(Reports(paths), "a", "boot", time.time() - 25, "b is down")
    report = Reports(paths).latest()
    assert (report.action, report.result, round(report.duration)) == ("reboot", Result.CALLED_OFF, 25)
    assert report.note(GAVE_UP).detail == "b is down"


@in_virtual_time
async def test_a_suspended_command_does_not_hold_up_a_power_off(node, machine, paths):
    node.add_pod("db", requested_class="resident", hook_takes=1)
    command = node.spawn("reboot")
    lock = (paths.runtime / "progress.lock").open("w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    print(json.dumps({"pid": command.process.pid, "started": 0, "count": 7}), file=lock, flush=True)
    assert command.process.pid != os.getpid()
    shutdown = begin_shutdown(node, machine, limit=15)
    await command.gone.wait()
    lock.close()
    await shutdown
    assert node.story("db") == ["hook", "signal", "exited"] and node.when("hook") < 3


@in_virtual_time
async def test_a_power_off_after_a_drain_is_no_cleaner_than_the_drain(node, machine):
    node.add_pod("deaf", exits_after=NEVER, grace=5)
    drain = await begin_shutdown(node, machine, trigger=Trigger.DRAIN)
    report = await begin_shutdown(node, machine)
    assert report.result is Result.UNCLEAN and report.note("Earlier drain").facts == {"drain": drain.id}
