"""A real etcd quorum, on systemd 257. Server two is an older k3s, which doesn't wait for etcd when it exits."""

import itertools
import time

import pytest

from tests.e2e.product import (
    GRACEFUL,
    Shutdown,
    all_started,
    cli,
    cli_json,
    come_back,
    locks,
    only_on,
    place,
    power_off,
    reports,
    shut_down,
    stories,
    unwrapped,
    wait_for_pod_list,
    wait_protected,
    wait_status,
)
from tests.e2e.scenes import (
    TIERS,
    endless_job,
    keep_disks_mounted,
    reach,
    small_workload,
    start_k3s_by,
    stop_k3s,
    variant,
    watch_for_phase,
)
from tests.lab import Lab, containers, etcd, is_ready, now, wait
from tests.lab.add_ons import kube_vip
from tests.lab.api import url
from tests.lab.workloads import pod_spec, priority_class, workload

NAMES = ("one", "two", "three")


def make_lab():
    lab = Lab("trixie", quick=True)
    for name in NAMES:
        lab.add(name, "server", waits_for_etcd=name != "two")
    return lab, NAMES


@pytest.fixture
def servers(lab):
    """k3s labels its etcd members."""
    lab.kubectl("label", "--overwrite", "nodes", "--all", "node-role.kubernetes.io/etcd=true")
    return lab.servers


@pytest.mark.parametrize(
    ("gap", "boot_order"), [(0, (2, 0, 1)), variant(20, (0, 2, 1))], ids=["together", "20 s apart"]
)
def test_a_whole_cluster_powers_off_and_comes_back(lab, servers, gap, boot_order):
    members = lab.etcd_members()
    lab.apply(
        priority_class("db", 1000),
        workload("DaemonSet", "net", pod_spec(0.5, priorityClassName="system-node-critical")),
    )
    for node in servers:
        lab.apply(
            workload("Deployment", f"web-{node.name}", pod_spec(0.5, **only_on(node))),
            workload(
                "StatefulSet",
                f"db-{node.name}",
                pod_spec(1, stop_signal="INT", priorityClassName="db", **only_on(node)),
            ),
        )
    lab.wait_ready(9)
    for node in servers:
        wait(lambda node=node: all_started(lab, node), 30, "start of every container")
        wait_for_pod_list(node, 3)

    shutdowns = []
    for node in servers:
        time.sleep(gap if shutdowns else 0)
        shutdowns.append(Shutdown(node, now()))
        node.sh("systemctl poweroff")
    for shutdown in shutdowns:
        shutdown.node.wait_off(120)
        shutdown.assert_in_order("web", "db", "net")
        assert set(shutdown.report.problems) <= {("note", "API", "degraded")}

    for index in boot_order:
        servers[index].boot()
        time.sleep(3)
    for name in NAMES:
        lab.wait_schedulable(name)
    assert lab.etcd_members() == members


@pytest.mark.variant
@pytest.mark.parametrize("phase", ["evict", "stop residents"])
def test_a_shutdown_that_is_called_off_is_undone_and_the_next_is_protected(lab, servers, phase):
    node = servers[2]
    small_workload(lab, node, flush=2)
    watcher = watch_for_phase(node, phase)
    node.sh("systemctl reboot --when=+1s")
    reach(watcher)

    called_off = now()
    node.sh("shutdown -c")

    wait(lambda: [report["result"] for report in reports(node)] == ["called-off"], 30, "record of it")
    lab.wait_schedulable(node.name, 30)
    assert now() - called_off < 30 and locks(node) == ["k3s-shutdownd"]
    assert node.sh("pgrep -cx containerd") == "1\n"

    lab.clear()
    small_workload(lab, node)
    shutdown = shut_down(node)
    shutdown.assert_in_order(*TIERS)
    assert (shutdown.report["action"], shutdown.report.problems, shutdown.leftovers) == ("poweroff", [], [])
    lab.wait(lambda: not lab.ready_endpoints(node.name), 30, "withdrawal of the endpoints")


@pytest.mark.variant
@pytest.mark.parametrize(("name", "passes_on"), [("one", True), ("two", False)], ids=["newer", "older"])
def test_only_the_newer_k3s_passes_on_the_lead_of_etcd_when_it_exits(lab, name, passes_on):
    """Of the lab's stand-in. An election would take 5 s."""
    etcd.make_leader(lab.nodes[name])
    stop_k3s(lab.nodes[name])
    assert (etcd.leader(lab) is not None) == passes_on


@pytest.mark.variant
def test_a_soft_reboot_is_a_shutdown_and_a_return(lab, servers):
    node = servers[2]
    small_workload(lab, node, flush=0.1)
    keep_disks_mounted(node)
    began = now()

    node.sh("systemctl soft-reboot")

    wait(lambda: any(what == "start" for *_, what in node.evidence(began)), 120, "return of the residents")
    lab.wait_schedulable(node.name, 60)
    wait_protected(node)
    assert [story[:3] for story in stories(node, began).values()] == [GRACEFUL] * 5
    assert [(report["action"], report["result"]) for report in reports(node)] == [("soft-reboot", "clean")]
    assert cli_json(node, "status")["state"] == "protected"


@pytest.mark.variant
def test_a_server_with_only_etcd_counts_the_servers_and_waits_for_none(lab, servers):
    node = servers[2]
    start_k3s_by(node, "/usr/local/bin/k3s server --disable-apiserver")
    wait_protected(node)
    small_workload(lab, node, flush=0.1)
    assert cli(node, "check --wait 30s")[0] == 0

    shutdown = shut_down(node)

    shutdown.assert_in_order(*TIERS)
    assert shutdown.report.problems == [] and shutdown.report.pod("db")["facts"]["method"] == "evicted"


