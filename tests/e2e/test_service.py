"""The daemon's own life: its package, its lock and its marks."""

import re
import time

import pytest

from tests.e2e.product import (
    cli,
    cli_json,
    come_back,
    configure,
    install,
    locks,
    said,
    shut_down,
    wait_protected,
    wait_status,
)
from tests.e2e.scenes import TIERS, small_workload, variant
from tests.lab import now, wait

EXCLUDE = "node.kubernetes.io/exclude-from-external-load-balancers"
LIMIT = "busctl get-property org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager InhibitDelayMaxUSec"  # noqa: E501


def limit(node):
    return int(node.sh(LIMIT).split()[1]) / 1e6


def test_only_a_shutdown_drains(lab, agent):
    """Not restarting, stopping, reinstalling or purging the daemon, nor restarting k3s."""
    small_workload(lab, agent)
    began, logind = now(), agent.sh("pgrep -x systemd-logind")
    assert agent.sh("systemctl is-enabled k3s-shutdownd k3s-shutdownd-hook").split() == ["enabled"] * 2
    for command in ("restart k3s-shutdownd", "restart k3s-agent", "stop k3s-shutdownd k3s-shutdownd-hook"):
        agent.sh(f"systemctl {command}")
    assert locks(agent) == []
    install(agent)
    agent.sh("dpkg --purge k3s-shutdownd")
    assert locks(agent) == [] and limit(agent) == 5
    assert agent.sh("find /etc /usr /run /var/lib -xdev -name '*k3s-shutdownd*' ! -path '/run/systemd/*'") == ""
    install(agent)
    lab.wait_ready(5, "agent")
    assert agent.evidence(began) == []
    writes = [e for e in lab.audit(began) if e["userAgent"].startswith("k3s-shutdownd") and "requestObject" in e]
    assert {key for e in writes for key in e["requestObject"]["metadata"]["annotations"]} == {"k3s-shutdownd/status"}
    assert agent.sh("pgrep -x systemd-logind") == logind


@pytest.mark.variant
def test_it_may_be_installed_before_k3s(lab, agent):
    unit = "/etc/systemd/system/k3s-agent.service"
    agent.sh(f"systemctl stop k3s-agent k3s-shutdownd; mv {unit} /run/unit; rm /run/k3s-shutdownd/k3s.json")
    agent.sh("systemctl daemon-reload; systemctl start k3s-shutdownd")
    try:
        assert locks(agent) == ["k3s-shutdownd"] and cli_json(agent, "status")["node"] is None
        assert cli(agent, "plan")[0] == 1
    finally:
        agent.sh(f"mv /run/unit {unit}; systemctl daemon-reload; systemctl start k3s-agent")
    wait_protected(agent)
    small_workload(lab, agent)
    shut_down(agent).assert_in_order(*TIERS)


def test_k3s_is_found_as_systemd_has_loaded_it_even_without_the_bus(agent):
    def data_dir():
        (found,) = [finding for finding in cli_json(agent, "check")["findings"] if finding["check"] == "k3s"]
        return found["message"].partition(", data in ")[2]

    command = """/usr/local/bin/k3s agent --token "it's a" --data-dir '/run/my data' --debug"""
    agent.sh("mkdir -p /run/my '/run/my data/agent'")
    agent.put("/run/systemd/system/k3s-agent.service.d/edit.conf", f"[Service]\nExecStart=\nExecStart={command}\n")
    agent.sh("systemctl stop k3s-shutdownd k3s-agent; rm /run/k3s-shutdownd/k3s.json")
    assert data_dir() == agent.data_dir

    agent.sh("systemctl daemon-reload; systemctl stop dbus.socket dbus systemd-logind")

    assert data_dir() == "/run/my data"
    assert cli(agent, "retire --yes", user="nobody")[0] == 4


def test_a_cordon_and_a_label_that_someone_else_set_stay(lab, agent):
    lab.cordon("agent")
    lab.kubectl("label", "node", "agent", f"{EXCLUDE}=theirs")
    try:
        shut_down(agent)
        assert "k3s-shutdownd/marks" in lab.node("agent")["metadata"]["annotations"]
        agent.boot()
        lab.wait(lambda: "k3s-shutdownd/marks" not in lab.node("agent")["metadata"]["annotations"], 60, "return")
        node = lab.node("agent")
        assert node["spec"]["unschedulable"] and node["metadata"]["labels"][EXCLUDE] == "theirs"
        wait_status(agent, "still cordoned", "report")
        assert re.search(r"back after \d+ s; still cordoned", cli(agent, "report")[1])
        assert "agent is still cordoned, by someone else." in cli(agent, "resume")[1]
    finally:
        lab.kubectl("label", "node", "agent", f"{EXCLUDE}-")
        lab.cordon("agent", False)


def test_ready_false_is_held_against_kubelet(lab, agent):
    configure(agent, hooks={"beforeDrain": [{"command": "sleep 13"}]})
    shutdown = shut_down(agent)
    writes = [e for e in lab.audit(shutdown.began) if e["requestURI"].startswith("/api/v1/nodes/agent/status")]
    theirs = [index for index, event in enumerate(writes) if event["userAgent"].startswith("kubelet")]
    assert theirs
    for index in theirs:
        answer = next(event for event in writes[index:] if event["userAgent"].startswith("k3s-shutdownd"))
        assert answer["done"] - writes[index]["done"] < 2


