"""From the released package to the work tree's, and what the work tree's puts out on a node."""

import time

import pytest

from tests.e2e.conftest import layout
from tests.e2e.orphans import assert_owned, ready_only_on, wait_for_orphan
from tests.e2e.product import (
    assert_stopped_in_order,
    cli,
    cli_json,
    come_back,
    package,
    place,
    reports,
    wait_for_offer,
    wait_protected,
)
from tests.e2e.releases import MARKS, frozen_midway, install_afresh, progress, released_package, tour
from tests.e2e.scenes import TIERS, small_workload, variant
from tests.lab import now, wait
from tests.lab.workloads import service, workload
from tests.released import RELEASES, lost_fields, lost_journal_fields, lost_values, parse, phases

EXCLUDE = "node.kubernetes.io/exclude-from-external-load-balancers"


make_lab = layout("server", "agent", protected=())


def daemon_and_files(node):
    """Both packages may have the same version number, so this is how to tell that an upgrade took."""
    return node.sh("systemctl show -P MainPID k3s-shutdownd"), node.read("/var/lib/dpkg/info/k3s-shutdownd.md5sums")


def assert_marks_are_lifted(lab):
    lab.wait_schedulable("agent", 10)
    metadata = lab.node("agent")["metadata"]
    assert MARKS not in metadata["annotations"] and EXCLUDE not in metadata["labels"]


@pytest.mark.parametrize("release", [*map(variant, RELEASES[:-1]), RELEASES[-1]], ids=str)
def test_a_node_that_the_release_drained_is_upgraded_and_resumed(lab, agent, release):
    install_afresh(agent, released_package(lab.suite, release))
    small_workload(lab, agent, flush=0.1)
    began, old = now(), daemon_and_files(agent)
    drained = cli_json(agent, "drain --yes")

    agent.install(package())

    wait_protected(agent)
    assert not set(old) & set(daemon_and_files(agent))
    wait(lambda: "resume" in (cli_json(agent, "status")["waitingFor"] or ""), 10, "wait for `resume`", 0.2)
    status = cli_json(agent, "status")
    assert (status["state"], status["lastShutdown"]["id"]) == ("drained", drained["id"])
    assert lost_values(drained, cli_json(agent, "report")) == [] and "default/db-0" in cli(agent, "report")[1]
    assert lab.node("agent")["spec"]["unschedulable"]
    assert_stopped_in_order(agent, began, *TIERS)

    resumed = now()
    assert cli(agent, "resume")[0] == 0

    assert_marks_are_lifted(lab)
    assert cli_json(agent, "status")["state"] == "protected"

    def residents_are_back():
        started = {who for _, who, what in agent.evidence(resumed) if what == "start"}
        return {pod.split("-")[0] for pod in started & set(lab.ready_endpoints("agent"))} >= {"net", "cni"}

    lab.wait(residents_are_back, 60, "return of the residents")


def test_what_a_node_puts_out_has_every_released_field(lab, agent):
    install_afresh(agent, package())

    seen = {name: parse(name, text) for name, text in tour(lab, agent).items()}

    journal = seen.pop("journal.jsonl")
    for release in RELEASES:
        sample, names = release.sample, [name for name in seen if (release.samples / name).exists()]
        assert lost_journal_fields(sample("journal.jsonl"), journal) == []
        assert {name: lost for name in names if (lost := lost_fields(sample(name), seen[name]))} == {}
        for name in ("drain.json", "report-observed.json"):
            released = phases(sample(name))
            assert [phase for phase in phases(seen[name]) if phase in released] == released


@pytest.mark.variant
@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_a_shutdown_that_the_release_began_is_finished_with_nothing_repeated(lab, agent, release):
    def entries_into(phase):
        return sum(line.get("step") == "phase" and line["value"]["name"] == phase for line in progress(agent))

    install_afresh(agent, released_package(lab.suite, release))
    agent.put("/root/new.deb", package().read_bytes())
    with frozen_midway(lab, agent) as shutdown:
        old, begun = daemon_and_files(agent), progress(agent)[0]["begin"]
        # Configuring the package would restart the daemon, and wake it to do so.
        agent.sh("dpkg --unpack /root/new.deb && systemctl kill --kill-who=main -s KILL k3s-shutdownd")
        wait(lambda: entries_into("stop residents") > 1, 30, "takeover")
        assert not set(old) & set(daemon_and_files(agent))
        time.sleep(2)  # In which a second hook or signal would reach the resident.

    shutdown.assert_in_order("web", "net", "cni")
    (report,) = reports(agent)
    assert (report["id"], report["result"], shutdown.leftovers) == (begun["id"], "clean", [])
    assert [entry["outcome"] for entry in report["entries"] if entry["topic"] == "pod"] == ["stopped"] * 3
    assert (lab.san / "hook").read_text() == "ran\n"
    come_back(lab)
    assert_marks_are_lifted(lab)


@pytest.mark.variant
def test_a_pod_that_the_release_handed_over_is_given_back(lab, server, agent):
    for node in (server, agent):
        install_afresh(node, released_package(lab.suite))
    wait_for_offer(lab)
    place(lab, agent, 1, workload("Deployment", "web", ready_only_on(agent)), service("web"))
    lab.wait(lambda: lab.ready_endpoints("agent"), 30, "endpoint")
    agent.sh("systemctl poweroff")
    orphan = wait_for_orphan(lab)["metadata"]
    assert "k3s-shutdownd/pod-template-hash" in orphan["labels"]
    agent.cut_power()

    server.install(package())
    come_back(lab)

    assert_owned(lab)
    assert lab.get("pod", orphan["name"])["metadata"]["labels"].keys() == {"app", "pod-template-hash"}
