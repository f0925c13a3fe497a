"""`reboot` as the nightly timer runs it: how it is steered, what it promises, and what it leaves for the morning."""

import json
import time

import pytest
import yaml

from tests.e2e.conftest import layout
from tests.e2e.product import (
    AS_THE_TIMER_DOES,
    GRACEFUL,
    cli,
    cli_json,
    come_back,
    configure,
    only_on,
    place,
    recipe,
    reports,
    said,
    shut_down,
    stories,
    times,
    unwrapped,
    wait_for_offer,
    wait_protected,
    wait_status,
)
from tests.e2e.scenes import endless_job, until_go
from tests.lab import is_ready, now, traffic, wait
from tests.lab.api import url
from tests.lab.traffic import server_spec
from tests.lab.workloads import EVIDENCE, budget, pod_spec, service, workload
from tests.proof.reboots import boot_again

EXCLUDE = "node.kubernetes.io/exclude-from-external-load-balancers"
KARPENTER = "karpenter.sh/do-not-disrupt"
STALL = """
import os, pathlib, pty, time
pid, terminal = pty.fork()
if not pid:
    os.execvp("k3s-shutdownd", ["k3s-shutdownd", "reboot", "--yes"])
output = b""
while b"still running" not in output:
    output += os.read(terminal, 4096)
os.write(terminal, b"\\x13")  # Ctrl-S
heartbeat, last = pathlib.Path("/run/k3s-shutdownd/progress.lock"), None
while last != (last := heartbeat.read_text()):
    time.sleep(1)
print("stalled", flush=True)
time.sleep(60)
"""
UNIT = "k3s-shutdownd-reboot"


make_lab = layout("server", "agent", "other")


@pytest.fixture
def other(lab):
    return lab.nodes["other"]


def events(lab, reason, since):
    posted = (each for each in lab.audit(since) if each["objectRef"]["resource"] == "events")
    return [
        each["requestObject"]["message"] for each in posted if each.get("requestObject", {}).get("reason") == reason
    ]


def metric(node, name):
    lines = node.read("/run/k3s-shutdownd/k3s-shutdownd.prom").splitlines()
    return next((float(line.split()[-1]) for line in lines if line.startswith(f"k3s_shutdownd_{name} ")), None)


def begin_as_the_timer_does(node):
    node.sh(AS_THE_TIMER_DOES)


@pytest.mark.variant
def test_the_lock_lasts_until_a_slow_member_is_ready_and_the_report_has_the_whole_outage(lab, server, agent, other):
    def members(node):
        pair = workload("StatefulSet", f"pair-{node.name}", server_spec(startup=20, **only_on(node)))
        pair["spec"]["template"]["metadata"]["labels"]["of"] = "pair"
        return pair

    pair = service("pair")
    pair["spec"]["selector"] = {"of": "pair"}
    solo = workload("StatefulSet", "solo", server_spec(startup=8, **only_on(agent)))
    lab.apply(members(agent), members(other), pair, solo, service("solo"))
    lab.wait_ready(3)
    configure(agent, hooks={"afterReturn": [{"command": "echo $SHUTDOWN_RESULT >/run/told"}]})
    still_down = []

    def is_over(seen):
        if seen.order == ["agent"] and not still_down:
            wait_protected(agent)
            still_down.append(cli(agent, "report")[1])
        return len(seen.order) == 2

    with traffic.sending(server, {name: traffic.http(name) for name in ("pair", "solo")}) as requests:
        begin_as_the_timer_does(agent)
        wait_status(other, "held by agent")
        begin_as_the_timer_does(other)
        seen = boot_again([agent, other], is_over, 300)
        assert cli(other, "wait --pods")[0] == 0

    failures, outage = requests.failures("solo"), reports(agent)[-1].about("note")["Outage of default/solo"]
    print(f"clients: {failures[-1] - failures[0]:.1f} s; report: {outage['detail']}")
    assert seen.order == ["agent", "other"] and requests.errors("pair") == {}
    assert outage["duration"] == pytest.approx(failures[-1] - failures[0], abs=2)
    assert "default/solo: still down" in still_down[0] and agent.read("/run/told").split() == ["clean"]


