"""Volumes and mounts."""

import pytest

from tests.e2e.product import (
    GRACEFUL,
    cli,
    cli_json,
    configure,
    install,
    leftovers,
    only_on,
    place,
    power_off,
    shut_down,
    shutting_down,
)
from tests.e2e.scenes import variant
from tests.lab import is_ready, now, wait
from tests.lab.storage import csi_claim, fuse_claim, fuse_server, fuse_writer, install_csi, postgres
from tests.lab.workloads import claim, host_path, mount, pod_spec, priority_class, workload

PODS = "/var/lib/kubelet/pods"
PLUGINS = "/var/lib/kubelet/plugins/kubernetes.io/csi"


@pytest.fixture
def pod_dir(lab, agent):
    """The directory of a running pod. kubelet leaves alone what it doesn't know of in there."""
    place(lab, agent, 1, workload("Pod", "user", pod_spec()))
    return f"{PODS}/{lab.get('pod', 'user')['metadata']['uid']}"


def mount_points(node):
    return [line.split(" ")[4].replace("\\040", " ") for line in node.read("/proc/1/mountinfo").splitlines()]


def test_postgresql_under_load_moves_without_crash_recovery_or_a_lost_row(lab, agent):
    install_csi(lab)
    lab.cordon("server")
    database = postgres(lab)
    lab.cordon("server", False)
    assert database.node == "agent"

    with database.load() as acknowledged:
        wait(lambda: len(acknowledged) > 100, 30, "load")
        shutdown = shut_down(agent)
        database.wait_up(30)
        moved_after = now() - shutdown.began

    assert database.node == "server" and moved_after < 30
    assert set(acknowledged) <= database.rows()
    log = database.log()
    assert log.count("database system was shut down at") == 2 and "recovery" not in log and "interrupted" not in log
    assert [entry["outcome"] for entry in shutdown.report.about("volume").values()] == ["released"]
    assert not lab.node("agent")["status"].get("volumesInUse")
    assert (shutdown.report.problems, shutdown.leftovers) == ([], [])


@pytest.mark.variant
def test_a_slow_driver_outlives_a_user_of_higher_priority(lab, agent):
    install_csi(lab, unstage_seconds=10, **only_on(agent))
    user = mount(pod_spec(0.5, priorityClassName="db"), "/data", claim("data"))
    place(lab, agent, 2, priority_class("db", 1000), *csi_claim("data"), workload("Deployment", "user", user))

    shutdown = shut_down(agent)

    order = [what for _, _, what in agent.evidence(shutdown.began)]
    assert order == [*GRACEFUL, "unpublish", "unstage", *GRACEFUL]
    assert shutdown.times("csi", "unstage")[0] - shutdown.times("csi", "unpublish")[0] >= 10
    stopped_k3s = next(e for e in agent.journal("PHASE=release volumes", since=shutdown.began) if "VOLUME" in e)
    assert stopped_k3s["OUTCOME"] == "released"
    assert (shutdown.report.problems, shutdown.leftovers) == ([], [])


@pytest.mark.variant
def test_a_resident_s_csi_volume_is_unmounted_before_its_driver_stops_and_nothing_is_waited_for(lab, agent):
    install_csi(lab, **only_on(agent))
    user = mount(pod_spec(0.5, setup="echo kept >/data/canary"), "/data", claim("data"))
    place(lab, agent, 2, *csi_claim("data"), workload("Pod", "user", user))

    shutdown = shut_down(agent)

    report = shutdown.report
    csi_mounts = [entry for path, entry in report.about("mount").items() if "csi/" in path]
    assert [(entry["phase"], entry["outcome"]) for entry in csi_mounts] == [("unmount volumes", "unmounted")] * 2
    assert report.about("phase")["release volumes"]["outcome"] == "skipped"
    assert [entry["facts"]["claim"] for entry in csi_mounts] == ["default/data"] * 2
    assert report.pod("csi")["phase"] == "stop infrastructure"
    assert (report.problems, shutdown.leftovers, (lab.san / "data/canary").read_text()) == ([], [], "kept\n")


