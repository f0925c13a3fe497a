"""The operator's commands, on nodes that are well and on nodes that aren't."""

import json
import time

import pytest

from tests.e2e.conftest import layout
from tests.e2e.product import (
    DROP_IN,
    GRACEFUL,
    STATE,
    assert_stopped_in_order,
    cli,
    cli_json,
    configure,
    leases,
    leftovers,
    locks,
    place,
    power_off,
    said,
    shut_down,
    shutting_down,
    wait_protected,
)
from tests.e2e.scenes import TIERS, small_workload, stop_k3s, variant
from tests.lab import now, wait
from tests.lab.workloads import pod_spec, workload

make_lab = layout("server", "agent")


def faults(node):
    findings = [finding for finding in cli_json(node, "check")["findings"] if finding["level"] != "ok"]
    assert all(finding["fix"] for finding in findings)
    return {finding["check"]: finding["level"] for finding in findings}


def test_check_passes_on_a_sound_node_and_finds_each_fault(lab, server, agent):
    assert cli(agent, "check")[0] == 0 and faults(agent) == {}
    place(lab, server, 1, workload("Deployment", "orphan", pod_spec()))
    gone = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "gone", "uid": "1", "controller": True}
    (replica_set,) = lab.get("replicasets")["items"]
    server.sh("pkill -STOP -f '^kube-controller-manager'")  # Or it would collect the garbage.
    lab.kubectl(
        "patch",
        "rs",
        replica_set["metadata"]["name"],
        "--type=merge",
        "-p",
        json.dumps({"metadata": {"ownerReferences": [gone]}}),
    )
    assert faults(server) == {"owners": "warning"}
    server.sh("pkill -CONT -f '^kube-controller-manager'")

    agent.put("/run/systemd/logind.conf.d/key.conf", "[Login]\nHandlePowerKey=ignore\n")
    agent.put("/run/systemd/journald.conf.d/volatile.conf", "[Journal]\nStorage=volatile\n")
    agent.sh("systemctl kill -s HUP systemd-logind; systemctl restart systemd-journald")
    assert cli(agent, "check")[0] == 0 and faults(agent) == {"power-key": "warning", "journal": "warning"}

    agent.put(DROP_IN, "shutdownGracePerod: 1m\n")
    agent.put(
        "/run/systemd/system/k3s-agent.service.d/docker.conf",
        "[Service]\nExecStart=\nExecStart=/usr/local/bin/k3s agent --docker\n",
    )
    agent.sh("systemctl daemon-reload; systemctl stop k3s-shutdownd k3s-shutdownd-hook k3s-agent")
    assert cli(agent, "check")[0] == 1
    errors = {check for check, level in faults(agent).items() if level == "error"}
    assert errors >= {"lock", "stop-hook", "config", "set-up", "cri"}


@pytest.mark.variant
def test_plan_touches_nothing_and_agrees_with_the_shutdown(lab, agent):
    small_workload(lab, agent)
    configure(agent, shutdownGracePeriod="50s")
    began = now()
    plan, (code, table) = cli_json(agent, "plan"), cli(agent, "plan")

    writes = [e["requestURI"] for e in lab.audit(began) if "shutdownd" in e["userAgent"] and "requestObject" in e]
    assert agent.evidence(began) == [] and all(uri.endswith("/eviction?dryRun=All") for uri in writes)
    assert [(p["name"].split("-")[0], p["tier"], p["class"], p["grace"], p["cutShort"]) for p in plan["pods"]] == [
        ("web", 1, "movable", 30, False),
        ("web", 1, "movable", 30, False),
        ("db", 2, "movable", 30, False),
        ("net", 3, "resident", 30, False),
        ("cni", 4, "infrastructure", 15, True),
    ]
    assert (code, plan["worstCase"], plan["deadline"]) == (0, 50, 79) and "15 of 30 s" in table and "\x1b" not in table
    assert "\x1b[" in agent.sh("TERM=xterm script -qec 'k3s-shutdownd plan' /dev/null")
    graces = {name: entry["facts"]["grace"] for name, entry in shut_down(agent).report.about("pod").items()}
    assert all(graces[f"default/{pod['name']}"] >= pod["grace"] for pod in plan["pods"])


@pytest.mark.variant
def test_an_emergency_can_be_rehearsed(lab, server, agent):
    small_workload(lab, agent)
    configure(agent, hooks={"afterDrain": [{"name": "flush", "command": "sync"}]})
    plan, began = cli_json(agent, "plan --within 30s --cluster"), now()

    report = cli_json(agent, "drain --yes --within 30s --cluster")

    assert plan["deadline"] == report["deadline"] == 29 and "flush" in cli(agent, "plan --verbose")[1]
    assert {pod["method"] for pod in plan["pods"]} == {"in place"} and len(lab.pods("agent")) == 5
    assert_stopped_in_order(agent, began, *TIERS)
    assert not [line for line in said(server, began) if "whole cluster" in line]
    assert cli(agent, "resume")[0] == 0


