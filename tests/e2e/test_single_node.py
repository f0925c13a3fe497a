"""A cluster of one, whose kubelet directory is a symlink."""

from tests.e2e.product import assert_stopped_in_order, cli, cli_json, come_back, power_off, shut_down
from tests.e2e.scenes import TIERS, small_workload, stop_k3s
from tests.lab import Lab, now, wait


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
