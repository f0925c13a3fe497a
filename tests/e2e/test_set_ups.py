"""k3s as people really start it, and what they do by hand."""

import pytest

from tests.e2e.product import cli, cli_json, come_back, configure, findings, power_off, shut_down, wait_protected
from tests.e2e.releases import MARKS
from tests.e2e.scenes import TIERS, edit_k3s_unit, small_workload, start_k3s_by, stop_k3s, variant
from tests.lab import wait

EXCLUDE = "node.kubernetes.io/exclude-from-external-load-balancers"
WRAPPER = "/usr/local/bin/start-node"


@pytest.mark.parametrize("command", [WRAPPER, variant("/bin/bash -e -c 'true; exec /usr/local/bin/k3s agent'")])
def test_k3s_is_found_by_what_runs_and_remembered_when_it_has_stopped(lab, agent, command):
    agent.put(WRAPPER, "#!/bin/sh\nexec /usr/local/bin/k3s agent\n", 0o755)
    start_k3s_by(agent, command)
    wait_protected(agent)
    small_workload(lab, agent, flush=0.1)
    assert cli(agent, "check")[0] == 0
    stop_k3s(agent)

    shutdown = shut_down(agent)

    shutdown.assert_in_order(*TIERS)
    assert (shutdown.report.problems, shutdown.leftovers) == ([], [])


@pytest.mark.variant
def test_k3s_is_stopped_behind_a_shell_that_passes_no_signal_on(lab, agent):
    start_k3s_by(agent, "/bin/sh -c '/usr/local/bin/k3s agent; true'\nNotifyAccess=all")
    wait_protected(agent)
    small_workload(lab, agent, flush=0.1)

    shutdown = shut_down(agent)

    shutdown.assert_in_order(*TIERS)
    assert (shutdown.report.problems, shutdown.leftovers) == ([], []) and "k3s" not in shutdown.report.about("note")


def test_without_k3s_the_node_isn_t_protected_until_a_setting_names_the_unit(agent):
    stop_k3s(agent)
    edit_k3s_unit(agent, f"ExecStart=\nExecStart={WRAPPER}")
    agent.sh("systemctl stop k3s-shutdownd; rm /run/k3s-shutdownd/k3s.json; systemctl start k3s-shutdownd")

    wait(lambda: "k3sUnit" in cli(agent, "status")[1], 10, "word of it")
    assert (cli(agent, "status")[0], cli_json(agent, "status")["state"]) == (3, "unprotected")

    configure(agent, k3sUnit="k3s-agent")
    wait(lambda: cli_json(agent, "status")["state"] == "protected", 10, "protection")


@pytest.mark.variant
def test_the_data_directory_is_the_one_that_containerd_has_open(agent):
    edit_k3s_unit(agent, "ExecStart=\nExecStart=/usr/local/bin/k3s agent --data-dir /elsewhere")
    assert findings(agent, "k3s")[0].endswith(agent.data_dir)


@pytest.mark.variant
def test_after_a_rollback_the_containerd_that_ran_is_started_alone(lab, agent):
    """k3s leaves `current` at the last release that it has unpacked."""
    small_workload(lab, agent, flush=0.1)
    data = f"{agent.data_dir}/data"
    agent.sh(f"install -D /usr/bin/false {data}/fedc9876/bin/containerd; ln -sfn {data}/fedc9876 {data}/current")
    try:
        shutdown = shut_down(agent)
    finally:
        agent.path(data).joinpath("current").unlink()
        agent.path(data).joinpath("current").symlink_to(f"{data}/0123abcd")

    shutdown.assert_in_order(*TIERS)
    assert shutdown.report.problems == []


def test_a_drain_that_is_undone_by_hand_is_over_and_a_later_cordon_stays(lab, agent):
    assert cli(agent, "drain --yes")[0] == 0
    assert all("k3s-shutdownd resume" in cli(agent, command)[1] for command in ("status", "check"))

    agent.sh(f"systemctl start {agent.unit}")
    lab.cordon("agent", False)

    wait(lambda: cli_json(agent, "status")["state"] == "protected", 30, "end of the drain")
    assert EXCLUDE not in lab.node("agent")["metadata"]["labels"]
    lab.cordon("agent")
    try:
        power_off(agent)
        agent.boot()
        lab.wait(lambda: MARKS not in lab.node("agent")["metadata"]["annotations"], 60, "return")
        assert lab.node("agent")["spec"]["unschedulable"]
    finally:
        lab.cordon("agent", False)
    come_back(lab)


@pytest.mark.variant
def test_resume_starts_the_unit_that_the_drain_stopped(lab, agent):
    unit = "[Service]\nExecStart=/usr/local/bin/k3s server\n[Install]\nWantedBy=multi-user.target\n"
    agent.put("/run/systemd/system/k3s.service", unit)
    agent.sh("systemctl enable --runtime k3s")

    assert [cli(agent, command)[0] for command in ("drain --yes", "resume")] == [0, 0]

    assert agent.sh("systemctl is-active k3s k3s-agent", check=False).split() == ["inactive", "active"]