@pytest.mark.variant
def test_kube_vip_lets_go_of_its_address_with_the_api(lab, servers):
    def longest_silence():
        node = wait(lambda: kube_vip.holder(lab), 30, "holder")
        wait_for_pod_list(node, 2)
        with kube_vip.polling(lab) as answers:
            shutdown = power_off(node)
        return shutdown, max(later - earlier for earlier, later in itertools.pairwise(answers))

    lab.apply(workload("DaemonSet", "slow", pod_spec(8)))
    lab.wait_ready(3)
    with kube_vip.floating(lab):
        shutdown, ours = longest_silence()
        come_back(lab)
        lab.wait_ready(6)
        kube_vip.holder(lab).sh("systemctl stop k3s-shutdownd k3s-shutdownd-hook")
        _, plain = longest_silence()

    print(f"The address didn't answer for {ours:.2f} s, and for {plain:.2f} s in a plain power-off.")
    assert ours < plain + 0.6 and shutdown.report.problems == []
    assert shutdown.times("kube-vip", "clean")[0] < shutdown.times("slow", "prestop")[0]


@pytest.mark.variant
def test_a_ups_powers_off_in_order_under_a_block_lock(lab, servers):
    """systemd 257 asks polkit even for root, and these nodes have none."""
    node = servers[2]
    small_workload(lab, node)
    node.sh("systemd-run --unit apt systemd-inhibit --what=shutdown --who=apt sleep inf")
    wait(lambda: "apt" in locks(node), 10, "block lock")
    shutdown = Shutdown(node, now())

    assert "Powering off" in node.sh("k3s-shutdownd poweroff --within 60s", check=False)

    node.wait_off(60)
    shutdown.assert_in_order(*TIERS)
    assert shutdown.report.problems == [] and shutdown.report["deadline"] <= 60


@pytest.mark.variant
def test_the_servers_are_counted_by_the_slices_and_a_refusal_is_said(lab, servers):
    def plan_of_a_fresh_daemon():
        node.sh("systemctl stop k3s-shutdownd; rm /run/k3s-shutdownd/pods.json")
        return cli(node, "plan")[1]

    node, role, began = servers[0], url("clusterrole", "system:node-proxier"), now()
    place(lab, node, 1, workload("Deployment", "alone", pod_spec(), annotations={"k3s-shutdownd/hand-over": "false"}))
    assert "stops, then moves" in plan_of_a_fresh_daemon()
    ours = [event for event in lab.audit(began) if event["userAgent"].startswith("k3s-shutdownd")]
    assert ours and not any(event.get("objectRef", {}).get("resource") == "endpoints" for event in ours)

    rules = lab.api("GET", role)["rules"]
    lab.api("PATCH", role, {"rules": [rule for rule in rules if "endpointslices" not in rule["resources"]]})
    try:
        wait(lambda: "the API servers are unknown" in cli(node, "plan")[1], 10, "word of the refusal")
        assert "stops, then moves" in cli(node, "plan")[1] and "API servers" in cli(node, "check")[1]
    finally:
        lab.api("PATCH", role, {"rules": rules})


@pytest.mark.variant
def test_a_pod_stays_if_k3s_has_imported_its_image_only_here(lab, servers):
    node, name = servers[2], "lab.test/only-here:1"
    node.put(f"{node.data_dir}/agent/images/own.tar", containers.archive(node.disk.layers[-1], {name: {"User": "0"}}))
    node.sh(f"rm {node.data_dir}/agent/images/imported; systemctl restart k3s")
    spec = pod_spec()
    spec["containers"][0]["image"] = name
    place(lab, node, 1, workload("StatefulSet", "own", spec))

    assert "only-here@sha256:" in lab.get("pod", "own-0")["status"]["containerStatuses"][0]["imageID"]
    assert shut_down(node).report.pod("own")["facts"]["method"] == "in place"


@pytest.mark.variant
def test_a_node_under_maintenance_that_goes_down_in_mid_drain_counts_for_the_quorum(lab, servers):
    one, _, three = servers
    place(lab, one, 2, endless_job(one), workload("StatefulSet", "db", pod_spec(**only_on(one))))
    lab.kubectl("annotate", "node", "three", "k3s-shutdownd/maintenance=disk")
    # Resetting the cluster cuts every server's power, and no turn begins for two minutes after such an outage.
    one.sh("rm -f /run/k3s-shutdownd/api.json")
    began, waiter = now(), one.spawn("exec k3s-shutdownd reboot --yes")
    try:
        wait_status(one, "still running: default/job")
        power_off(three)
        output = unwrapped(waiter.communicate(timeout=30)[0])
    finally:
        lab.kubectl("annotate", "node", "three", "k3s-shutdownd/maintenance-")

    assert waiter.returncode == 1 and "lose its quorum" in output.splitlines()[-1]
    assert stories(one, began) == {}


@pytest.mark.variant
@pytest.mark.usefixtures("spoils_the_cluster")
def test_check_and_retire_guard_the_quorum(lab, servers):
    def quorum():
        return next(finding["level"] for finding in cli_json(one, "check")["findings"] if finding["check"] == "quorum")

    one, two, three = servers
    assert quorum() == "ok"
    shut_down(three)
    lab.wait(lambda: not is_ready(lab.node("three")), 30, "NotReady")
    assert quorum() == "error"
    code, output = cli(one, "retire --yes")
    assert code == 1 and "no quorum" in output and one.sh("systemctl is-active k3s") == "active\n"
    come_back(lab)
    wait_protected(two)

    code, output = cli(one, "retire --yes")
    assert (code, lab.node("one")) == (0, {}), output
    assert one.sh("systemctl is-enabled k3s", check=False) == "disabled\n" and "new, empty cluster" in output