@pytest.mark.variant
def test_every_command_works_or_says_why_not_when_all_is_down_and_without_root(lab, agent):
    small_workload(lab, agent)
    for command in ("check", "plan", "status", "drain --yes", "resume", "poweroff", "retire --yes"):
        code, output = cli(agent, command, user="nobody")
        assert code == 4 and "needs root" in output, command
    assert cli(agent, "config", user="nobody")[0] == 0
    assert cli(agent, "drain") == (1, "k3s-shutdownd: there is no terminal to ask on; pass --yes to go ahead")
    assert "nothing was changed" in agent.sh("echo n | script -qc 'k3s-shutdownd drain' /dev/null")
    stop_k3s(agent)
    agent.sh("systemctl stop k3s-shutdownd")
    codes = {
        "check": 1,
        "plan": 0,
        "status": 3,
        "report": 1,
        "report --list": 0,
        "config": 0,
        "resume": 1,
        "retire --yes": 1,
    }
    for command, expected in codes.items():
        code, output = cli(agent, command)
        assert code == expected and output and "Traceback" not in output, command
        assert not any(raw in output for raw in ("ssl:", "Connect call", "Errno")), output
    assert [pod["name"].split("-")[0] for pod in cli_json(agent, "plan")["pods"]] == ["web", *TIERS]
    began = now()
    assert cli(agent, "drain --yes")[0] == 0
    assert_stopped_in_order(agent, began, *TIERS)


def test_drain_is_a_whole_shutdown_that_resume_undoes(lab, agent):
    small_workload(lab, agent, flush=1)
    agent.sh("nft add table ip keep")
    began = now()
    drain = agent.spawn("exec k3s-shutdownd drain --yes")
    assert drain.stdout.readline().endswith(" s  cordoning\n")
    wait(lambda: cli_json(agent, "status")["phase"] == "evict", 10, "sight of the phase")
    assert "under way" in cli(agent, "drain --yes")[1] and "under way" in cli(agent, "resume")[1]
    assert "evicted default/db-0" in drain.communicate(timeout=60)[0] and drain.returncode == 0

    assert_stopped_in_order(agent, began, *TIERS)
    assert leftovers(agent) == [] and "keep" in agent.sh("nft list tables; ip link show cni0")
    assert leases(agent) == set()
    agent.sh("systemctl restart k3s-shutdownd; sleep 1")
    assert cli_json(agent, "status")["state"] == "drained" and lab.node("agent")["spec"]["unschedulable"]
    for command in ("status", "check"):
        assert "k3s-shutdownd resume" in cli(agent, command)[1], command
    report = cli(agent, "report")[1]
    assert "default/db-0" in report

    assert cli(agent, "resume")[0] == 0
    lab.wait_schedulable("agent", 10)
    lab.wait(lambda: len(lab.ready_endpoints("agent")) >= 2, 60, "return of the residents")
    assert cli_json(agent, "status")["state"] == "protected"
    agent.sh("nft delete table ip keep")


@pytest.mark.variant
def test_a_power_off_during_a_drain_repeats_nothing(lab, agent):
    small_workload(lab, agent, flush=1)
    began = now()
    drain = agent.spawn("exec k3s-shutdownd drain --yes")
    wait(lambda: agent.evidence(began), 20, "first hook")
    shutdown = shut_down(agent)
    drain.communicate()
    assert_stopped_in_order(agent, began, *TIERS)
    assert shutdown.leftovers == []


@pytest.mark.parametrize("under_way", [False, variant(True)], ids=["at first", "under way"])
def test_poweroff_within_shortens_the_deadline(lab, agent, under_way):
    slow = pod_spec(grace=100, ignore=True)
    place(lab, agent, 2, workload("Deployment", "slow", slow), workload("Pod", "resident", pod_spec(0.2)))
    hurry = "k3s-shutdownd poweroff --within 15s"

    with shutting_down(agent, "systemctl poweroff" if under_way else hurry) as shutdown:
        if under_way:
            time.sleep(2)
            assert "Draining the node: evict" in agent.sh("systemctl status k3s-shutdownd")
            assert "under way" in agent.sh(hurry)

    assert shutdown.released_after < 15 + 3 * under_way
    assert sorted(shutdown.stories.values()) == [["prestop", "signal"], GRACEFUL]
    assert (shutdown.report.pod("slow")["outcome"], shutdown.leftovers) == ("killed", [])


def test_hooks_run_around_the_drain_and_their_arguments_stay_secret(lab, agent):
    small_workload(lab, agent)
    count = "pgrep -c containerd-shim >>/srv/san/shims; true # hunter2"
    hooks = {"beforeDrain": [{"name": "count", "command": count}, {"command": ["sleep", "999"], "timeout": "1s"}]}
    configure(agent, hooks={**hooks, "afterDrain": [{"name": "again", "command": count}, {"command": "exit 3"}]})
    assert "hunter2" not in "".join(cli(agent, command)[1] for command in ("config", "config --json", "check", "plan"))

    shutdown = shut_down(agent)

    shutdown.assert_in_order(*TIERS)
    assert (lab.san / "shims").read_text() == "5\n0\n"
    assert [entry["outcome"] for entry in shutdown.report.about("hook").values()] == [
        "done",
        "timed-out",
        "done",
        "failed",
    ]
    assert "hunter2" not in json.dumps([shutdown.report, agent.journal(since=shutdown.began)])