@pytest.mark.parametrize("kind", ["Deployment", variant("Pod")])
def test_a_writer_stops_then_its_mount_goes_then_the_pod_that_serves_it(lab, agent, kind):
    """The server looks for the writer's mount at the moment of its hook."""
    look = "cut -d' ' -f5 /host/1/mountinfo | grep -c local-volume >/srv/san/share/mounts-at-hook; true"
    server = fuse_server("share", "agent", prestop=look)
    mount(server["spec"]["template"]["spec"], "/host", host_path("/proc"))
    place(lab, agent, 2, server, *fuse_claim("share", "agent"), workload(kind, "writer", fuse_writer("share")))

    shutdown = shut_down(agent)

    shutdown.assert_in_order("writer", "share")
    assert (lab.san / "share/mounts-at-hook").read_text() == "0\n"
    assert (lab.san / "share/data/file").read_text() == "begin\nend\n"
    assert (shutdown.report.problems, shutdown.leftovers) == ([], [])


@pytest.mark.variant
def test_on_a_longhorn_node_ready_false_waits_for_the_unmount(lab, agent):
    engine = workload("Pod", "engine", pod_spec(1), labels={"longhorn.io/component": "instance-manager"})
    place(lab, agent, 2, engine, workload("Pod", "user", pod_spec(2)))
    assert [d["setting"] for d in cli_json(agent, "plan")["decisions"] if d["applies"]] == ["deferNotReady"]

    shutdown = shut_down(agent)

    shutdown.assert_in_order("user", "engine")
    ours = [event for event in lab.audit(shutdown.began) if event["userAgent"].startswith("k3s-shutdownd")]
    not_ready = next(event for event in ours if event["requestURI"] == "/api/v1/nodes/agent/status")
    assert not_ready["at"] > shutdown.times("user", "clean")[0] and not is_ready(lab.node("agent"))
    assert "Longhorn" in shutdown.report.about("note")["deferNotReady"]["detail"]


def test_a_frozen_mount_delays_neither_the_others_nor_the_deadline(lab, agent, pod_dir):
    configure(agent, shutdownGracePeriod="5s", cleanupGracePeriod="7s")
    for number in range(6):
        source, target = f"/srv/san/disk{number}", f"{pod_dir}/extra/{number}"
        agent.sh(f"mkdir -p {source} {target}; echo kept >{source}/canary")
        agent.sh(f"systemd-run -q -u fuse{number} -p Type=forking bindfs {source} {target}")
    agent.sh("systemctl kill -s STOP fuse3")

    with shutting_down(agent) as shutdown:
        shutdown.await_release()
        agent.sh("systemctl kill -s KILL fuse3")

    mounts = {path[-1]: entry for path, entry in shutdown.report.about("mount").items() if "/extra/" in path}
    frozen = mounts.pop("3")
    assert [entry["outcome"] for entry in mounts.values()] == ["unmounted"] * 5
    assert max(entry["at"] for entry in mounts.values()) < frozen["at"] - 2
    assert frozen["outcome"] in ("forced", "detached") and "frozen" in frozen["detail"]
    assert shutdown.released_after < 12 and shutdown.leftovers == [] and shutdown.report["result"] == "unclean"
    assert [(lab.san / f"disk{number}/canary").read_text() for number in range(6)] == ["kept\n"] * 6


def test_a_pod_s_process_that_holds_a_mount_is_ended_and_a_host_s_is_only_named(lab, agent, pod_dir):
    uid = pod_dir.rpartition("/")[2].replace("-", "_")
    agent.sh(f"""
        set -e
        for name in pods hosts; do
            mkdir -p {pod_dir}/extra/$name; mount -t tmpfs $name {pod_dir}/extra/$name
            systemd-run -q -u $name -p WorkingDirectory={pod_dir}/extra/$name \\
                $([ $name = hosts ] || echo --slice=kubepods-besteffort-pod{uid}.slice) sleep inf
        done
    """)
    pids = {name: agent.sh(f"systemctl show -P MainPID {name}").strip() for name in ("pods", "hosts")}

    with shutting_down(agent) as shutdown:
        shutdown.await_release()
        assert agent.sh("pgrep -fx '/usr/bin/sleep inf'").split() == [pids["hosts"]]

    mounts = shutdown.report.about("mount")
    assert mounts[f"{pod_dir}/extra/pods"]["outcome"] == "unmounted"
    assert shutdown.report.about("process")[f"sleep[{pids['pods']}]"]["outcome"] == "killed"
    assert mounts[f"{pod_dir}/extra/hosts"]["outcome"] == "detached"
    assert f"sleep[{pids['hosts']}]" in mounts[f"{pod_dir}/extra/hosts"]["detail"]