@pytest.mark.variant
def test_a_replacement_that_never_gets_ready_stops_the_queue_until_that_is_cancelled(lab, server, agent, other):
    spec = pod_spec()
    spec["containers"][0]["readinessProbe"] = {
        "exec": {"command": ["test", "-e", "/evidence/sound"]},
        "periodSeconds": 1,
    }
    agent.sh(f"touch {EVIDENCE}/sound")
    place(lab, agent, 1, workload("StatefulSet", "db", spec))
    began = now()
    begin_as_the_timer_does(agent)
    boot_again([agent], lambda seen: seen.order, 60)
    wait_protected(agent)

    wait_status(server, "default/db-0 isn't ready (its probe doesn't pass)", "status --all")
    code, output = cli(other, "reboot --yes --timeout 2s")
    assert code == 1 and "agent is still recovering: default/db-0" in output
    lab.wait(lambda: events(lab, "PodsNotRecovered", began), 140, "Event", 2)
    wait(lambda: metric(agent, 'pods_not_recovered{workload="default/db"}') == 1, 5, "metric")
    assert cli(agent, "wait --pods --timeout 1s")[0] == 1

    assert cli(agent, "reboot --cancel") == (0, "The reboot is cancelled.")
    assert cli(other, "check --wait 10s")[0] == 0


def test_a_hold_and_a_gate_are_shown_and_a_reboot_that_gives_up_is_on_the_record(lab, server, agent):
    place(lab, agent, 1, workload("Pod", "backup", pod_spec(), annotations={"k3s-shutdownd/hold": "nightly backup"}))
    hooks = yaml.safe_load(recipe("A gate"))["hooks"] | yaml.safe_load(recipe("A notification"))["hooks"]
    configure(agent, hooks=hooks)
    agent.put("/usr/local/bin/notify-ops", '#!/bin/sh\necho "$1" >>/run/told\n', 0o755)
    agent.sh("systemd-run --unit backup sleep inf")
    began = now()

    begin_as_the_timer_does(agent)
    wait_status(agent, "default/backup has a hold: nightly backup")
    lab.kubectl("annotate", "pod", "backup", "k3s-shutdownd/hold-")
    wait_status(server, "a backup is running", "status --all")
    wait(lambda: metric(agent, 'reboot_waiting{reason="gate"}') == 1, 15, "metric")
    pause, go_on = (line.split()[1:] for line in recipe("Pausing every node").strip().splitlines())
    lab.kubectl(*pause)
    wait_status(agent, "this node has a hold")
    assert cli(agent, "reboot --cancel") == (0, "The reboot is cancelled.")
    assert agent.sh("systemctl --failed --no-legend").count(UNIT) == 0 and reports(agent) == []

    asked = now()
    code, output = cli(agent, "reboot --yes --timeout 3s")
    lab.kubectl(*go_on)
    assert code == 1 and now() - asked < 7 and stories(agent, began) == {}
    assert [(each["action"], each["result"]) for each in reports(agent)] == [("reboot", "called-off")]
    for told in (output, *events(lab, "RebootFailed", began), said(agent, asked, "-p", "warning")[-1]):
        assert "this node has a hold" in told
    assert len(events(lab, "RebootFailed", began)) == 1 and "this node has a hold" in agent.read("/run/told")
    wait(lambda: (metric(agent, "reboot_failed"), metric(agent, "reboot_required")) == (1, 1), 40, "metrics")


