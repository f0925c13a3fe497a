"""A pod moves only on evidence that it is safe. The daemon is on every node, and another node has room."""

import re
import time

import pytest

from tests.e2e import sloppy
from tests.e2e.conftest import layout
from tests.e2e.orphans import assert_owned, ready_only_on, wait_for_orphan
from tests.e2e.product import (
    GRACEFUL,
    Shutdown,
    cli,
    cli_json,
    come_back,
    configure,
    only_on,
    place,
    power_off,
    shutting_down,
    times,
    wait_for_offer,
)
from tests.e2e.scenes import SERVE, holding, variant, wait_for_connection
from tests.e2e.verdicts import evicted, pod_names
from tests.lab import is_ready, now, wait
from tests.lab.api import url
from tests.lab.traffic import server_spec
from tests.lab.workloads import budget, mount, pod_spec, priority_class, service, workload

POWER_OFF, REBOOT = "systemctl poweroff", "k3s-shutdownd reboot --yes"


make_lab = layout("server", "agent")


@pytest.fixture(autouse=True)
def _offered(lab):
    wait_for_offer(lab)


def app_of(pod_name):
    return pod_name.split("-")[0]


def planned(node):
    return {app_of(pod["name"]): pod for pod in cli_json(node, "plan")["pods"]}


def wait_for_endpoints(node, count):
    node.lab.wait(lambda: len(node.lab.ready_endpoints(node.name)) == count, 30, "endpoints")


def wait_for_start(node, app, since):
    def has_started():
        return any((app_of(who), what) == (app, "start") for _, who, what in node.evidence(since))

    wait(has_started, 90, f"start of {app} on {node.name}")


def test_a_pod_that_must_run_alone_moves_once_it_has_exited_with_every_write(lab, server, agent):
    slow = mount(pod_spec(2, prestop="sleep 2"), "/data", sloppy.shared_claim(lab, "slow"))
    place(lab, agent, 1, workload("Deployment", "slow", slow))
    clients = sloppy.deploy(agent, ["shared", "recreate", "annotated", "unprobed", "exported"])
    advice = cli(agent, "plan --verbose")[1]
    assert advice.count("stops, then moves") == 6

    with sloppy.writing(clients):
        shutdown = power_off(agent)

    for name, client in clients.items():
        wait(client.write, 60, f"{name} on the other node", 0.5)
        assert client.read() >= client.acknowledged, name
    assert shutdown.times("slow", "clean")[0] < times(server, shutdown.began, "slow", "start")[0]
    assert not re.search("ReadWriteMany|RollingUpdate|maxSurge|remove", f"{advice} {shutdown.report}")
    assert (shutdown.report.problems, lab.pods("agent")) == ([], [])


def test_plan_says_why_a_pod_stays_and_which_annotation_lets_it_move(lab, agent):
    causes = {
        "hostpath": "the hostPath /var/lib/rancher/apps/hostpath",
        "claimed": "behind the claim default/claimed",
        "device": f"the hostPath {sloppy.DEVICE}",
        "emptydir": "the emptyDir at /prometheus",
        "unsaved": "the emptyDir at /data",
        "hostnetwork": "this node's address",
        "hostport": "this node's address",
        "image": "its image lab.test/home-made:1",
        "job": "owned by a Job",
    }
    like_traefik = pod_spec(setup="touch /tmp/scratch; mkdir /data/plugins")
    for path in ("/tmp", "/data"):
        mount(like_traefik, path, {"emptyDir": {}})
    place(lab, agent, 1, workload("Deployment", "proxy", like_traefik))
    sloppy.deploy(agent, causes)

    plan = planned(agent)

    assert plan.pop("proxy")["handOver"]
    assert {
        name: pod["reason"] for name, pod in plan.items() if pod["moves"] or causes[name] not in pod["reason"]
    } == {}
    for pod in (pod for pod in plan.values() if pod["advice"]):
        key, value = pod["advice"].rpartition("annotate it with ")[2].split(": ")
        lab.api("PATCH", url("pod", pod["name"]), {"metadata": {"annotations": {key: value.strip('"')}}})
    assert {name for name, pod in planned(agent).items() if not pod["moves"]} == {"image", "job"}


