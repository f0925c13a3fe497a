"""An agent on Debian's own kernel, powered off by its ACPI button: in good health, with NFS dead, and starved too."""

import contextlib
import re
import subprocess
import types

import pytest

from tests.e2e.product import GRACEFUL, Shutdown, configure, leftovers, locks, only_on, package, said
from tests.lab import now, run, wait
from tests.lab.storage.csi import volume_and_claim
from tests.lab.workloads import EVIDENCE, claim, mount, pod_spec, priority_class, workload
from tests.proof import images
from tests.proof.clusters import agent_on, versions
from tests.proof.nfs_server import NfsServer, nfs_claim
from tests.proof.virtual_node import VOLUME_DEVICE, VirtualNode

RESIDENTS = ("disk", "nfs", "cni")
LINES = 20000
WRITTEN = "begin\n" + "".join(f"{number}\n" for number in range(1, LINES + 1))
PATIENCE = 300


def writer(name, **options):
    """A resident, so that the daemon has to unmount its volume. It writes when told to stop, and never syncs."""
    spec = pod_spec(setup="exec 3>/data/file; echo begin >&3", teardown=f"seq {LINES} >&3 || exit 1", **options)
    return workload("Pod", name, mount(spec, "/data", claim(name)))


def workloads(node):
    here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node.name]}
    affinity = {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}}
    return [
        priority_class("high", 1000),
        *volume_and_claim("disk", {"local": {"path": VOLUME_DEVICE, "fsType": "ext4"}, "nodeAffinity": affinity}),
        *nfs_claim("nfs"),
        workload("Deployment", "web", pod_spec()),
        writer("disk"),
        writer("nfs", priorityClassName="high", stop_signal="INT", **only_on(node)),
        workload("DaemonSet", "cni", pod_spec(**only_on(node)), labels={"k8s-app": "cilium"}),
    ]


def start(vm, *pods):
    """Boots the node, and waits until it is protected and runs these pods."""

    def running():
        started = re.findall(r" ([a-z]+)\S* start$", vm.sh(f"cat {EVIDENCE}/*.log", check=False), re.MULTILINE)
        return set(pods) <= set(started)

    vm.boot()
    vm.lab.wait_schedulable(vm.name, PATIENCE)
    wait(running, PATIENCE, "start of the pods", 2)
    vm.lab.wait_ready(len(pods), vm.name, PATIENCE)
    wait(lambda: "k3s-shutdownd" in locks(vm), PATIENCE, "lock", 2)


def needs_recovery(image):
    """ext4 sets this flag on the disk for as long as it is mounted."""
    return "needs_recovery" in run("dumpe2fs", "-h", image)


def mounts(report, fstype):
    return [entry["outcome"] for entry in report.about("mount").values() if entry["facts"].get("fstype") == fstype]


@pytest.fixture(scope="module")
def vm():
    with agent_on(images.bootable(), kind=VirtualNode, kubelet={"featureGates": {}}) as agent:
        agent.lab.servers[0].boot()
        agent.make_disk(package())
        yield agent


@pytest.fixture(scope="module")
def nfs(vm):
    server = NfsServer(vm.lab, images.bootable())
    server.serve()
    return server


@pytest.fixture(scope="module")
def healthy(vm, nfs):
    lab = vm.lab
    lab.wait_schedulable("server")
    lab.cordon("server")
    lab.apply(*workloads(vm))
    start(vm, "web", *RESIDENTS)
    lab.cordon("server", False)
    seen = types.SimpleNamespace(versions={**versions(vm), "kernel": vm.sh("uname -r").strip()})
    seen.mounts, seen.dirty_before = vm.read("/proc/1/mounts"), needs_recovery(vm.volume)
    # A second lock holds systemd back, so that what we see next is the daemon's work alone.
    vm.sh("systemd-run -q -u witness systemd-inhibit --what=shutdown --mode=delay --who=witness sleep inf")
    wait(lambda: "witness" in locks(vm), 60, "second lock", 1)

    seen.shutdown = Shutdown(vm, vm.uptime())
    vm.press_power_button()
    wait(lambda: "k3s-shutdownd" not in locks(vm), PATIENCE, "release of the lock", 3)
    seen.leftovers, seen.dirty_after = leftovers(vm), needs_recovery(vm.volume)
    vm.sh("systemctl --no-block stop witness", check=False)
    vm.wait_off(PATIENCE)

    print(*said(vm, 0, "-p", "info"), sep="\n")
    seen.report, seen.console = seen.shutdown.report, vm.console
    return seen


