"""Every way of going down, on an agent whose unit has a custom name and whose directories are not the usual ones."""

import pytest

from tests.e2e.product import come_back, power_off, reports, shut_down
from tests.e2e.scenes import TIERS, small_workload, variant
from tests.lab import Lab, now

STARTED = "MESSAGE_ID=1c9e5b73a2d84f60b7f3e48a0d6c5103"


def make_lab():
    lab = Lab(quick=True)
    lab.add("server")
    lab.add("agent")
    lab.add("custom", unit="k3s-master-LOCCH", args=["--data-dir", "/srv/k3s", "--kubelet-arg=root-dir=/srv/kubelet"])
    return lab, ["agent", "custom"]


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("agent", "systemctl start --no-block poweroff.target"),
        variant("agent", "systemctl daemon-reload; kill -RTMIN+4 1"),
        variant("custom", "kill -RTMIN+4 1"),
        variant("custom", "systemctl daemon-reload; systemctl start --no-block poweroff.target"),
    ],
)
def test_the_stop_hook_runs_the_sequence_once_when_logind_is_skipped(lab, name, command):
    node = lab.nodes[name]
    node.cut_power()  # Installing has reloaded systemd, and a fresh boot hasn't.
    come_back(lab)
    small_workload(lab, node)

    shutdown = power_off(node, command)

    shutdown.assert_in_order(*TIERS)
    report = shutdown.report
    assert (report["trigger"], report["action"], report.problems) == ("stop-hook", "poweroff", [])
    assert report.pod("db")["facts"]["method"] == "evicted"
    assert len(node.journal(STARTED, since=shutdown.began)) == 1
    assert not [e for e in node.journal("_PID=1", since=shutdown.began) if "ordering cycle" in e["MESSAGE"]]
    come_back(lab)


@pytest.mark.parametrize(
    ("command", "action"),
    [
        ("reboot", "reboot"),
        variant("systemctl reboot", "reboot"),
        variant("halt", "halt"),
        variant("shutdown -r +1", "reboot"),
    ],
)
def test_every_command_drains_like_poweroff_and_is_named(lab, command, action):
    node = lab.nodes["custom"]
    small_workload(lab, node)
    began = now()

    shutdown = shut_down(node, command)

    shutdown.assert_in_order(*TIERS)
    assert [(r["trigger"], r["action"], r["result"]) for r in reports(node)] == [("logind", action, "clean")]
    assert shutdown.leftovers == [] and len(node.journal(STARTED, since=began)) == 1