@pytest.mark.parametrize("command", [POWER_OFF, variant(REBOOT)])
def test_a_surge_meets_a_budget_and_a_scraper_holds_nothing_back(lab, server, agent, command):
    apps = workload("Deployment", "worker", pod_spec(setup=SERVE)), workload("Deployment", "pair", server_spec(), 2)
    place(lab, agent, 3, *apps, service("pair"))
    scrape = " ".join(holding(pod["status"]["podIP"]) for pod in lab.pods())
    place(lab, agent, 4, workload("DaemonSet", "scraper", pod_spec(setup=scrape, **only_on(agent))))
    lab.apply(budget("worker", "worker", minAvailable=1), budget("pair", "pair", minAvailable=2))
    wait_for_connection(agent)

    shutdown = power_off(agent, command)

    assert sorted(map(app_of, evicted(shutdown))) == ["pair", "pair", "worker"]
    assert shutdown.report["result"] == "clean"
    assert times(server, shutdown.began, "worker", "start")[0] < shutdown.times("worker", "prestop")[0]
    assert max(times(server, shutdown.began, "pair", "start")) < max(shutdown.times("pair", "signal"))


@pytest.mark.variant
def test_a_replacement_counts_once_it_listens_and_has_been_ready_for_long_enough(lab, server, agent):
    unprobed = server_spec(startup=15)
    del unprobed["containers"][0]["readinessProbe"]
    apps = (
        workload("Deployment", "unprobed", unprobed),
        workload("Deployment", "wary", server_spec(), minReadySeconds=25),
    )
    place(lab, agent, 2, *apps, service("unprobed"), service("wary"))
    time.sleep(16)

    shutdown = power_off(agent)

    for app, seconds in (("unprobed", 15), ("wary", 25)):
        overlap = shutdown.times(app, "signal")[0] - times(server, shutdown.began, app, "start")[0]
        assert seconds < overlap < seconds + 10, app
    assert shutdown.report["result"] == "clean"


@pytest.mark.variant
def test_a_pod_whose_replacement_fails_holds_up_no_reboot_and_runs_again(lab, agent):
    home_made = server_spec()
    sloppy.with_an_image_of_its_own(agent, home_made, 80)
    apps = workload("Deployment", "image", home_made), workload("Deployment", "unready", ready_only_on(agent))
    place(lab, agent, 2, *apps, service("image"), service("unready"))
    wait_for_endpoints(agent, 2)
    before = pod_names(agent)

    shutdown = power_off(agent, REBOOT)

    assert 45 < shutdown.times("unready", "signal")[0] - shutdown.began < 60 and not evicted(shutdown)
    assert "is not present" in shutdown.report.about("note")["Service default/image"]["detail"]
    come_back(lab)
    assert_owned(lab)
    lab.wait(lambda: {pod["metadata"]["name"] for pod in lab.pods() if is_ready(pod)} == before, 60, "the same pods")


@pytest.mark.variant
def test_a_pod_outlasts_a_replacement_that_is_ready_and_never_listens(lab, agent):
    unprobed = ready_only_on(agent)
    del unprobed["containers"][0]["readinessProbe"]
    place(lab, agent, 1, workload("Deployment", "web", unprobed), service("web"))
    wait_for_endpoints(agent, 1)
    configure(agent, handOverTimeout="8s")
    before = pod_names(agent)

    shutdown = power_off(agent)

    assert shutdown.report["result"] == "unclean" and lab.ready_endpoints("server")
    come_back(lab)
    assert_owned(lab)
    lab.wait(lambda: {pod["metadata"]["name"] for pod in lab.pods() if is_ready(pod)} == before, 60, "the same pod")