class TestInGoodHealth:
    def test_it_runs_cgroup_v2_and_logind_saw_the_button(self, vm, healthy, request):
        assert " /sys/fs/cgroup cgroup2 " in healthy.mounts
        assert any("Power key pressed" in entry["MESSAGE"] for entry in vm.journal("-u", "systemd-logind"))
        assert (healthy.report["trigger"], healthy.report["action"]) == ("logind", "poweroff")
        request.node.user_properties += [*healthy.versions.items(), ("seconds", round(healthy.report["duration"], 1))]

    def test_pods_stop_gracefully_in_order_and_nothing_is_left(self, healthy):
        healthy.shutdown.assert_in_order("web", *RESIDENTS)
        assert (healthy.report["result"], healthy.report.problems, healthy.leftovers) == ("clean", [], [])

    def test_the_daemon_leaves_an_ext4_volume_clean(self, vm, healthy):
        assert (healthy.dirty_before, healthy.dirty_after) == (True, False)
        assert mounts(healthy.report, "ext4") == ["unmounted"] * 2  # the device's mount, and the pod's
        run("e2fsck", "-f", "-n", vm.volume)
        assert run("debugfs", "-R", "cat /file", vm.volume) == WRITTEN

    def test_a_writer_on_a_hard_nfs_mount_keeps_its_data(self, nfs, healthy):
        assert re.search(r" nfs4 \S*,hard,", healthy.mounts)
        assert mounts(healthy.report, "nfs4") == ["unmounted"]
        assert (nfs.export / "file").read_text() == WRITTEN

    def test_systemd_shutdown_waits_for_no_process(self, healthy):
        term, kill = (
            float(re.search(rf"([\d.]+)\] systemd-shutdown\[1\]: Sending {signal} to remaining", healthy.console)[1])
            for signal in ("SIGTERM", "SIGKILL")
        )
        assert kill - term < 5
        assert not re.findall(r"Waiting for process.*|Sending SIGKILL to PID.*", healthy.console)
        assert "reboot: Power down" in healthy.console


@contextlib.contextmanager
def busy_loops(count):
    loops = [subprocess.Popen(["setpriv", "--pdeathsig=KILL", "sh", "-c", "while :; do :; done"]) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


@pytest.fixture(scope="module", params=[(0, 40), (6, 100), (6, 40)], ids=["quiet", "starved", "starved and hurried"])
def nfs_dead(vm, nfs, healthy, request):
    start(vm, *RESIDENTS)
    loops, limit = request.param
    configure(vm, shutdownGracePeriod=f"{limit // 2}s", cleanupGracePeriod=f"{limit // 2}s")

    with nfs.silent(), busy_loops(loops):
        shutdown, pressed = Shutdown(vm, vm.uptime()), now()
        vm.press_power_button()
        vm.wait_off(2 * PATIENCE)

    return types.SimpleNamespace(
        shutdown=shutdown, report=shutdown.report, off_after=now() - pressed, limit=limit, loops=loops
    )


class TestWithADeadNfsServer:
    @pytest.fixture(autouse=True)
    def _show_the_journal(self, vm, nfs_dead):
        for entry in vm.journal("-t", "k3s-shutdownd", "-p", "info", boot=vm.boot_id):
            print(entry["MESSAGE"])

    def test_the_lock_is_released_by_the_deadline(self, vm, nfs_dead, request):
        logind = vm.journal("-u", "systemd-logind", boot=vm.boot_id)
        pressed, released = (
            next(entry["at"] for entry in logind if words in entry["MESSAGE"])
            for words in ("Power key pressed", "System is powering down")
        )
        assert nfs_dead.report["duration"] <= released - pressed < nfs_dead.limit
        assert not [entry for entry in logind if "inhibitor timeout" in entry["MESSAGE"]]
        seconds = {"released after": released - pressed, "off after": nfs_dead.off_after}
        request.node.user_properties += [(name, f"{value:.1f} s") for name, value in seconds.items()]
        request.node.user_properties += [(kind, "/".join(mounts(nfs_dead.report, kind))) for kind in ("ext4", "nfs4")]

    def test_the_report_names_the_writer_and_its_mount(self, nfs_dead):
        report = nfs_dead.report
        assert report["result"] == "unclean" and report.pod("nfs")["outcome"] == "killed"
        assert mounts(report, "nfs4") in (["forced"], ["detached"])

    def test_the_other_pods_and_the_ext4_volume_come_to_no_harm(self, vm, nfs_dead):
        stories = [story for who, story in nfs_dead.shutdown.stories.items() if who != "nfs"]
        if nfs_dead.loops and nfs_dead.limit == 40 and "Runtime" in nfs_dead.report.about("note"):
            # Stopping k3s and starting containerd alone can take all the time that the pods have.
            assert [story[-2:] for story in stories] == [GRACEFUL[1:]] * 2
        else:
            assert stories == [GRACEFUL] * 2
        assert mounts(nfs_dead.report, "ext4") == ["unmounted"] * 2 and not needs_recovery(vm.volume)
        assert run("debugfs", "-R", "cat /file", vm.volume) == WRITTEN