@pytest.mark.variant
def test_a_stuck_drain_gives_way_and_a_cancelled_one_is_undone(lab, agent, other):
    place(lab, agent, 1, endless_job(agent))
    began, waiter = now(), agent.spawn("exec k3s-shutdownd reboot --yes --drain-timeout 6s")
    wait_status(other, "still running: default/job", "status --all")
    assert metric(agent, "return_pending") == 0

    begin_as_the_timer_does(other)
    boot_again([other], lambda seen: seen.order, 60)
    lab.wait(lambda: len(reports(agent)) == 2, 90, "second try")
    assert cli(agent, "reboot --cancel") == (0, "The reboot is cancelled.")

    lab.wait_schedulable("agent", 5)
    causes = [each.about("note")["Called off"]["detail"] for each in reports(agent)]
    assert "stuck for 6 s: still running" in causes[0] and "cancelled" in causes[1]
    assert waiter.wait(5) != 0 and stories(agent, began) == {} and not events(lab, "RebootFailed", began)


@pytest.mark.variant
def test_pods_get_their_whole_grace_and_a_job_finishes_first(lab, agent):
    configure(agent, shutdownGracePeriod="4s", cleanupGracePeriod="10s")
    stays = workload("StatefulSet", "stays", pod_spec(16, grace=600, **only_on(agent)))
    place(lab, agent, 3, endless_job(agent), workload("StatefulSet", "moves", pod_spec(16, grace=600)), stays)
    began = now()
    begin_as_the_timer_does(agent)
    wait_status(agent, "still running: default/job")
    agent.sh(f"touch {EVIDENCE}/go")
    agent.wait_off(90)

    assert sorted(stories(agent, began).values()) == [["clean"], GRACEFUL, GRACEFUL]
    assert times(agent, began, "job", "clean") < times(agent, began, "moves", "prestop")
    assert reports(agent)[-1]["result"] == "clean"


@pytest.mark.variant
def test_pods_that_cannot_leave_count_against_their_budget_together(lab, agent):
    wait_for_offer(lab)
    pinned = workload("StatefulSet", "db", pod_spec(**only_on(agent)), 2, podManagementPolicy="Parallel")
    place(lab, agent, 2, pinned, budget("db", "db", maxUnavailable=1))
    wait_status(agent, "default/db lets 1 pod go, and 2 would stop together", "check")
    began = now()
    assert cli(agent, "reboot --yes --timeout 2s")[0] == 1 and stories(agent, began) == {}

    lab.apply(budget("db", "db", maxUnavailable=2))
    assert cli(agent, "check --wait 15s")[0] == 0


@pytest.mark.variant
def test_it_names_the_pod_that_is_never_ready_and_why(lab, agent):
    spec = pod_spec()
    spec["containers"][0].update(image="missing", imagePullPolicy="Never")
    place(
        lab, agent, 1, workload("Deployment", "web", pod_spec(**only_on(agent))), budget("web", "web", minAvailable=1)
    )
    lab.apply(workload("Deployment", "web", spec))
    lab.wait(lambda: "ErrImageNeverPull" in json.dumps(lab.pods()), 30, "failure of the rollout")

    code, output = cli(agent, "reboot --yes --timeout 2s")

    assert code == 1 and "default/web" in output and "(ErrImageNeverPull)" in output.splitlines()[-1]


@pytest.mark.variant
def test_a_pod_that_is_never_ready_and_holds_its_own_budget_gets_a_hint(lab, agent):
    spec = pod_spec()
    spec["containers"][0]["readinessProbe"] = {"exec": {"command": ["false"]}, "periodSeconds": 1}
    lab.apply(workload("StatefulSet", "db", {**spec, **only_on(agent)}), budget("db", "db", minAvailable=1))
    lab.wait(lambda: lab.get("pod", "db-0").get("status", {}).get("phase") == "Running", 30, "start")

    code, output = cli(agent, "reboot --yes --timeout 2s")

    assert code == 1 and "unhealthyPodEvictionPolicy" in output.splitlines()[-1]


