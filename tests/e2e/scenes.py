"""Workloads and mishaps that several tests, and the soak, share."""

import contextlib
import time

import pytest

from tests.e2e.product import GRACEFUL, come_back, leases, only_on, place, shutting_down, wait_for_pod_list
from tests.lab import drop_api, refuse_api, throttle_api, wait
from tests.lab.k3s import LEASES
from tests.lab.workloads import EVIDENCE, pod_spec, priority_class, service, workload

SERVE = "httpd -p 80 -h /info"
UNTIL_GO = "until [ -e /evidence/go ]; do sleep 0.1; done"
TIERS = ("web", "db", "net", "cni")
PHASES = (
    "fence",
    "evict",
    "release volumes",
    "stop k3s",
    "stop residents",
    "unmount volumes",
    "stop infrastructure",
    "sweep",
    "seal",
)
API_FAULTS = {"refuses": refuse_api, "drops": drop_api, "throttles": lambda node: throttle_api(node.lab, node)}
KILLING_LINES = (
    "KillMode=mixed",
    "KillMode=control-group",
    "ExecStopPost=/bin/sh -c 'pkill -KILL -f containerd-shim; pkill -KILL -f /[e]vidence/; true'",
)
AWAIT_PHASE = """
import json, os, sys, time
phase, delay, signal = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
daemon = json.load(open("/run/k3s-shutdownd/daemon.json"))["pid"]
print("watching", flush=True)
path = "/run/k3s-shutdownd/progress.jsonl"
while not (os.path.exists(path) and f'"name": "{phase}"' in open(path).read()):
    time.sleep(0.002)
time.sleep(delay)
os.kill(daemon, signal)
print("reached", flush=True)
"""


def variant(*values, **options):
    """A further case of a test, which CI has no time for."""
    return pytest.param(*values, marks=pytest.mark.variant, **options)


def holding(address, port=80):
    """A shell command that keeps a connection open, as a pool would."""
    # A try that precedes kube-proxy's rule is never answered: conntrack sends its retransmissions the same way.
    return f"until nc -w 1 {address} {port} -e sleep inf; do sleep 0.2; done &"


def until_go(node, **spec):
    """A pod that ends by itself once the test has touched `go` among the node's evidence."""
    node.sh(f"rm -f {EVIDENCE}/go")
    return pod_spec(setup=f"({UNTIL_GO}; kill -KILL $idle) &", **spec)


def endless_job(node):
    return workload("Job", "job", until_go(node))


def app_and_database(app_node, database_node, flush):
    """At the same priority, and connected through a Service."""
    lab = app_node.lab
    place(lab, database_node, 1, workload("StatefulSet", "db", pod_spec(flush, setup=SERVE)), service("db"))
    address = lab.get("service", "db")["spec"]["clusterIP"]
    place(lab, app_node, 1, workload("Deployment", "app", pod_spec(flush, setup=holding(address))))
    wait_for_connection(database_node)


def wait_for_connection(node):
    """To a pod there that runs `SERVE`."""
    connected = "for p in $(pgrep httpd); do nsenter -t $p -n ss -Ht state established; done"
    wait(lambda: node.sh(connected, check=False), 30, "connection", 0.2)


def small_workload(lab, node, flush=0.5):
    """Two movable tiers, a resident and a piece of infrastructure."""
    cni = workload("DaemonSet", "cni", pod_spec(flush, **only_on(node)), labels={"k8s-app": "cilium"})
    place(
        lab,
        node,
        5,
        priority_class("db", 1000),
        workload("Deployment", "web", pod_spec(flush), 2),
        workload("StatefulSet", "db", pod_spec(flush, stop_signal="INT", priorityClassName="db")),
        workload("DaemonSet", "net", pod_spec(flush, priorityClassName="system-node-critical", **only_on(node))),
        cni,
        *map(service, TIERS),
    )
    wait_for_pod_list(node, 5)


def watch_for_phase(node, phase, delay=0.0, signal=0):
    """From inside the node, since some phases last a millisecond. Then it signals the daemon."""
    node.put("/root/await_phase.py", AWAIT_PHASE)
    watcher = node.spawn(f"exec python3 /root/await_phase.py '{phase}' {delay} {int(signal)}")
    assert watcher.stdout.readline() == "watching\n"
    return watcher


def reach(watcher):
    assert watcher.communicate(timeout=120)[0] == "reached\n"


def break_containerd(node):
    """The running one lives on, but no other can start."""
    node.sh(f"mount --bind /usr/bin/false {node.data_dir}/data/0123abcd/bin/containerd")


def stop_k3s(node):
    node.sh(f"systemctl stop {node.unit}")


def edit_k3s_unit(node, lines):
    """Until the next boot."""
    node.put(f"/run/systemd/system/{node.unit}.service.d/edit.conf", f"[Service]\n{lines}\n")
    node.sh("systemctl daemon-reload")


def start_k3s_by(node, command):
    edit_k3s_unit(node, f"ExecStart=\nExecStart={command}")
    node.sh(f"systemctl restart {node.unit} k3s-shutdownd")


def fill_run(node):
    node.sh("mount -o remount,size=$(($(df --output=used /run | tail -1) + 256))k /run")
    assert "No space" in node.sh("cat /dev/zero >/run/fill", check=False)


def crash_loop_k3s(node):
    drop_in = "[Service]\nExecStartPre=/bin/false\nRestartSec=1\n[Unit]\nStartLimitIntervalSec=0\n"
    node.put(f"/run/systemd/system/{node.unit}.service.d/crash.conf", drop_in)
    node.sh(f"systemctl daemon-reload; systemctl kill --kill-who=main -s KILL {node.unit}")
    time.sleep(1.5)


def assert_nothing_repeated(shutdown):
    """A hook that died with the daemon may be missing, and is then on the record."""
    cut_off = [subject.split("/")[1] for subject in shutdown.report.about("hook")]
    assert len(shutdown.stories) == 5
    for who, story in shutdown.stories.items():
        assert story == GRACEFUL or (who in cut_off and story == ["signal", "clean"]), who


@contextlib.contextmanager
def cni_changed(node, old, new):
    """On disk, so that it lasts through a reboot."""
    file = node.path(f"{node.data_dir}/agent/etc/cni/net.d/10-lab.conflist")
    original = file.read_text()
    assert old in original
    file.write_text(original.replace(old, new))
    try:
        node.sh(f"systemctl restart {node.unit}")
        yield
    finally:
        file.write_text(original)


def assert_addresses_are_freed_after_boot(node):
    """With the leases on disk, as k3s has them. kubelet collects the sandboxes of deleted pods once a minute."""
    lab, on_disk = node.lab, "/var/lib/rancher/leases"
    with cni_changed(node, LEASES, on_disk):
        place(lab, node, 3, workload("Deployment", "moves", pod_spec(), 2), workload("Pod", "stays", pod_spec()))
        old = leases(node, on_disk)
        with shutting_down(node) as shutdown:
            shutdown.await_release()
            assert len(old) == 3 and old & leases(node, on_disk)
        come_back(lab)
        wait(lambda: not old & leases(node, on_disk), 150, "return of the addresses", 1)


def keep_disks_mounted(node):
    """For a soft reboot. They are in no fstab, so nothing would mount them again."""
    for unit in node.sh(f"systemd-escape --path --suffix=mount {' '.join(node.disk.binds)}").split():
        node.put(f"/run/systemd/system/{unit}.d/keep.conf", "[Unit]\nDefaultDependencies=no\n")
    node.sh("systemctl daemon-reload")
