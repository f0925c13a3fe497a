"""What the clients of Services see, with the daemon on a server and on an agent."""

import json
import time

import pytest

from tests.e2e import orphans
from tests.e2e.conftest import layout
from tests.e2e.orphans import assert_owned
from tests.e2e.product import (
    GRACEFUL,
    cli,
    cli_json,
    come_back,
    only_on,
    place,
    power_off,
    said,
    shut_down,
    stories,
    wait_for_offer,
    wait_for_pod_list,
)
from tests.e2e.scenes import variant
from tests.e2e.verdicts import evicted, requests
from tests.lab import now, stock, traffic, wait, webhook_pod
from tests.lab.api import url
from tests.lab.stock import traefik
from tests.lab.traffic import server_spec
from tests.lab.workloads import budget, claim, mount, note, pod_spec, service, workload

EXCLUDE = "node.kubernetes.io/exclude-from-external-load-balancers"


make_lab = layout("server", "agent")


@pytest.fixture(autouse=True)
def _offered(lab):
    wait_for_offer(lab)


def app(name, spec=None, kind="Deployment", **fields):
    return workload(kind, name, spec or server_spec(), **fields), service(name)


def forecasts(node):
    return {each["service"].removeprefix("default/"): each for each in cli_json(node, "plan")["services"]}


def orphaned(shutdown):
    return {e["objectRef"]["name"].split("-")[0] for e in requests(shutdown, "") if is_a_change_of_labels(e)}


def is_a_change_of_labels(event):
    target = event.get("objectRef", {})
    return (event["verb"], target.get("resource"), target.get("subresource")) == ("patch", "pods", None)


def timeline(shutdown, seen):
    """For when requests have failed."""
    events = [(times[i], f"failure of {row}") for row in traffic.ROWS if (times := seen.failures(row)) for i in (0, -1)]
    events += [(at, f"{who} {what}") for at, who, what in shutdown.node.evidence(shutdown.began)]
    for event in shutdown.node.lab.audit(shutdown.began):
        if event.get("objectRef", {}).get("resource") == "pods" and event["verb"] in ("create", "patch"):
            conditions = event.get("requestObject", {}).get("status", {}).get("conditions") or ()
            ready = [each.get("status") for each in conditions if each["type"] == "Ready"]
            events.append((event["done"], f"{event['userAgent'][:7]} {event['requestURI']} {ready}"))
    return "\n".join(f"{at - shutdown.began:.2f} {what}" for at, what in sorted(events))


@pytest.mark.parametrize("name", ["agent", "server"])
def test_no_request_fails_and_pods_that_stay_resolve_names_to_the_end(lab, name):
    victim, bystander = sorted(lab.nodes.values(), key=lambda node: node.name != name)
    lookup = f"timeout 2 nslookup -type=a kubernetes.default.svc.cluster.local && {{ {note('resolved')}; }}"
    lab.apply(workload("DaemonSet", "shipper", pod_spec(teardown=lookup, **only_on(victim))))
    targets = traffic.deploy(victim)
    lab.wait(lambda: any("shipper" in who for _, who, _ in victim.evidence()), 60, "start of the shipper")
    lab.apply(budget("solo", "solo", minAvailable=1))
    assert {each["staysUp"] for each in forecasts(victim).values()} == {True}

    with traffic.sending(bystander, targets) as seen:
        shutdown = power_off(victim)
        time.sleep(2)

    # A starved proxy may be late all the same, so the exact figure is the benchmark's.
    assert max(seen.outages().values()) < 1, timeline(shutdown, seen)
    for pod in ("solo", "coredns", "traefik", "pair") + ("daemon",) * (name == "agent"):
        withdrawals = [event["done"] for event in requests(shutdown, "/status") if f"/{pod}-" in event["requestURI"]]
        assert withdrawals[-1] + 2.9 < shutdown.times(pod, "signal")[0], timeline(shutdown, seen)
    assert [story for who, story in shutdown.stories.items() if "shipper" in who] == [
        ["prestop", "signal", "resolved", "clean"]
    ]
    assert shutdown.report.problems == []
    if name == "agent":
        (withdrawal, *_) = (e["at"] for e in requests(shutdown, "/status") if "svclb" in e["requestURI"])
        assert withdrawal < shutdown.began + 2
    come_back(lab)
    assert_owned(lab)


