"""Which pods are evicted, and in which order they stop, on an agent."""

import contextlib

import pytest

from tests.e2e.product import GRACEFUL, cli, cli_json, come_back, configure, only_on, place, shut_down, stories
from tests.e2e.scenes import SERVE, holding, variant
from tests.e2e.verdicts import evicted, pod_names
from tests.lab import now, stock, wait, webhook_pod
from tests.lab.api import url
from tests.lab.storage import csi_claim, install_csi
from tests.lab.workloads import budget, claim, container, host_path, mount, pod_spec, service, workload

WITH_ADDRESS = "ip address add fd00::{}/64 dev eth0"
MOVABLE = {"k3s-shutdownd/class": "movable"}


def deployment(name, setup=":", flush=1, annotations=None, container=None, **fields):
    spec = pod_spec(flush, setup=setup, **fields)
    spec["containers"][0].update(securityContext={"capabilities": {"add": ["NET_ADMIN"]}}, **container or {})
    return workload("Deployment", name, spec, annotations=annotations)


def addresses(lab, *names):
    lab.apply(*map(service, names))
    return {name: lab.get("service", name)["spec"]["clusterIP"] for name in names}


def planned(node):
    return {pod["name"].split("-")[0]: pod for pod in cli_json(node, "plan")["pods"]}


def wait_for_order(node, *servers):
    wait(lambda: all(pod["after"] for name, pod in planned(node).items() if name in servers), 30, "connections", 0.5)


@contextlib.contextmanager
def tainted(node):
    node.lab.api("PATCH", url("node", node.name), {"spec": {"taints": [{"key": "reserved", "effect": "NoSchedule"}]}})
    try:
        yield
    finally:
        node.lab.wait(lambda: node.lab.api("PATCH", url("node", node.name), {"spec": {"taints": None}}), 30, "patch")


@pytest.mark.parametrize("method", ["evict", variant("in place")])
def test_clients_stop_before_their_servers(lab, agent, method):
    at = addresses(lab, "middle", "ping", "pong", "broker")
    probe = {"readinessProbe": {"httpGet": {"port": 80, "path": "/name"}, "periodSeconds": 1}}
    # kubelet may be 2 s late with a pod that it has just synced, so the first pods take longer than that to exit.
    pods = [
        deployment("front", holding(at["middle"]), flush=3),
        deployment("middle", f"{SERVE}; {WITH_ADDRESS.format(1)}; {holding('fd00::2')}"),
        deployment("back", f"{SERVE}; {WITH_ADDRESS.format(2)}"),
        deployment("ping", f"{SERVE}; {holding(at['pong'])}", flush=3),
        deployment("pong", f"{SERVE}; {holding(at['ping'])}", flush=3),
        deployment("host", holding(at["broker"]), flush=3, annotations=MOVABLE, hostNetwork=True),
        deployment("broker", SERVE),
        deployment("cron", flush=3, annotations={"k3s-shutdownd/stop-before": "queue"}),
        deployment("queue"),
        deployment("probed", SERVE, flush=9, container=probe),
    ]
    place(lab, agent, len(pods), *pods)
    configure(agent, stopInPlace=method == "in place")
    wait_for_order(agent, "middle", "back", "broker")
    assert "after default/front, which is connected to it" in cli(agent, "plan")[1]
    assert {pod["method"] for pod in planned(agent).values()} == {method}

    shutdown = shut_down(agent)

    assert list(shutdown.stories.values()) == [GRACEFUL] * len(pods) and shutdown.report.problems == []
    names = [each["metadata"]["name"] for each in pods]
    told, ended = ({name: shutdown.times(name, what)[0] for name in names} for what in ("prestop", "clean"))
    for client, server in (("front", "middle"), ("middle", "back"), ("host", "broker"), ("cron", "queue")):
        assert ended[client] <= told[server] < ended["probed"], (client, server)
    first = ("front", "ping", "pong", "host", "cron", "probed")
    assert max(told[name] for name in first) < min(ended[name] for name in first)


@pytest.mark.variant
def test_a_server_stays_for_a_client_that_stays_and_keeps_its_grace_from_one_that_never_exits(lab, agent):
    at = addresses(lab, "store")
    shipper = pod_spec(grace=3600, ignore=True, setup=holding(at["store"]), **only_on(agent))
    place(lab, agent, 2, workload("DaemonSet", "shipper", shipper), deployment("store", SERVE, flush=4, grace=6))
    configure(agent, shutdownGracePeriod="12s", cleanupGracePeriod="9s")
    wait_for_order(agent, "store")
    assert planned(agent)["store"]["givesUp"] == ["it doesn't move to another node"]

    shutdown = shut_down(agent)

    assert sorted(shutdown.stories.values()) == [["prestop", "signal"], GRACEFUL] and not evicted(shutdown)
    assert shutdown.times("store", "prestop")[0] > shutdown.times("shipper", "signal")[0] + 4


