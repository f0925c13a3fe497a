"""What an operator reads on real nodes, before, during and after a reboot."""

import re

import pytest

from tests.e2e.conftest import layout
from tests.e2e.product import (
    GRACEFUL,
    cli,
    everyone,
    only_on,
    place,
    printed,
    second_lock,
    shut_down,
    stories,
    wait_status,
)
from tests.e2e.scenes import UNTIL_GO, small_workload
from tests.lab import now, wait
from tests.lab.workloads import EVIDENCE, pod_spec, workload

make_lab = layout("server", "agent")
ERASE_LINE = "\r\x1b[K"
ESCAPES = re.compile(r"\x1b\[[0-9;]*[mK]")


def on_a_terminal(node, arguments, columns):
    """All that was drawn, byte for byte."""
    node.sh(f"TERM=xterm script -qc 'stty cols {columns} rows 24; k3s-shutdownd {arguments}' /dev/null >/run/drawn")
    return (node.proc / "root/run/drawn").read_bytes().decode()


def widest(drawn):
    return max(map(len, ESCAPES.sub("", drawn).splitlines()))


def wait_for_stage(observer, node, stage):
    wait(lambda: everyone(observer)[node.name]["stage"] == stage, 30, f"the stage {stage}", 0.5)
    assert re.search(rf"^{node.name} +{stage} ", cli(observer, "status --all")[1], re.MULTILINE)


def test_a_reboot_of_five_pods_takes_25_lines_at_most(lab, agent):
    small_workload(lab, agent)

    with second_lock(agent):  # The node would otherwise go off before all the output has been read.
        code, output = printed(agent, "reboot --yes")

    agent.wait_off(60)
    print(output)
    assert code == 0 and len(output.splitlines()) <= 25
    assert len(re.findall(r"s  (?:evicted|stopped) default/", output)) == 5


@pytest.mark.variant
def test_a_narrow_terminal_shows_the_wait_live_and_keeps_only_what_happened(lab, agent):
    place(lab, agent, 1, workload("StatefulSet", "db", pod_spec(3)))
    for command in ("plan", "plan --verbose", "check --verbose", "status", "status --all"):
        assert 30 < widest(on_a_terminal(agent, command, 64)) <= 64, command

    drawn = on_a_terminal(agent, "drain --yes", 64)

    kept = "\n".join(line.rpartition(ERASE_LINE)[2] for line in drawn.split("\n"))
    assert "evicting pods: waiting for default/db-0 to exit" in drawn and widest(drawn) <= 64
    assert "evicted default/db-0" in kept and "waiting" not in kept
    assert cli(agent, "resume")[1].splitlines()[-1] == "agent is uncordoned."


@pytest.mark.variant
def test_another_node_tells_draining_from_drained_and_off(lab, server, agent):
    agent.sh(f"rm -f {EVIDENCE}/go")
    place(lab, agent, 1, workload("StatefulSet", "db", pod_spec(teardown=UNTIL_GO)))
    drain = agent.spawn("exec k3s-shutdownd drain --yes")
    wait_for_stage(server, agent, "draining")

    agent.sh(f"touch {EVIDENCE}/go")
    assert drain.wait(30) == 0
    wait_for_stage(server, agent, "drained")

    shut_down(agent)
    wait_for_stage(server, agent, "off")


@pytest.mark.variant
def test_status_in_the_middle_of_a_reboot_names_the_pod_that_it_waits_for(lab, agent):
    agent.sh(f"rm -f {EVIDENCE}/go")
    place(lab, agent, 1, workload("StatefulSet", "db", pod_spec(teardown=UNTIL_GO, **only_on(agent))))
    began = now()
    agent.spawn("exec k3s-shutdownd reboot --yes")

    wait_status(agent, "Waiting: for default/db-0 to exit")

    output = cli(agent, "status")[1]
    assert output.startswith("agent is draining for its reboot") and "resume" not in output
    agent.sh(f"touch {EVIDENCE}/go")
    agent.wait_off(60)
    assert stories(agent, began) == {"db-0": GRACEFUL}


@pytest.mark.variant
def test_only_the_only_server_says_that_the_api_will_be_down(server, agent):
    for command in ("check", "plan"):
        assert "API will be down during this reboot" in cli(server, command)[1]
        assert "API will be down" not in cli(agent, command)[1]