def test_observe_only_records_the_plan_and_touches_nothing(lab, agent):
    place(lab, agent, 1, workload("Deployment", "web", pod_spec()))
    configure(agent, observeOnly=True)
    with shutting_down(agent) as shutdown:
        shutdown.await_release()
        assert shutdown.stories == {}
    assert (shutdown.report["result"], shutdown.report.pod("web")["outcome"]) == ("observed", "planned")
    assert not lab.node("agent")["spec"].get("unschedulable") and "prestop" not in str(shutdown.stories)


@pytest.mark.parametrize("release", ["resume", variant("uncordon")])
def test_a_node_can_stay_cordoned_until_someone_says_otherwise(lab, agent, release):
    configure(agent, stayCordoned=True)
    power_off(agent)
    agent.boot()
    wait_protected(agent)
    wait(lambda: "stayCordoned" in (cli_json(agent, "status")["waitingFor"] or ""), 30, "word of it")
    assert lab.node("agent")["spec"]["unschedulable"]
    if release == "resume":
        assert cli(agent, "resume") == (0, "agent is uncordoned.")
    else:
        lab.cordon("agent", False)
    lab.wait(lambda: "k3s-shutdownd/marks" not in lab.node("agent")["metadata"]["annotations"], 5, "end of our record")
    lab.wait_schedulable("agent", 10)


def test_a_reload_keeps_the_lock_and_a_broken_file_keeps_the_last_good_values(lab, agent):
    def lock():
        return agent.sh("ls /run/systemd/inhibit")

    held = lock()
    configure(agent, shutdownGracePeriod="1m0s")
    assert lock() == held and cli_json(agent, "status")["deadline"] == 90
    began = now()
    agent.put(DROP_IN, "# ours\nshutdownGracePerod: 5m\n")
    for action in ("reload", "restart"):
        has_failed = "failed" in agent.sh(f"systemctl {action} k3s-shutdownd", check=False)
        assert has_failed == (action == "reload")
        wait(lambda: cli_json(agent, "status")["configProblem"], 5, "word of it")
        assert cli_json(agent, "status")["deadline"] == 90 and locks(agent) == ["k3s-shutdownd"]
    assert any(f"{DROP_IN}:2" in line and "shutdownGracePeriod" in line for line in said(agent, began, "-p", "err"))


@pytest.mark.variant
def test_an_idle_daemon_listens_on_no_port_and_writes_to_no_disk(lab, agent):
    pid = agent.sh("systemctl show -P MainPID k3s-shutdownd").strip()
    agent.sh("touch /run/since")
    began = now()
    small_workload(lab, agent)
    agent.sh("systemctl reload k3s-shutdownd; sleep 1")
    assert agent.sh(f"find /etc /usr/lib/k3s-shutdownd $(ls -d {STATE}) -newer /run/since") == ""
    assert said(agent, began) == ["Reloading the configuration"]
    assert f"pid={pid}," not in agent.sh("ss -lptuxH | grep LISTEN") and f"pid={pid}," in agent.sh("ss -ptH")


@pytest.mark.variant
def test_retire_removes_a_dead_node_but_not_a_live_one_and_names_a_finalizer(lab, server, agent):
    assert "admin credentials" in cli(agent, "retire --yes")[1]
    assert "no node named" in cli(server, "retire nowhere --yes")[1]
    code, output = cli(server, "retire agent --yes")
    assert code == 1 and "is alive" in output and lab.node("agent")

    agent.cut_power()
    lease = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/agent"
    lab.api("PATCH", lease, {"spec": {"leaseDurationSeconds": 2}})
    lab.api("PATCH", "/api/v1/nodes/agent", {"metadata": {"finalizers": ["lab.test/slow"]}})
    code, output = cli(server, "retire agent --yes --timeout 1s")
    assert code == 1 and "lab.test/slow" in output
    lab.api("PATCH", "/api/v1/nodes/agent", {"metadata": {"finalizers": None}})
    lab.start()
    lab.wait(lambda: lab.api("GET", lease), 30, "a new lease")
    agent.cut_power()
    lab.api("PATCH", lease, {"spec": {"leaseDurationSeconds": 2}})
    assert (cli(server, "retire agent --yes")[0], lab.node("agent")) == (0, {})


@pytest.mark.variant
@pytest.mark.usefixtures("spoils_the_cluster")
def test_an_agent_retires_itself_with_borrowed_credentials(lab, server, agent):
    small_workload(lab, agent)
    agent.put("/run/admin.yaml", server.read("/etc/rancher/k3s/k3s.yaml"))
    began = now()
    code, output = cli(agent, "retire --yes --kubeconfig /run/admin.yaml")
    assert (code, lab.node("agent"), leftovers(agent)) == (0, {}, []), output
    assert_stopped_in_order(agent, began, *TIERS)