@pytest.mark.variant
def test_the_deletion_of_a_storage_pod_is_no_consent(lab, agent):
    labels = {"longhorn.io/component": "instance-manager"}
    storage = workload("Pod", "storage", pod_spec(ignore=True, grace=60), labels=labels)
    db = workload("StatefulSet", "db", pod_spec(**only_on(agent)))
    place(lab, agent, 2, storage, db, budget("storage", "storage", minAvailable=1))
    began, waiter = now(), agent.spawn("exec k3s-shutdownd reboot --yes --timeout 50s")
    wait_status(agent, "the PDB of default/storage refuses")
    assert is_ready(lab.node("agent"))

    lab.api("DELETE", url("pod", "storage"))

    assert "default/storage was deleted before its PDB had agreed" in unwrapped(waiter.communicate(timeout=20)[0])
    assert waiter.returncode == 1 and "db-0" not in stories(agent, began)


@pytest.mark.variant
def test_a_node_that_is_cordoned_and_not_ready_counts_as_down(lab, agent, other):
    lab.cordon("other")
    try:
        assert cli(agent, "check")[0] == 0
        other.sh(f"systemctl stop {other.unit}")
        lab.wait(lambda: not is_ready(lab.node("other")), 90, "NotReady", 1)
        code, output = cli(agent, "reboot --yes --timeout 2s")
    finally:
        lab.cordon("other", False)
    assert code == 1 and "other is down" in output.splitlines()[-1]


@pytest.mark.variant
def test_if_required_tells_an_error_from_a_no_and_asks_again_at_its_turn(lab, agent):
    def answer(script):
        agent.put("/run/bin/needs-restarting", f"#!/bin/sh\n{script}\n", 0o755)

    command = "PATH=/run/bin:$PATH LANG=pl_PL.UTF-8 exec k3s-shutdownd reboot --yes --if-required"
    answer("echo 'Error: rpmdb open failed' >&2; exit 1")
    failed = agent.spawn(command)
    assert "rpmdb open failed" in unwrapped(failed.communicate(timeout=30)[0]) and failed.returncode == 1

    lab.kubectl("annotate", "node", "agent", "k3s-shutdownd/hold=not yet")
    answer("[ $LC_ALL = C ] && echo 'Reboot is required.' || echo 'Wymagany restart.'; exit 1")
    waiter = agent.spawn(command)
    wait_status(agent, "this node has a hold")
    answer("exit 0")
    lab.kubectl("annotate", "node", "agent", "k3s-shutdownd/hold-")
    assert "No reboot is required any more." in waiter.communicate(timeout=30)[0] and waiter.returncode == 0
    assert agent.is_on and not lab.node("agent")["spec"].get("unschedulable")


@pytest.mark.variant
def test_pods_that_ask_not_to_be_disturbed_finish_if_they_end_by_themselves(lab, agent):
    asks = {"autoscaler": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}, "karpenter": {KARPENTER: "true"}}
    ending = [
        workload("Pod", name, until_go(agent, restartPolicy="Never"), annotations=ask) for name, ask in asks.items()
    ]
    place(lab, agent, 3, *ending, workload("StatefulSet", "endless", pod_spec(), annotations=asks["karpenter"]))
    began = now()
    begin_as_the_timer_does(agent)
    wait_status(agent, "still running: default/autoscaler, default/karpenter")
    assert stories(agent, began) == {}

    agent.sh(f"touch {EVIDENCE}/go")

    agent.wait_off(60)
    assert stories(agent, began) == {"autoscaler": ["clean"], "karpenter": ["clean"], "endless-0": GRACEFUL}


@pytest.mark.variant
def test_the_timeout_holds_while_a_pod_stops_and_the_lock_lasts_until_that_is_back(lab, agent, other):
    place(lab, agent, 1, workload("StatefulSet", "db", pod_spec(25, grace=600)))
    began = now()

    code, output = cli(agent, "reboot --yes --timeout 13s")  # The others get 5 s of that to join the queue.

    assert code == 1 and now() - began < 17 and "default/db-0 to exit" in output.splitlines()[-1]
    assert "agent is still recovering" in cli(other, "reboot --yes --timeout 3s")[1]
    assert cli(other, "check --wait 60s")[0] == 0
    assert stories(agent, began)["db-0"][:3] == GRACEFUL and is_ready(lab.get("pod", "db-0"))