@pytest.mark.variant
def test_an_interrupted_reboot_lifts_its_cordon_only_once_an_evicted_writer_has_exited(lab, agent):
    place(lab, agent, 1, workload("StatefulSet", "db", mount(pod_spec(12), "/data", sloppy.shared_claim(lab, "db"))))
    shutdown = Shutdown(agent, now())
    agent.spawn(f"echo $$ >/run/reboot.pid; exec {REBOOT}")
    wait(lambda: shutdown.stories, 20, "hook")

    agent.sh("kill -TERM $(cat /run/reboot.pid)")

    lab.wait(lambda: not lab.node("agent")["spec"].get("unschedulable"), 40, "uncordon")
    assert shutdown.stories["db-0"][:3] == GRACEFUL and agent.is_on


@pytest.mark.variant
def test_a_job_that_exits_with_0_at_its_signal_runs_again(lab, agent):
    policy = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}
    jobs = workload("Job", "plain", pod_spec()), workload("Job", "policy", pod_spec(), podFailurePolicy=policy)
    place(lab, agent, 2, *jobs)

    began = power_off(agent).began
    come_back(lab)

    def started():
        events = (event for node in lab.nodes.values() for event in node.evidence(began))
        return {app_of(who) for _, who, what in events if what == "start"}

    wait(lambda: started() == {"plain", "policy"}, 90, "second run")
    assert not [job for job in lab.get("jobs")["items"] if job["status"].get("succeeded")]


@pytest.mark.variant
@pytest.mark.parametrize("change", ["delete deployment web", "scale deployment web --replicas=0", "rollout"])
def test_a_handed_over_pod_belongs_to_its_deployment_and_stops_when_that_no_longer_wants_it(lab, agent, change):
    place(lab, agent, 1, workload("Deployment", "web", ready_only_on(agent)), service("web"))
    wait_for_endpoints(agent, 1)
    configure(agent, handOverTimeout="100s")
    shutdown = Shutdown(agent, now())
    agent.spawn(f"exec {REBOOT}")

    orphan = wait_for_orphan(lab)["metadata"]
    assert [(owner["kind"], owner["name"]) for owner in orphan["ownerReferences"]] == [("Deployment", "web")]
    assert sorted(key.split(".")[0] for key in orphan["labels"]) == ["app", "pod-template-hash"]
    if change == "rollout":
        lab.apply(workload("Deployment", "web", server_spec()))
    else:
        lab.kubectl(*change.split())

    agent.wait_off(30)
    assert list(shutdown.stories.values()) == [["signal", "clean"]] and not lab.pods("agent")


def lose_the_other_node_in_mid_drain(lab, agent, lose):
    """`first` takes 12 s to stop, and the others' turn comes after it."""
    later = pod_spec(priorityClassName="later")
    scratch = mount(pod_spec(priorityClassName="later"), "/tmp", {"emptyDir": {}})
    apps = workload("StatefulSet", "later", later), workload("ReplicaSet", "scratch", scratch)
    place(lab, agent, 3, priority_class("later", 1000), workload("StatefulSet", "first", pod_spec(12)), *apps)
    assert all(pod["moves"] for pod in planned(agent).values())

    with shutting_down(agent) as shutdown:
        wait(lambda: shutdown.stories, 20, "first hook")
        lose()

    assert evicted(shutdown) == {"first-0"} and list(shutdown.stories.values()) == [GRACEFUL] * 3
    agent.boot()
    for app in ("later", "scratch"):
        wait_for_start(agent, app, shutdown.began)


@pytest.mark.variant
def test_no_pod_is_evicted_once_the_other_node_is_cordoned(lab, agent):
    try:
        lose_the_other_node_in_mid_drain(lab, agent, lambda: lab.cordon("server"))
    finally:
        lab.cordon("server", False)


@pytest.mark.variant
class TestWithAThirdNode:
    make_lab = layout("server", "agent", "spare")

    def test_no_pod_is_evicted_once_the_only_node_that_fits_is_powered_off(self, lab, agent):
        lab.api("PATCH", url("node", "server"), {"spec": {"taints": [{"key": "reserved", "effect": "NoSchedule"}]}})
        lose_the_other_node_in_mid_drain(lab, agent, lambda: lab.nodes["spare"].sh(POWER_OFF))