def test_only_a_pod_that_can_run_elsewhere_is_evicted(lab, agent, server):
    stock.deploy(server, with_traefik=False)
    anywhere = {"tolerations": [{"key": "reserved", "operator": "Exists"}]}
    not_there = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["server"]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [not_there]}}}
    local = mount(pod_spec(setup="echo boot >>/scratch/boots", **anywhere), "/scratch", {"emptyDir": {}})
    place(
        lab,
        agent,
        5,
        stock.local_claim("data"),
        workload("Deployment", "local", mount(local, "/data", claim("data"))),
        budget("local", "local", minAvailable=1),
        workload("Deployment", "intolerant", pod_spec()),
        workload("Deployment", "selector", pod_spec(**only_on(agent), **anywhere)),
        workload("Deployment", "affinity", pod_spec(affinity=affinity, **anywhere)),
        workload("Deployment", "free", pod_spec(**anywhere)),
    )
    before = pod_names(agent)
    configure(agent, disruptionBudgetTimeout="1s")

    with tainted(server):
        shutdown = shut_down(agent)

    (moved,) = evicted(shutdown)
    assert moved.startswith("free") and list(shutdown.stories.values()) == [GRACEFUL] * 5
    assert [(topic, pod.split("-")[0]) for topic, pod, _ in shutdown.report.problems] == [("override", "default/local")]
    assert "its volume default/data" in shutdown.report.pod("local")["detail"]
    come_back(lab)
    wait(lambda: sum(story[-1] == "start" for story in stories(agent, shutdown.began).values()) == 4, 60, "restarts")
    assert pod_names(agent) == before - {moved}
    assert agent.sh(f"cat {agent.kubelet_root}/pods/*/volumes/*empty-dir/*/boots") == "boot\nboot\n"


@pytest.mark.parametrize(("operation", "resource"), [("CREATE", "pods"), variant("UPDATE", "nodes")])
def test_a_webhook_s_only_pod_stays_though_no_server_tells_of_it(lab, agent, operation, resource):
    with webhook_pod.guarding(agent, operation, resource):
        shutdown = shut_down(agent)
        agent.boot()

        lab.wait_schedulable("agent", 30)
        lab.wait(lambda: webhook_pod.answers(lab), 30, "return of the webhook")
    assert not evicted(shutdown) and "may be an admission webhook" in shutdown.report.pod("gate")["detail"]


@pytest.mark.parametrize("command", [variant("drain --yes"), "poweroff --within 60s --cluster"])
def test_a_driver_takes_down_the_volume_of_pods_that_stop_in_place_and_kubelet_sets_it_up_again(lab, agent, command):
    install_csi(lab, **only_on(agent))
    user = mount(pod_spec(setup="echo $POD >>/data/starts"), "/data", claim("data"), subPath="part")
    place(lab, agent, 3, *csi_claim("data"), workload("Pod", "one", user), workload("Pod", "two", user))
    began = now()

    if command.startswith("drain"):
        assert [cli(agent, each)[0] for each in (command, "resume")] == [0, 0]
    else:
        shut_down(agent, f"k3s-shutdownd {command}")
        come_back(lab)

    wait(lambda: len((lab.san / "data/part/starts").read_text().split()) == 4, 90, "restart of both pods")
    (driver,) = [story for who, story in stories(agent, began).items() if who.startswith("csi")]
    expected = ["unpublish", "unpublish", "unstage", *GRACEFUL, "start", "stage", "publish", "publish"]
    assert [what for what in driver if what != "registered"][: len(expected)] == expected
    assert cli_json(agent, "report")["result"] == "clean"


def test_a_mount_for_a_pod_s_own_use_makes_no_infrastructure(lab, agent):
    def mounting(source, *others):
        spec = mount(pod_spec(), "/mnt", source, mountPropagation="Bidirectional")
        spec["containers"][0]["securityContext"] = {"privileged": True}
        spec["containers"] += others
        return spec

    reader = container("reader")
    reader["volumeMounts"].append({"name": "volume-2", "mountPath": "/mnt", "mountPropagation": "HostToContainer"})
    smb = pod_spec(**only_on(agent))
    smb["containers"][0]["ports"] = [{"containerPort": 445}]
    pods = [
        workload("Deployment", "scratch", mounting({"emptyDir": {}}, reader)),
        workload("Deployment", "own", mounting(host_path("/srv/san/own"), reader)),
        workload("Deployment", "controller", mounting(host_path("/srv/san/made"), container("csi-provisioner"))),
        workload("DaemonSet", "svclb", smb, labels={"svccontroller.k3s.cattle.io/svcname": "smb"}),
        workload("Deployment", "shared", mounting(host_path("/srv/san/shared"), reader)),
        workload("Deployment", "neighbour", mount(pod_spec(), "/mnt", host_path("/srv/san/shared/films"))),
    ]
    place(lab, agent, len(pods), *pods)

    assert [name for name, pod in planned(agent).items() if pod["class"] == "infrastructure"] == ["shared"]