@pytest.mark.variant
def test_no_request_fails_through_a_traefik_that_is_slow_to_reload(lab, agent, server, monkeypatch):
    """A replacement makes Traefik reload and then sleep, just before the old pod leaves its Service.

    The longer sleep stands for the 0.7 s that a reload may take on a busy node.
    """
    monkeypatch.setattr(traefik, "FLAGS", (*traefik.FLAGS, "--providers.providersThrottleDuration=2700ms"))
    stock.deploy(server)
    names = [f"site{index}" for index in range(4)]
    place(lab, agent, len(names) + 1, *(each for name in names for each in (*app(name), stock.ingress(name))))

    with traffic.sending(server, {name: traffic.ingress(name) for name in names}, 20) as seen:
        shutdown = power_off(agent)
        time.sleep(2)

    assert orphaned(shutdown) == set(names)
    assert {name: seen.errors(name) for name in names if seen.failures(name)} == {}


@pytest.mark.variant
def test_only_where_two_may_run_at_once(lab, agent, server):
    stock.deploy(server, with_traefik=False)
    cramped = {
        "namespaces": ["default"],
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {"matchLabels": {"app": "wall"}},
    }
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [cramped]}}
    lab.apply(workload("Pod", "wall", pod_spec(nodeName="server")))
    place(
        lab,
        agent,
        6,
        *app("recreate", strategy={"type": "Recreate"}),
        *app("nosurge", strategy={"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}),
        *app("stateful", kind="StatefulSet"),
        *app("unwilling", annotations={"k3s-shutdownd/hand-over": "false"}),
        *app("local", mount(server_spec(), "/data", claim("data"))),
        *app("cramped", server_spec(affinity=apart)),
        stock.local_claim("data"),
    )
    lab.wait(lambda: len(lab.ready_endpoints("agent")) == 6, 30, "endpoints")
    foreseen = forecasts(agent)
    assert {name for name, each in foreseen.items() if each["staysUp"]} == {"cramped"}
    assert "must run alone" in foreseen["recreate"]["reason"] and not any(each["cure"] for each in foreseen.values())

    shutdown = shut_down(agent)

    assert orphaned(shutdown) == {"cramped"}
    assert {name.split("-")[0] for name in evicted(shutdown)} == {"stateful"}
    assert {pod["metadata"]["labels"]["app"] for pod in lab.pods("agent")} == {"local", "cramped"}
    assert list(shutdown.stories.values()) == [["signal", "clean"]] * 6
    notes = shutdown.report.about("note")
    assert all("down" in notes[f"Service default/{name}"]["detail"] for name in foreseen)
    assert "can't be scheduled" in notes["Service default/cramped"]["detail"]
    assert shutdown.report.problems == [("note", "Service default/cramped", "degraded")]
    come_back(lab)
    assert_owned(lab)


@pytest.mark.variant
def test_a_server_s_plan_knows_the_strategy_and_a_quota_ends_the_wait(lab, server):
    place(lab, server, 2, *app("recreate", strategy={"type": "Recreate"}), *app("capped"))
    lab.kubectl("create", "quota", "pods", "--hard=pods=2")
    try:
        lab.wait(lambda: len(lab.ready_endpoints("server")) == 2, 30, "endpoints")
        assert "must run alone" in forecasts(server)["recreate"]["reason"]
        lab.kubectl("scale", "deployment", "recreate", "--replicas=0")
        lab.kubectl("patch", "quota", "pods", "-p", json.dumps({"spec": {"hard": {"pods": "1"}}}))

        report = power_off(server).report
        come_back(lab)
    finally:
        lab.kubectl("delete", "quota", "pods")

    assert "can't be created" in report.about("note")["Service default/capped"]["detail"]
    assert_owned(lab)


@pytest.mark.parametrize(
    "mishap",
    [
        orphans.cut_power_and_boot,
        variant(orphans.kill_both_daemons),
        variant(orphans.cut_power_for_good),
        variant(orphans.delete_the_deployment),
    ],
)
def test_no_orphan_outlives_it(lab, agent, mishap):
    orphans.interrupt_a_hand_over(agent, mishap)


@pytest.mark.variant
def test_a_webhook_on_any_port_hands_over_and_stays_to_the_end(lab, agent):
    with webhook_pod.guarding(agent, "CREATE", "pods", port=8443):
        wait(lambda: "which is an admission webhook" in cli(agent, "plan")[1], 10, "word of the webhook")

        shutdown = shut_down(agent)

        assert webhook_pod.answers(lab) and list(shutdown.stories.values()) == [GRACEFUL]
        assert (evicted(shutdown), lab.pods("agent"), shutdown.report.problems) == (set(), [], [])


@pytest.mark.variant
def test_the_exclusion_label_and_ready_false_wait_while_they_would_do_harm(lab, agent):
    deployment, local = app("edge")
    local["spec"] |= {"type": "LoadBalancer", "externalTrafficPolicy": "Local"}
    impatient = [
        {"key": "node.kubernetes.io/not-ready", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 1}
    ]
    place(lab, agent, 2, deployment, local, workload("Pod", "impatient", pod_spec(8, tolerations=impatient)))
    lab.wait(lambda: lab.ready_endpoints("agent"), 30, "endpoint")

    began = now()
    agent.sh("systemctl poweroff")
    lab.wait(lambda: EXCLUDE in lab.node("agent")["metadata"]["labels"], 30, "exclusion", 0.02)
    assert lab.ready_endpoints("server")
    agent.wait_off()

    (old,) = [at for at, who, what in agent.evidence(began) if who.startswith("edge") and what == "clean"]
    (told,) = [at for at, *event in agent.evidence(began) if event == ["impatient", "prestop"]]
    assert old < told and stories(agent, began)["impatient"] == GRACEFUL
    assert any("tolerates NotReady for only 1 s" in line for line in said(agent, began))


@pytest.mark.variant
def test_a_long_shutdown_keeps_the_node_s_lease(lab, agent):
    engine = workload("Pod", "engine", pod_spec(), labels={"longhorn.io/component": "instance-manager"})
    place(lab, agent, 2, engine, workload("Pod", "slow", pod_spec(62, grace=90)))

    began = shut_down(agent).began

    statuses = [e for e in lab.audit(began) if e["requestURI"].startswith(f"{url('node', 'agent')}/status")]
    assert statuses and not [event for event in statuses if "Unknown" in str(event.get("requestObject"))]


class TestAtThePaceOfK3s:
    make_lab = layout("server", "agent", quick=False)

    @pytest.mark.variant
    def test_kubelet_cannot_put_a_pod_back_into_its_services_as_the_only_server_s_k3s_exits(self, lab, server, agent):
        """The controllers need seconds to pass a change on to this many Services, and k3s exits in two."""
        names = [f"service{number}" for number in range(60)]
        lab.apply(workload("DaemonSet", "web", server_spec(0)))
        lab.apply(*({**service("web"), "metadata": {"name": name}} for name in names))
        lab.wait(lambda: [len(lab.ready_endpoints(name)) for name in lab.nodes] == [len(names)] * 2, 60, "endpoints")
        wait_for_pod_list(server, 1)

        with traffic.sending(agent, {name: traffic.http(name) for name in names}, 4) as seen:
            # The power-off begins so that kubelet's next write, in 10 s, would come while k3s exits.
            await_kubelet_s_write(lab, *lab.pods("server"))
            time.sleep(10 - 3.3)
            shutdown = power_off(server)
            time.sleep(2)

        assert {name: seen.errors(name) for name in names if seen.failures(name)} == {}
        assert shutdown.report.problems == []


def await_kubelet_s_write(lab, pod):
    name = pod["metadata"]["name"]
    lab.api("PATCH", f"{url('pod', name)}/status", {"status": {"message": "kubelet removes this."}})
    lab.wait(lambda: "message" not in lab.get("pod", name)["status"], 15, "status from kubelet", 0.02)
