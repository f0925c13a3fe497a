"""A cluster of one, whose kubelet directory is a symlink."""

from tests.e2e.product import assert_stopped_in_order, cli, cli_json, come_back, place, power_off, shut_down
from tests.e2e.scenes import TIERS, small_workload, stop_k3s
from tests.lab import Lab, now, stock, wait, webhook_pod
from tests.lab.workloads import budget, mount, pod_spec, priority_class, service_account, workload


def make_lab():
    lab = Lab()
    server = lab.add("server", args=["--kubelet-arg=root-dir=/var/lib/rancher/link"])
    server.disk.binds["/var/lib/rancher/real"] = server.disk.binds.pop(server.kubelet_root)
    server.put("/var/lib/rancher/.keep", "")
    server.path("/var/lib/rancher/link").symlink_to("real")
    return lab, ["server"]


def test_pods_stop_in_place_in_the_same_order_and_start_again(lab, server):
    small_workload(lab, server)
    uids = {pod["metadata"]["uid"] for pod in lab.pods()}
    assert {pod["method"] for pod in cli_json(server, "plan")["pods"]} == {"in place"}
    assert "last server" in cli(server, "retire --yes")[1]

    shutdown = shut_down(server)

    shutdown.assert_in_order(*TIERS)
    report = shutdown.report
    assert (report.problems, shutdown.leftovers) == ([], []) and "stopInPlace" in report.about("note")
    assert sum(path.startswith("/var/lib/rancher/real/pods/") for path in report.about("mount")) == 10
    booted = now()
    come_back(lab)
    wait(lambda: sum(what == "start" for *_, what in server.evidence(booted)) == 5, 60, "restart of every pod")
    lab.wait(lambda: len(lab.ready_endpoints("server")) == 5, 60, "return of the endpoints")
    assert {pod["metadata"]["uid"] for pod in lab.pods()} == uids


def test_the_stop_hook_needs_neither_k3s_nor_its_api(lab, server):
    small_workload(lab, server)
    stop_k3s(server)

    shutdown = power_off(server, "systemctl start --no-block poweroff.target")

    shutdown.assert_in_order(*TIERS)
    assert shutdown.report.problems == []


def test_a_rehearsal_ends_with_every_pod_running_again(lab, server):
    small_workload(lab, server)
    began = now()

    assert [cli(server, command)[0] for command in ("check", "drain --yes")] == [0, 0]
    assert_stopped_in_order(server, began, *TIERS)
    assert cli(server, "resume")[0] == 0

    lab.wait_schedulable("server", 10)
    wait(lambda: sum(what == "start" for *_, what in server.evidence(began)) == 5, 60, "restart of every pod")


def test_priority_decides_whatever_the_owner_and_dns_outlives_all_but_the_network(lab, server):
    stock.deploy(server, with_traefik=False)
    network = workload("DaemonSet", "cni", pod_spec(), labels={"k8s-app": "cilium"})
    low, high = workload("DaemonSet", "low", pod_spec(0.5)), pod_spec(0.5, priorityClassName="db")
    top = workload("Pod", "top", pod_spec(0.5, priorityClassName="system-node-critical"))
    storage = workload("Pod", "engine", pod_spec(0.5, hostNetwork=True), labels={"app": "rook-ceph-osd"})
    place(lab, server, 6, priority_class("db", 1000), network, low, workload("Deployment", "high", high), top, storage)

    began = shut_down(server).began

    events = [(who.split("-")[0], what) for _, who, what in server.evidence(began) if what != "prestop"]
    order = ("low", "high", "top", "engine", "coredns", "cni")
    assert events == [(name, what) for name in order for what in ("signal", "clean")]


def test_the_api_is_never_had_at_the_price_of_data_the_order_or_a_webhook(lab, server):
    own = {"serviceAccountName": "own"}
    connected = "until nc $KUBERNETES_SERVICE_HOST 443 -e sleep inf; do sleep 0.2; done &"
    lab.apply(*service_account("own"), priority_class("db", 1000), budget("memory", "memory", minAvailable=1))
    with webhook_pod.guarding(server, "CREATE", "pods", port=8443, account="own"):
        pods = {
            "memory": mount(pod_spec(**own), "/scratch", {"emptyDir": {"medium": "Memory"}}),
            "disk": mount(pod_spec(**own), "/scratch", {"emptyDir": {}}),
            "later": pod_spec(priorityClassName="db", **own),
            "tokenless": pod_spec(automountServiceAccountToken=False, **own),
            "connected": pod_spec(setup=connected),
        }
        place(lab, server, 6, *(workload("Deployment", name, spec) for name, spec in pods.items()))
        without = {pod["name"].split("-")[0] for pod in cli_json(server, "plan")["pods"] if pod["givesUp"]}

        shutdown = shut_down(server)
        come_back(lab)
        lab.wait_ready(6, "server", 60)

    details = {name: shutdown.report.pod(name)["detail"] for name in (*pods, "gate")}
    assert {name for name, detail in details.items() if detail.startswith("evicted")} == {"memory", "connected"}
    assert {name for name, detail in details.items() if "without the API" in detail} == without
    assert without == {"disk", "later", "gate"} and shutdown.report.problems == []
