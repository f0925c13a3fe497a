"""What `check` names beforehand, and what changes while a drain is under way."""

import contextlib
import time

import pytest

from tests.e2e.conftest import layout
from tests.e2e.product import (
    GRACEFUL,
    cli,
    cli_json,
    only_on,
    place,
    reports,
    said,
    shut_down,
    shutting_down,
    stories,
    times,
    unwrapped,
    wait_for_offer,
)
from tests.lab import now, wait
from tests.lab.faults import drop_api
from tests.lab.traffic import server_spec
from tests.lab.workloads import EVIDENCE, budget, pod_spec, priority_class, service, workload

pytestmark = pytest.mark.variant
LATER = {"priorityClassName": "later"}


make_lab = layout("server", "agent", "spare", protected=("server", "agent"))


def first_tier(node):
    """It stops only once the test lets it, so that the drain stands still meanwhile."""
    node.sh(f"rm -f {EVIDENCE}/go")
    held = pod_spec(grace=60, teardown="until [ -e /evidence/go ]; do sleep 0.1; done")
    return priority_class("later", 1000), workload("ReplicaSet", "held", held)


def await_first_tier(node, since):
    wait(lambda: any(who.startswith("held") and what == "signal" for _, who, what in node.evidence(since)), 40, "drain")


@contextlib.contextmanager
def k3s_stopped(node):
    node.sh("systemctl stop k3s-agent")
    yield
    node.sh("systemctl start k3s-agent")


def test_check_and_the_report_name_the_same_pinned_pod(lab, agent):
    place(
        lab, agent, 1, workload("StatefulSet", "db", pod_spec(0.2) | only_on(agent)), budget("db", "db", minAvailable=1)
    )
    wait(lambda: "default/db-0 would be stopped against its PodDisruptionBudget" in cli(agent, "check")[1], 15, "error")
    shutdown = shut_down(agent)
    assert shutdown.report.problems == [("override", "default/db-0", "overridden")]
    assert list(shutdown.stories.values()) == [GRACEFUL]


def test_a_pod_whose_twin_fails_in_mid_drain_is_handed_over(lab, server, agent):
    wait_for_offer(lab)
    spec = server_spec() | LATER
    place(lab, agent, 2, *first_tier(agent), workload("Deployment", "web", spec), service("web"))
    place(lab, server, 1, workload("Deployment", "web", spec, 2))
    lab.wait(lambda: lab.ready_endpoints("server"), 30, "twin")
    (twin,), planned = lab.pods("server"), cli_json(agent, "plan")["pods"]
    assert not any(pod["handOver"] for pod in planned)

    with shutting_down(agent) as shutdown:
        await_first_tier(agent, shutdown.began)
        unready = {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}
        path = f"/api/v1/namespaces/default/pods/{twin['metadata']['name']}/status"
        server.sh("pkill -STOP -x kubelet")  # Or it would make the twin ready again.
        try:
            lab.api("PATCH", path, unready)
            lab.wait(lambda: not lab.ready_endpoints("server"), 10, "failure of the twin")
            agent.sh(f"touch {EVIDENCE}/go")
            lab.wait(lambda: lab.ready_endpoints("spare"), 20, "replacement", 0.02)
            replaced = now()
        finally:
            server.sh("pkill -CONT -x kubelet")
    assert shutdown.times("web", "signal")[0] > replaced
    assert any("its replacement is ready" in note["detail"] for note in shutdown.report.about("note").values())


@pytest.mark.parametrize("change", ["uncordon", "another node goes down"])
def test_reboot_is_called_off_in_mid_drain(lab, agent, change):
    place(lab, agent, 2, *first_tier(agent), workload("ReplicaSet", "web", pod_spec(0.2) | LATER))
    began, waiter = now(), agent.spawn("exec k3s-shutdownd reboot --yes")
    await_first_tier(agent, began)
    if change == "uncordon":
        lab.cordon("agent", False)
    else:
        lab.nodes["spare"].cut_power()
    output, _ = waiter.communicate(timeout=58)
    agent.sh(f"touch {EVIDENCE}/go")

    cause = "uncordoned" if change == "uncordon" else "spare is down"
    assert waiter.returncode == 1 and cause in unwrapped(output).splitlines()[-1]
    assert [report["result"] for report in reports(agent)] == ["called-off"]
    lab.wait_schedulable("agent", 15)
    assert not [who for who in stories(agent, began) if who.startswith("web")]


@pytest.mark.parametrize("outage", ["API", "k3s"])
def test_evictions_go_on_after_an_outage_and_keep_to_the_budget(lab, server, agent, outage):
    pair = workload("StatefulSet", "db", server_spec(startup=3) | LATER, 2)
    place(lab, agent, 3, *first_tier(agent), pair, budget("db", "db", maxUnavailable=1))
    with shutting_down(agent) as shutdown:
        await_first_tier(agent, shutdown.began)
        with drop_api(agent) if outage == "API" else k3s_stopped(agent):
            time.sleep(10)
            agent.sh(f"touch {EVIDENCE}/go")
            time.sleep(5)

    first, second = sorted(times(agent, shutdown.began, name, "signal")[0] for name in ("db-0", "db-1"))
    assert second > first + 3 and not shutdown.report.about("override")
    assert [shutdown.report.pod(name)["facts"]["method"] for name in ("db-0", "db-1")] == ["evicted"] * 2


def test_a_malformed_annotation_on_another_node_is_named_and_ignored(lab, server, agent):
    malformed = {"k3s-shutdownd/status": '{"version": "", "bootId": "", "protection": "", "lastShutdown": []}'}
    malformed["k3s-shutdownd/hand-over-request"] = '{"shutdownId": "", "seconds": Infinity}'
    labels = {"k3s-shutdownd/hand-over-requested": "true"}
    lab.api("PATCH", "/api/v1/nodes/spare", {"metadata": {"annotations": malformed, "labels": labels}})
    try:
        wait_for_offer(lab)
        place(lab, agent, 1, workload("Deployment", "web", server_spec()), service("web"))
        for command in ("plan", "check", "status --all"):
            output = cli(agent, command)[1]
            assert "the node spare has a malformed" in output and "Traceback" not in output
        shutdown = shut_down(agent)
    finally:
        cleared = {"annotations": dict.fromkeys(malformed), "labels": dict.fromkeys(labels)}
        lab.api("PATCH", "/api/v1/nodes/spare", {"metadata": cleared})
    assert any("its replacement is ready" in note["detail"] for note in shutdown.report.about("note").values())
    assert sum("spare has a malformed" in line for line in said(server)) == 1
