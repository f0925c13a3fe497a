"""Cases in which "safe", "protected" or "clean" could be false."""

import pytest

from tests.e2e.product import (
    GRACEFUL,
    cli,
    cli_json,
    come_back,
    findings,
    place,
    power_off,
    reports,
    said,
    shut_down,
    wait_protected,
)
from tests.e2e.scenes import KILLING_LINES, TIERS, edit_k3s_unit, fill_run, small_workload, variant
from tests.e2e.verdicts import assert_report_is_true, pod_names
from tests.lab import now, wait
from tests.lab.webhook import WEBHOOK, hang_deletions
from tests.lab.workloads import note, pod_spec, workload

METRICS = "/run/k3s-shutdownd/k3s-shutdownd.prom"
SKIPPING_LOGIND = "systemctl start --no-block poweroff.target"
MIXED, CONTROL_GROUP, KILL_ALL = KILLING_LINES


@pytest.mark.parametrize(
    ("line", "command"),
    [
        (MIXED, "systemctl poweroff"),
        variant(CONTROL_GROUP, "systemctl poweroff"),
        variant(KILL_ALL, "systemctl poweroff"),
        variant(MIXED, SKIPPING_LOGIND),
        variant(KILL_ALL, SKIPPING_LOGIND),
    ],
    ids=["mixed", "control-group", "ExecStopPost", "mixed without logind", "ExecStopPost without logind"],
)
def test_a_unit_that_would_kill_the_pods_is_named_and_they_stop_gracefully(lab, agent, line, command):
    small_workload(lab, agent, flush=0.1)
    edit_k3s_unit(agent, line)
    assert [
        f"{line.partition('=')[0]}= at " in each and "edit.conf:2" in each for each in findings(agent, "k3s-unit")
    ] == [True]

    shutdown = power_off(agent, command)

    shutdown.assert_in_order(*TIERS)
    assert shutdown.report.problems == [] and len(shutdown.report.about("pod")) == 5


@pytest.mark.variant
def test_the_unit_has_its_own_settings_again_after_resume(lab, agent):
    edit_k3s_unit(agent, MIXED)
    assert [cli(agent, command)[0] for command in ("drain --yes", "resume")] == [0, 0]
    assert agent.sh(f"systemctl show -P KillMode {agent.unit}") == "mixed\n"


def test_a_boot_that_ends_without_a_drain_has_its_own_report_event_and_metric(lab, agent):
    power_off(agent)
    come_back(lab)
    wait(lambda: agent.boot_id in agent.read("/var/lib/k3s-shutdownd/boot.json"), 10, "note of the boot")
    cut, began = agent.boot_id, now()

    agent.cut_power()
    come_back(lab)

    wait(lambda: '{result="undrained"} 1' in agent.read(METRICS), 10, "metric")
    assert [report["result"] for report in reports(agent)] == ["clean", "undrained"]
    assert reports(agent)[-1]["bootId"] == cut and cli_json(agent, "status")["lastShutdown"]["result"] == "undrained"
    assert any("without a drain" in line for line in said(agent, began, "-p", "warning"))
    wait(lambda: "BootEndedWithoutDrain" in lab.kubectl("describe", "node", "agent"), 10, "Event")
    assert cli(agent, "report --check")[0] == 1 and cli(agent, f"report {reports(agent)[0]['id']} --check")[0] == 0
    agent.sh("systemctl restart k3s-shutdownd")
    wait_protected(agent)
    assert len(reports(agent)) == 2


def test_the_metrics_tell_of_a_daemon_that_is_killed_and_can_t_start_again(agent):
    wait(lambda: "k3s_shutdownd_lock_held 1" in agent.read(METRICS), 10, "metric")
    agent.sh("mount --bind /usr/bin/false /usr/bin/k3s-shutdownd")

    agent.sh("systemctl kill --kill-who=main -s KILL k3s-shutdownd")

    wait(lambda: "k3s_shutdownd_lock_held 0" in agent.read(METRICS), 10, "true metric")


@pytest.mark.parametrize("even_the_reserve", [variant(False), True])
def test_a_full_run_is_warned_of_and_what_it_costs_is_in_the_one_report(lab, agent, even_the_reserve):
    small_workload(lab, agent, flush=0.1)
    pods = pod_names(agent)
    agent.sh("rm /run/k3s-shutdownd/reserve" if even_the_reserve else "true")
    fill_run(agent)
    assert "MiB free" in findings(agent, "run")[0]

    shutdown = power_off(agent)

    assert [story[-2:] for story in shutdown.stories.values()] == [["signal", "clean"]] * 5
    assert len(reports(agent)) == 1
    assert_report_is_true(shutdown, pods)
    assert even_the_reserve or list(shutdown.stories.values()) == [GRACEFUL] * 5


@pytest.mark.parametrize("timeout", [2, variant(30)])
def test_a_dead_webhook_on_deletions_is_named_with_the_pods_that_it_leaves_terminating(lab, agent, timeout):
    place(lab, agent, 1, workload("StatefulSet", "db", pod_spec(0.1)))

    with hang_deletions(lab, timeout):
        shutdown = shut_down(agent)
        assert "deletionTimestamp" in lab.get("pod", "db-0")["metadata"]

    detail = shutdown.report.about("note")["default/db-0"]["detail"]
    assert shutdown.report.problems == [("note", "default/db-0", "degraded")] and shutdown.stories == {"db-0": GRACEFUL}
    assert "Terminating" in detail and (WEBHOOK if timeout == 2 else "webhook") in detail


@pytest.mark.variant
def test_a_hook_that_is_redirected_on_its_own_host_is_followed(lab, agent):
    """As kubelet follows it for the evicted pod. httpd redirects a directory to its name with a slash."""
    cgi = f"#!/bin/sh\\n{note('prestop')}\\necho\\n"
    serve = f"mkdir -p /www/stop /www/cgi-bin; printf '{cgi}' >/www/cgi-bin/index.cgi; chmod +x /www/cgi-bin/*"
    spec = pod_spec(setup=f"{serve}; httpd -p 8080 -h /www")
    spec["containers"][0]["lifecycle"] = {"preStop": {"httpGet": {"port": 8080, "path": "/stop"}}}
    place(lab, agent, 2, workload("Pod", "stays", spec), workload("StatefulSet", "moves", spec))

    assert shut_down(agent).stories == {"stays": GRACEFUL, "moves-0": GRACEFUL}