@pytest.mark.variant
def test_a_terminal_that_takes_no_more_output_does_not_hold_up_a_power_off(lab, agent):
    place(lab, agent, 2, endless_job(agent), workload("StatefulSet", "db", pod_spec(1, **only_on(agent))))
    agent.put("/run/stall.py", STALL)
    assert agent.spawn("exec python3 /run/stall.py").stdout.readline() == "stalled\n"

    shutdown = shut_down(agent, "k3s-shutdownd poweroff --within 15s")

    assert shutdown.stories["db-0"] == GRACEFUL and shutdown.released_after < 10
    assert [each["result"] for each in reports(agent)] == ["called-off", "clean"]


def test_a_suspended_reboot_does_not_hold_up_a_power_off(lab, agent):
    place(lab, agent, 2, endless_job(agent), workload("StatefulSet", "db", pod_spec(1, **only_on(agent))))
    begin_as_the_timer_does(agent)
    wait_status(agent, "still running: default/job")
    agent.sh(f"systemctl kill --signal=STOP --kill-who=main {UNIT}")

    shutdown = shut_down(agent, "k3s-shutdownd poweroff --within 15s")

    assert shutdown.stories["db-0"] == GRACEFUL and shutdown.released_after < 10
    assert [each["result"] for each in reports(agent)] == ["called-off", "clean"]


@pytest.mark.variant
def test_a_disk_swap(lab, agent, other):
    before, after = (recipe("A disk swap", block).strip().splitlines() for block in (0, 1))
    shut_down(agent, before[1])
    lab.kubectl(*before[0].replace("edge-2", "agent").split()[1:])  # It may come while the node is off.
    assert cli(other, "check")[0] == 0

    agent.boot()
    wait_protected(agent)
    wait_status(agent, "maintenance to be removed")
    time.sleep(3)
    assert lab.node("agent")["spec"]["unschedulable"] and metric(agent, "return_pending") == 0
    lab.kubectl(*after[0].replace("edge-2", "agent").split()[1:])
    assert cli(agent, "wait --pods --timeout 20s")[0] == 0


@pytest.mark.variant
def test_a_node_takes_back_what_it_set_although_its_record_has_gone(lab, agent):
    shut_down(agent)
    lab.kubectl("annotate", "node", "agent", "k3s-shutdownd/marks-")
    come_back(lab)
    assert EXCLUDE not in lab.node("agent")["metadata"]["labels"]


@pytest.mark.variant
def test_the_report_tells_of_the_drain_before_a_power_off(lab, agent):
    place(lab, agent, 1, workload("StatefulSet", "db", pod_spec(**only_on(agent))))
    assert cli(agent, "drain --yes")[0] == 0
    shut_down(agent)
    come_back(lab)
    output = cli(agent, "report")[1]
    assert "power-off of agent" in output and "default/db-0" in output.partition("The drain before it")[2]


@pytest.mark.variant
def test_status_says_when_k3s_has_been_uninstalled(agent):
    unit = f"/etc/systemd/system/{agent.unit}.service"
    agent.sh(f"k3s-shutdownd drain --yes && mv {unit} /root/unit && systemctl daemon-reload")
    try:
        wait_status(agent, "k3s has been uninstalled")
        assert "resume" not in cli(agent, "status")[1]
    finally:
        agent.sh(f"mv /root/unit {unit}")


