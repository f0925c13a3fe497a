"""A cluster of one, whose kubelet directory is a symlink."""

import pytest

from tests.e2e.product import (
    GRACEFUL,
    assert_stopped_in_order,
    cli,
    cli_json,
    come_back,
    configure,
    findings,
    place,
    power_off,
    said,
    shut_down,
    shutting_down,
)
from tests.e2e.scenes import TIERS, holding, small_workload, start_k3s_by, stop_k3s
from tests.lab import Lab, now, stock, wait, webhook_pod
from tests.lab.devices import install_device_plugin, with_device
from tests.lab.workloads import EVIDENCE, budget, mount, pod_spec, priority_class, service_account, workload


def make_lab():
    lab = Lab(quick=True)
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


@pytest.mark.variant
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


@pytest.mark.variant
def test_the_api_is_never_had_at_the_price_of_data_the_order_or_a_webhook(lab, server):
    own = {"serviceAccountName": "own"}
    connected = holding("$KUBERNETES_SERVICE_HOST", 443)
    lab.apply(*service_account("own"), priority_class("db", 1000), budget("memory", "memory", minAvailable=1))
    with webhook_pod.guarding(server, "CREATE", "pods", port=8443, account="own"):
        pods = {
            "memory": mount(pod_spec(**own), "/scratch", {"emptyDir": {"medium": "Memory"}}),
            "disk": mount(pod_spec(setup="touch /scratch/file", **own), "/scratch", {"emptyDir": {}}),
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


def starts(node, since):
    return sorted(who.split("-")[0] for _, who, what in node.evidence(since) if what == "start")


def test_work_that_exits_with_0_when_it_is_interrupted_runs_again(lab, server):
    place(
        lab,
        server,
        4,
        workload("Job", "never", pod_spec()),
        workload("Job", "again", pod_spec(restartPolicy="OnFailure")),
        workload("Job", "spent", pod_spec(), backoffLimit=0),
        workload("Pod", "bare", pod_spec(restartPolicy="OnFailure")),
    )
    warnings = [each["message"] for each in cli_json(server, "plan")["findings"] if each["check"] == "jobs"]
    assert [each.split()[0] for each in warnings] == ["default/spent"]

    report = power_off(server).report

    assert all("interrupted" in report.pod(name)["detail"] for name in ("never", "again", "spent", "bare"))
    booted = now()
    come_back(lab)
    wait(lambda: {"again", "bare", "never"} <= set(starts(server, booted)), 60, "second run")
    assert not [job for job in lab.get("jobs")["items"] if job["status"].get("succeeded")]


@pytest.mark.variant
def test_a_job_may_finish_first(lab, server):
    spec = pod_spec(setup="(until [ -e /evidence/done ]; do sleep 0.1; done; kill -KILL $idle) &")
    place(lab, server, 2, workload("Job", "backup", spec), workload("Pod", "db", pod_spec()))
    configure(server, jobCompletionTimeout="30s")

    with shutting_down(server) as shutdown:
        wait(lambda: "default/backup" in server.console, 10, "word of it")
        server.sh(f"sleep 3; touch {EVIDENCE}/done")

    assert sorted(shutdown.stories.values()) == [["clean"], GRACEFUL] and shutdown.released_after < 25
    assert shutdown.times("backup", "clean") < shutdown.times("db", "prestop")
    come_back(lab)
    lab.wait(lambda: lab.get("job", "backup")["status"].get("succeeded"), 30, "the Job's end")


@pytest.mark.variant
def test_a_device_plugin_that_is_late_at_boot_leaves_no_dead_pod(lab, server):
    install_device_plugin(server, seconds_to_register=8)
    lab.apply(workload("Deployment", "user", with_device(pod_spec())), workload("Pod", "bare", with_device(pod_spec())))
    lab.wait_ready(3, "server", 60)
    assert "default/bare fails for good" in cli(server, "plan")[1]

    booted = power_off(server).began
    come_back(lab)

    wait(lambda: "user" in starts(server, booted), 90, "return of the Deployment")
    dead = [pod["metadata"]["name"] for pod in lab.pods() if pod["status"]["phase"] in ("Failed", "Succeeded")]
    assert dead == ["bare"] and any("kubelet had refused" in line for line in said(server, booted))


@pytest.mark.variant
def test_a_server_without_an_agent_waits_for_nothing(lab, server):
    start_k3s_by(server, "/usr/local/bin/k3s server --disable-agent")
    lab.kubectl("delete", "node", "server")  # Such a server never registers one.
    assert "unknown" in findings(server, "quorum")[0]

    report = power_off(server).report

    assert report.problems == [] and report.about("phase")["fence"]["duration"] < 2