def test_logind_s_limit_follows_the_deadline_and_beats_an_ordinary_drop_in(lab, agent):
    other = "/run/systemd/logind.conf.d/unattended-upgrades-logind-maxdelay.conf"
    agent.put(other, "[Login]\nInhibitDelayMaxSec=30\n")
    assert limit(agent) == 150
    configure(agent, shutdownGracePeriod="10m")
    assert limit(agent) == 630


@pytest.mark.parametrize("cap", [variant(30), 5])
def test_under_a_cap_that_we_cannot_beat_the_plan_fits_and_the_file_is_named(lab, agent, cap):
    small_workload(lab, agent, flush=0.1)
    file, began = "/run/systemd/logind.conf.d/zzz-other.conf", now()
    agent.put(file, f"[Login]\nInhibitDelayMaxSec={cap}\n")
    agent.sh("systemctl kill -s HUP systemd-logind; systemctl restart k3s-shutdownd")
    assert locks(agent) == ["k3s-shutdownd"]
    wait(lambda: any(file in line for line in said(agent, began, "-p", "warning")), 5, "warning")
    code, output = cli(agent, "check")
    assert code == 1 and file in output
    assert cli_json(agent, "plan")["worstCase"] < cap

    began = now()
    agent.poweroff()

    finished = agent.journal("MESSAGE_ID=a03b7e58d9614c27b4e5f96c20d78109", since=began)[0]
    assert finished["at"] - began < cap and finished["_SYSTEMD_UNIT"] == "k3s-shutdownd.service"
    assert sum(what == "clean" for *_, what in agent.evidence(began)) == 5


@pytest.mark.parametrize(
    "mishap",
    [
        variant("systemctl restart systemd-logind"),
        "systemctl restart dbus; systemctl restart systemd-logind",
        variant(
            "systemctl stop dbus.socket dbus systemd-logind; systemctl restart k3s-shutdownd; "
            "sleep 4; systemctl start dbus"
        ),
    ],
    ids=["logind restarts", "D-Bus restarts", "both are absent at start"],
)
def test_there_is_exactly_one_lock_after_a_mishap_of_the_bus(lab, agent, mishap):
    def ticks():
        return sum(map(int, agent.sh(f"cut -d' ' -f14,15 /proc/{pid}/stat").split()))

    small_workload(lab, agent)
    began = now()
    agent.sh(mishap)
    wait_protected(agent)
    pid = int(agent.sh("systemctl show -P MainPID k3s-shutdownd"))
    before = ticks()
    time.sleep(2)
    assert ticks() - before < 20, "a busy loop would use 200"
    assert locks(agent) == ["k3s-shutdownd"] and len(said(agent, began)) < 12
    assert agent.sh("systemctl show -P NRestarts k3s-shutdownd") == "0\n"
    shutdown = shut_down(agent)
    shutdown.assert_in_order(*TIERS)
    assert shutdown.report["trigger"] == "logind"


def test_a_forged_signal_does_nothing(lab, agent):
    small_workload(lab, agent)
    began, pid = now(), agent.sh("systemctl show -P MainPID k3s-shutdownd").strip()
    name = agent.sh(f"busctl list --unique --no-legend | awk '$2 == {pid} {{print $1}}'").strip()
    signal = "/org/freedesktop/login1 org.freedesktop.login1.Manager PrepareForShutdown b true"
    assert name.startswith(":")
    for destination in ("", f"--destination={name}"):
        agent.sh(f"setpriv --reuid=nobody --regid=nogroup --clear-groups busctl emit {destination} {signal}")
    time.sleep(2)
    assert (agent.evidence(began), said(agent, began), locks(agent)) == ([], [], ["k3s-shutdownd"])
    assert not lab.node("agent")["spec"].get("unschedulable")


@pytest.mark.variant
def test_kubelet_s_own_shutdown_is_warned_of_and_pods_still_stop_cleanly(lab, agent):
    file = f"{agent.data_dir}/agent/etc/kubelet.conf.d/50-shutdown.conf"
    agent.put(file, "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\nshutdownGracePeriod: 30s\n")
    try:
        began = now()
        agent.sh("systemctl restart k3s-agent k3s-shutdownd")
        wait(lambda: "kubelet" in locks(agent), 30, "kubelet's lock")
        wait(lambda: any(file in line for line in said(agent, began, "-p", "warning")), 5, "warning")
        assert file in cli(agent, "check")[1]
        small_workload(lab, agent)
        shutdown = shut_down(agent)
    finally:
        agent.path(file).unlink()
    assert [story[-2:] for story in shutdown.stories.values()] == [["signal", "clean"]] * 5
    assert all(story.count("signal") == 1 and "prestop" in story for story in shutdown.stories.values())
    assert shutdown.leftovers == []
    come_back(lab)