@pytest.mark.variant
def test_moving_from_kured_to_a_timer_with_days_and_hours(lab, agent):
    kured = workload("DaemonSet", "kured", pod_spec())
    kured["metadata"]["namespace"] = "kube-system"
    lab.apply(kured)
    lab.kubectl(*recipe("Moving from kured").split()[1:])
    for block, kind in enumerate(("timer", "service")):
        agent.put(f"/run/systemd/system/{UNIT}.{kind}.d/override.conf", recipe("Days and hours", block))
    agent.sh(f"systemctl daemon-reload; systemctl start {UNIT}.timer")

    assert not lab.get("daemonset", "kured", "kube-system") and cli_json(agent, "status")["reboot"]["timer"]
    assert agent.sh(f"systemctl show --value -p NextElapseUSecRealtime {UNIT}.timer").split()[0] in ("Sat", "Sun")
    begin_as_the_timer_does(agent)
    agent.wait_off(60)
    assert [(each["action"], each["result"], each["byTimer"]) for each in reports(agent)] == [("reboot", "clean", True)]


@pytest.mark.variant
def test_a_consent_that_no_longer_holds_and_a_late_block_lock_keep_the_pods_running(lab, agent):
    db = workload("StatefulSet", "db", pod_spec(**only_on(agent)))
    place(lab, agent, 2, endless_job(agent), db, budget("db", "db", minAvailable=0))
    wait(lambda: cli(agent, "check")[0] == 0, 15, "consent")
    began = now()
    begin_as_the_timer_does(agent)
    wait_status(agent, "still running: default/job")
    agent.sh(f"systemd-run --unit apt systemd-inhibit --what=shutdown --who=apt sleep inf; touch {EVIDENCE}/go")
    wait_status(agent, "apt blocks shutdowns")
    lab.apply(budget("db", "db", minAvailable=1))
    wait_status(agent, "the PDB of default/db-0 refuses")
    agent.sh("systemctl stop apt")
    time.sleep(3)
    assert "db-0" not in stories(agent, began) and is_ready(lab.node("agent"))

    lab.apply(budget("db", "db", minAvailable=0))
    agent.wait_off(30)
    assert stories(agent, began)["db-0"] == GRACEFUL


@pytest.mark.variant
def test_no_turn_begins_just_after_the_only_server_is_back(lab, server, agent):
    shut_down(server)
    come_back(lab)
    code, output = cli(agent, "reboot --yes --timeout 8s")
    assert code == 1 and "the API has only just come back" in output.splitlines()[-1]


@pytest.mark.variant
def test_a_lone_pod_moves_only_once_although_its_node_asks_first(lab, server, agent, other):
    place(lab, agent, 1, workload("StatefulSet", "db", pod_spec(0.2)), service("db"))
    lab.cordon("server")
    began = now()
    for node in (agent, other):
        begin_as_the_timer_does(node)

    seen = boot_again([agent, other], lambda seen: len(seen.order) == 2, 200)

    assert cli(agent, "wait --pods")[0] == 0 and seen.order == ["other", "agent"]
    lab.cordon("server", False)
    assert (stories(agent, began), stories(other, began)) == ({"db-0": GRACEFUL}, {"db-0": ["start"]})


@pytest.mark.variant
class TestWithFourNodes:
    make_lab = layout("server", "agent", "other", "first")

    def test_the_longest_waiter_goes_first_and_a_server_last(self, lab, server, agent, other):
        """They join while the first is draining: the server first, and the agents against the order of their names."""
        first = lab.nodes["first"]
        place(lab, first, 1, endless_job(first))
        for node in (first, server, other, agent):
            begin_as_the_timer_does(node)
            lab.wait(
                lambda node=node: "k3s-shutdownd/reboot" in lab.node(node.name)["metadata"]["annotations"], 30, "wish"
            )
            wait_status(first, "still running: default/job")
        first.sh(f"touch {EVIDENCE}/go")

        seen = boot_again(list(lab.nodes.values()), lambda seen: len(seen.order) == 4, 200)

        assert seen.order == ["first", "other", "agent", "server"] and seen.most_out_of_service == 1