def test_every_kind_of_mount_goes_and_every_canary_outlives_a_drain_a_failed_unmount_and_a_purge(lab, agent):
    spec = mount(pod_spec(), "/sub", host_path("/srv/san/subpath"), subPath="part")
    place(lab, agent, 1, workload("Pod", "user", spec))
    pod_dir = f"{PODS}/{lab.get('pod', 'user')['metadata']['uid']}"
    ours = {
        "old-staging": f"{PLUGINS}/pv/data/globalmount",
        "new-staging": f"{PLUGINS}/some.driver/{'a' * 64}/globalmount",
        "space": f"{pod_dir}/extra/with space",
        "lower": f"{pod_dir}/extra/stacked",
        "upper": f"{pod_dir}/extra/stacked",
    }
    foreign = {"similar": "/var/lib/kubelet-data/pods/x", "storage": f"{agent.data_dir}/storage/pvc"}
    for name, target in {**ours, **foreign}.items():
        agent.sh(f"""
            mkdir -p /srv/san/{name} '{target}'; echo kept >/srv/san/{name}/canary
            mount --bind --make-private /srv/san/{name} '{target}'
        """)
    agent.sh(f"""
        set -e
        echo kept >/srv/san/subpath/part/canary
        mkdir -p {PLUGINS}/volumeDevices/publish/data; touch {PLUGINS}/volumeDevices/publish/data/uid
        mount --bind /dev/null {PLUGINS}/volumeDevices/publish/data/uid
        mkdir -p /run/gone {pod_dir}/extra/deleted; mount --bind /run/gone {pod_dir}/extra/deleted; rmdir /run/gone
        # A host's tree with a mount inside, bound whole: the inner mounts are peers.
        mkdir -p /run/host/inner {pod_dir}/extra/tree
        mount -t tmpfs inner /run/host/inner; echo kept >/run/host/inner/canary
        mount --rbind /run/host {pod_dir}/extra/tree
        # The same, with the inner mount on top: no unmount of ours could spare the host's.
        mkdir -p /run/top {pod_dir}/extra/top; mount --bind /run/top {pod_dir}/extra/top
        mount -t tmpfs top /run/top; echo kept >/run/top/canary
    """)

    def canaries():
        on_san = [file.read_text() for file in lab.san.glob("*/**/canary")]
        return [*on_san, *agent.sh("cat /run/host/inner/canary /run/top/canary").splitlines(keepends=True)]

    code, output = cli(agent, "drain --yes")

    assert code == 1 and f"{pod_dir}/extra/top" in output.splitlines()[-1]
    assert set(leftovers(agent)) == {f"{pod_dir}/extra/top"}
    assert {*foreign.values(), "/var/lib/kubelet", "/run/host/inner", "/run/top"} <= set(mount_points(agent))
    assert canaries() == ["kept\n"] * 10
    agent.sh("dpkg --purge k3s-shutdownd")
    assert canaries() == ["kept\n"] * 10
    assert not lab.node("agent")["spec"].get("unschedulable")
    install(agent)


def test_a_sweep_in_another_mount_namespace_is_never_clean(lab, agent, pod_dir):
    agent.put("/run/systemd/system/k3s-shutdownd.service.d/hardened.conf", "[Service]\nPrivateTmp=yes\n")
    agent.sh("systemctl daemon-reload; systemctl restart k3s-shutdownd")
    findings = {finding["check"]: finding["level"] for finding in cli_json(agent, "check")["findings"]}
    assert findings["mount-namespace"] == "error"

    shutdown = shut_down(agent)

    assert any(path.startswith(pod_dir) for path in shutdown.leftovers)
    assert ("note", "Mount namespace", "left") in shutdown.report.problems and shutdown.report["result"] == "unclean"


def test_systemd_doesn_t_try_to_unmount_what_has_gone(lab, agent):
    """It reads the mount table at most five times a second, and would run umount for each mount that it has missed."""
    spec = pod_spec(0)
    for number in range(100):
        mount(spec, f"/scratch/{number}", {"emptyDir": {"medium": "Memory"}})
    place(lab, agent, 1, workload("Pod", "user", spec))

    shutdown = power_off(agent)

    messages = [entry["MESSAGE"] for entry in agent.journal("_PID=1", since=shutdown.began)]
    tried = [message for message in messages if message.startswith("Unmounting") and PODS in message]
    assert len(shutdown.report.about("mount")) > 100 and shutdown.report.problems == []
    assert len(tried) <= 1
