"""Nodes that reboot in turn, and nodes that go down together."""

import time

import pytest

from tests.e2e.conftest import layout
from tests.e2e.product import (
    AS_THE_TIMER_DOES,
    GRACEFUL,
    Shutdown,
    cli,
    cli_json,
    come_back,
    everyone,
    place,
    reports,
    shut_down,
    stories,
    wait_protected,
)
from tests.e2e.scenes import app_and_database, variant
from tests.e2e.verdicts import evicted
from tests.lab import is_ready, now, wait
from tests.lab.traffic import server_spec
from tests.lab.workloads import budget, pod_spec, workload

make_lab = layout("server", "agent")


def guarded(name, labels):
    """By a budget that never yields."""
    made = workload("StatefulSet", name, pod_spec(0.2), labels=labels)
    made["spec"]["selector"]["matchLabels"] = made["spec"]["template"]["metadata"]["labels"]
    return made, budget(name, labels.get("app", name), minAvailable=1)


def budget_findings(node):
    return [(f["level"], f["message"]) for f in cli_json(node, "check")["findings"] if f["check"] == "budgets"]


def our_annotations(node):
    annotations = node.lab.node(node.name)["metadata"]["annotations"]
    return {key.removeprefix("k3s-shutdownd/") for key in annotations if key.startswith("k3s-shutdownd/")}


def test_reboot_waits_until_the_other_replica_is_ready_and_wait_until_the_node_is_back(lab, server, agent):
    spec = server_spec(startup=12)
    lab.cordon("server")
    lab.apply(workload("StatefulSet", "db", spec), budget("db", "db", maxUnavailable=1))
    lab.wait_ready(1, "agent")
    lab.cordon("server", False)
    lab.cordon("agent")
    lab.apply(workload("StatefulSet", "db", spec, 2))
    lab.wait(lambda: lab.pods("server"), 30, "second replica")
    lab.cordon("agent", False)

    began = now()
    ((level, message),) = budget_findings(agent)
    code, output = cli(agent, "reboot --yes --timeout 1s")
    assert (level, code) == ("error", 1) and "default/db-0" in message and "default/db-0" in output
    assert stories(agent, began) == {} and our_annotations(agent) == {"status"}
    assert cli(agent, "reboot --yes --if-required") == (0, "No reboot is required.")

    agent.sh(AS_THE_TIMER_DOES)
    wait(lambda: agent.evidence(began), 60, "signal")
    assert is_ready(lab.get("pod", "db-1"))
    agent.wait_off(120)
    assert [(report["action"], report["result"]) for report in reports(agent)] == [
        ("reboot", "called-off"),
        ("reboot", "clean"),
    ]
    assert "agent is rebooting" in cli(server, "check")[1] and everyone(server)["agent"]["state"] == "going-down"

    agent.boot()
    assert cli(agent, "wait --pods")[0] == 0
    lab.wait_schedulable("agent", 0.5)
    assert cli(server, "check --wait 60s")[0] == 0
    lab.wait(lambda: our_annotations(agent) == {"status"}, 10, "end of its turn")
    lab.cordon("agent")
    code, output = cli(agent, "wait --timeout 1s")
    lab.cordon("agent", False)
    assert code == 1 and "someone else's cordon" in output


@pytest.mark.variant
def test_reboot_undoes_its_drain_if_a_budget_doesn_t_yield(lab, agent):
    place(lab, agent, 1, *guarded("primary", {"cnpg.io/instanceRole": "primary"}))
    wait(lambda: [level for level, _ in budget_findings(agent)] == ["warning"], 10, "warning")
    began = now()

    code, output = cli(agent, "reboot --yes --timeout 6s")

    assert code == 1 and "the PDB of default/primary-0 refuses" in output.splitlines()[-1]
    assert [report["result"] for report in reports(agent)] == ["called-off"]
    lab.wait_schedulable("agent", 15)
    assert stories(agent, began) == {} and our_annotations(agent) == {"status"}


@pytest.mark.variant
def test_a_reboot_that_is_killed_in_its_drain_doesn_t_stop_the_queue(lab, agent):
    place(lab, agent, 1, *guarded("primary", {"cnpg.io/instanceRole": "primary"}))
    began, waiter = now(), agent.spawn("exec k3s-shutdownd reboot --yes")
    lab.wait(lambda: "marks" in our_annotations(agent), 30, "fence")

    waiter.kill()

    lab.wait(lambda: our_annotations(agent) == {"status"}, 30, "end of its turn")
    lab.wait_schedulable("agent", 15)
    assert stories(agent, began) == {} and cli_json(agent, "status")["state"] == "protected"


@pytest.mark.variant
def test_storage_s_budget_counts(lab, agent):
    place(lab, agent, 2, *guarded("osd", {"app": "rook-ceph-osd"}), workload("ReplicaSet", "web", pod_spec(0.2)))
    wait(lambda: [level for level, _ in budget_findings(agent)] == ["error"], 10, "error")

    shutdown = shut_down(agent, "k3s-shutdownd poweroff --within 45s")

    shutdown.assert_in_order("web", "osd")
    assert shutdown.report.problems == [("override", "default/osd-0", "overridden")]
    assert shutdown.times("osd", "prestop")[0] > shutdown.times("web", "clean")[0] + 3


@pytest.mark.parametrize("first", ["server", variant("agent")])
def test_one_word_takes_the_whole_cluster_down_in_order(lab, server, agent, first):
    app_and_database(agent, server, flush=2)
    told, other = sorted((server, agent), key=lambda node: node.name != first)

    began = now()
    told.sh("k3s-shutdownd poweroff --within 60s --cluster")
    time.sleep(3)
    assert " is protected" in other.sh("k3s-shutdownd status")
    other.sh("systemctl poweroff")
    for node in (agent, server):
        node.wait_off(70)

    app, db = Shutdown(agent, began), Shutdown(server, began)
    assert [*app.stories.values(), *db.stories.values()] == [GRACEFUL] * 2 and evicted(app) == set()
    assert 0 < db.times("db", "prestop")[0] - app.times("app", "clean")[0] < 3
    assert (app.report.problems, db.report.problems) == ([], [])
    server.boot()
    lab.wait_schedulable("server")
    assert lab.node("agent")["spec"]["unschedulable"] and not is_ready(lab.node("agent"))
    come_back(lab)
    wait_protected(server)

    def heard():
        nodes = everyone(agent).values()
        return [(each["state"], each["protection"], (each["lastShutdown"] or {}).get("id")) for each in nodes]

    expected = [("in-service", "protected", each.report["id"]) for each in (app, db)]
    wait(lambda: heard() == expected, 15, "word of both shutdowns", 0.5)
    assert not agent.sh("ls /run/k3s-shutdownd | grep announcement", check=False)
