"""One power-off of an agent with the reference workload, seen from every side."""

import types

import pytest

from k3s_shutdownd.host.journal import MessageId
from tests.e2e.conftest import USUAL_LAYOUT
from tests.e2e.product import GRACEFUL, come_back, shutting_down
from tests.lab import is_ready
from tests.lab.workloads import REFERENCE_TIERS, deploy_reference

EXCLUDE = "node.kubernetes.io/exclude-from-external-load-balancers"


@pytest.fixture(scope="module")
def run(cluster):
    lab = cluster.get(USUAL_LAYOUT)
    agent = lab.nodes["agent"]
    deploy_reference(lab)
    before = {pod["metadata"]["uid"] for pod in lab.pods("agent")}
    with shutting_down(agent) as shutdown:
        pass
    while_off = {"node": lab.node("agent"), "pods": lab.pods("agent")}
    return types.SimpleNamespace(lab=lab, agent=agent, shutdown=shutdown, before=before, **while_off)


def test_the_fence_reaches_the_api_before_the_first_eviction(run):
    ours = [event for event in run.lab.audit(run.shutdown.began) if event["userAgent"].startswith("k3s-shutdownd")]
    cordon = next(event for event in ours if event.get("requestObject", {}).get("spec", {}).get("unschedulable"))
    not_ready = next(e for e in ours if e["requestURI"] == "/api/v1/nodes/agent/status")
    first_eviction = next(event for event in ours if event["requestURI"].endswith("/eviction"))
    assert not_ready["requestObject"]["status"]["conditions"][0]["status"] == "False"
    assert cordon["responseStatus"]["code"] == not_ready["responseStatus"]["code"] == 200
    assert cordon["done"] <= not_ready["at"] <= not_ready["done"] <= first_eviction["at"]
    borrowed = {(e["user"]["username"], e["verb"]) for e in ours if e["user"]["username"] != "system:node:agent"}
    assert borrowed <= {("system:kube-proxy", verb) for verb in ("get", "list", "watch")}


def test_every_pod_stops_gracefully_tier_after_tier_and_none_starts(run):
    assert list(run.shutdown.stories.values()) == [GRACEFUL] * 22
    run.shutdown.assert_in_order(*REFERENCE_TIERS)
    assert {pod["metadata"]["uid"] for pod in run.pods} <= run.before


def test_nothing_is_left_when_the_lock_is_released(run):
    assert run.shutdown.leftovers == []


def test_the_dead_node_is_fenced_and_gets_no_traffic(run):
    assert run.node["spec"]["unschedulable"] and EXCLUDE in run.node["metadata"]["labels"]
    assert not is_ready(run.node)
    run.lab.wait(lambda: not run.lab.ready_endpoints("agent"), 5, "withdrawal of the endpoints")


def test_replacements_run_on_the_other_node(run):
    run.lab.wait_ready(21, "server", 90)


def test_the_report_names_every_pod(run):
    report = run.shutdown.report
    assert (report["formatVersion"], report["result"], report["action"]) == (1, "clean", "poweroff")
    assert {name.removeprefix("default/") for name in report.about("pod")} == set(run.shutdown.stories)
    assert report.pod("db")["facts"] == {"class": "movable", "method": "evicted", "grace": 30}
    assert report.pod("net")["facts"] == {"class": "resident", "method": "in place", "grace": 30}


def test_the_journal_tells_the_same_story_under_one_id(run):
    report = run.shutdown.report
    entries = run.agent.journal(f"SHUTDOWN_ID={report['id']}")
    assert {f"{e['NAMESPACE']}/{e['POD']}" for e in entries if "POD" in e} == set(report.about("pod"))
    phases = [e for e in entries if e.get("MESSAGE_ID") == MessageId.PHASE]
    assert [e["PHASE"] for e in phases] == list(report.about("phase"))
    assert all({"OUTCOME", "DURATION", "MESSAGE_ID"} <= e.keys() and e["PRIORITY"] == "6" for e in phases)
    assert {e["SYSLOG_IDENTIFIER"] for e in entries} == {"k3s-shutdownd"}


def test_after_boot_the_node_serves_again_and_no_pod_object_is_dead(run):
    lab = run.lab
    come_back(lab)
    node = lab.node("agent")
    assert EXCLUDE not in node["metadata"]["labels"] and "k3s-shutdownd/marks" not in node["metadata"]["annotations"]
    lab.wait(lambda: [name[:3] for name in lab.ready_endpoints("agent")] == ["net"], 60, "the DaemonSet's endpoint")
    assert [p["metadata"]["name"] for p in lab.pods() if p["status"]["phase"] in ("Failed", "Succeeded")] == []
    assert len(lab.pods()) == 22
    events = lab.kubectl("describe", "node", "agent")
    assert "ShutdownStarted" in events and "ReturnedToService" in events
    assert "A phase of the shutdown has ended: done" in run.agent.sh("journalctl -x -t k3s-shutdownd")
    metrics = run.agent.read("/run/k3s-shutdownd/k3s-shutdownd.prom")
    assert 'k3s_shutdownd_last_shutdown_result{result="clean"} 1.0' in metrics
