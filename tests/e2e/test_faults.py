"""Shutdowns during which something else is broken."""

import contextlib
import re
import time
from signal import SIGKILL, SIGSTOP

import pytest

from tests.e2e import scenes
from tests.e2e.product import (
    STATE,
    cli_json,
    come_back,
    place,
    power_off,
    reports,
    said,
    shut_down,
    shutting_down,
    wait_protected,
)
from tests.e2e.scenes import (
    API_FAULTS,
    PHASES,
    TIERS,
    assert_nothing_repeated,
    reach,
    small_workload,
    variant,
    watch_for_phase,
)
from tests.lab import now, refuse_api, wait
from tests.lab.workloads import pod_spec, workload


@pytest.mark.parametrize(
    ("phase", "delay"),
    [
        ("evict", 0.8),
        variant("stop residents", 0.6),
        *(variant(p, 0) for p in PHASES),
    ],
)
def test_the_stop_hook_finishes_for_a_daemon_that_is_killed(lab, agent, phase, delay):
    small_workload(lab, agent, flush=1)
    watcher = watch_for_phase(agent, phase, delay, SIGKILL)

    shutdown = power_off(agent)

    reach(watcher)
    assert_nothing_repeated(shutdown)
    (report,) = reports(agent)
    assert [problem for problem in report.problems if problem[0] != "hook"] == []
    assert len(report.about("pod")) == 5 and report["result"] != "unfinished"
    assert lab.node("agent")["spec"]["unschedulable"]
    assert not [
        e for e in lab.audit(shutdown.began) if e.get("requestObject", {}).get("spec") == {"unschedulable": None}
    ]


@pytest.mark.variant
def test_a_daemon_that_is_restarted_during_the_delay_resumes(lab, agent):
    small_workload(lab, agent, flush=2)
    watcher = watch_for_phase(agent, "stop residents", 0.6, SIGKILL)
    with shutting_down(agent) as shutdown:
        reach(watcher)
        wait(lambda: shutdown.report["result"] != "unfinished", 60, "end of the sequence")
        assert lab.node("agent")["spec"]["unschedulable"]
    shutdown.assert_in_order(*TIERS)
    assert "the restarted daemon" in shutdown.report.about("note")["Resumed"]["detail"] and shutdown.leftovers == []


@pytest.mark.parametrize(
    ("fault", "when"),
    [
        *(("refuses", "midway"), variant("drops", "from the start"), variant("throttles", "midway")),
        *(variant("refuses", "from the start"), variant("drops", "midway"), variant("throttles", "from the start")),
    ],
)
def test_pods_stop_in_order_without_the_api(lab, agent, fault, when):
    midway = when == "midway"
    small_workload(lab, agent, flush=2)
    with contextlib.ExitStack() as stack:
        if not midway:
            stack.enter_context(API_FAULTS[fault](agent))
        with shutting_down(agent) as shutdown:
            if midway:
                wait(lambda: agent.evidence(shutdown.began), 10, "first hook", 0.02)
                stack.enter_context(API_FAULTS[fault](agent))
    shutdown.assert_in_order(*TIERS)
    report = shutdown.report
    # The second web pod is kept back for the first's replacement, which the fault may or may not hide.
    problems = [each for each in report.problems if not (midway and each[1] == "Service default/web")]
    assert (problems, shutdown.leftovers) == ([("note", "API", "degraded")], [])
    # The API is waited for once, not once a pod. One that throttles is slow, not dead.
    waiting_for_pods = sum(pod["duration"] for pod in report.about("pod").values())
    # Once a hand-over has begun, it is given `disruptionBudgetTimeout` to come back.
    assert report["duration"] - waiting_for_pods < (20 if fault == "throttles" else 12) + (20 if midway else 0)
    come_back(lab)


@pytest.mark.parametrize("mishap", [scenes.stop_k3s, variant(scenes.crash_loop_k3s)])
def test_containers_that_k3s_left_behind_stop_in_order(lab, agent, mishap):
    small_workload(lab, agent)
    mishap(agent)
    agent.sh("systemctl restart k3s-shutdownd")

    shutdown = shut_down(agent)

    shutdown.assert_in_order(*TIERS)
    assert (shutdown.report.problems, shutdown.leftovers) == ([], [])
    assert lab.node("agent")["spec"]["unschedulable"]
    lab.wait(lambda: not lab.ready_endpoints("agent"), 5, "withdrawal of the endpoints")


def test_without_containerd_pods_get_term_a_wait_and_kill(lab, agent):
    place(
        lab, agent, 2, workload("Pod", "polite", pod_spec(1)), workload("Pod", "deaf", pod_spec(grace=3, ignore=True))
    )
    scenes.break_containerd(agent)

    shutdown = shut_down(agent)

    assert shutdown.stories == {"polite": ["signal", "clean"], "deaf": ["signal"]}
    assert sorted(shutdown.report.problems) == [("note", "Runtime", "degraded"), ("pod", "default/deaf", "killed")]
    assert shutdown.leftovers == []


@pytest.mark.parametrize("phase", ["cordon", *map(variant, ("evict", "stop residents", "sweep"))])
def test_after_a_power_cut_the_node_returns_and_reports_an_unfinished_shutdown(lab, agent, phase):
    small_workload(lab, agent)
    # Stopping the daemon first makes the cut land where it is aimed.
    watcher = watch_for_phase(agent, "before drain" if phase == "cordon" else phase, signal=SIGSTOP)
    agent.sh("systemctl poweroff")
    reach(watcher)
    agent.cut_power()
    if phase == "cordon":  # So early that the report never reached the disk.
        for file in agent.path(STATE).glob("reports/*"):
            file.unlink()
    assert lab.node("agent")["spec"]["unschedulable"]

    booted = now()
    come_back(lab)

    wait(lambda: any("back in service" in line and "unfinished" in line for line in said(agent, booted)), 10, "word")
    assert cli_json(agent, "report")["result"] == "unfinished"


@pytest.mark.parametrize(
    "damage",
    [
        f"mount -t tmpfs -o size=4k full {STATE}; mount -t tmpfs -o size=4k full /run/k3s-shutdownd; "
        f"head -c 4096 /dev/zero | tee {STATE}/fill >/run/k3s-shutdownd/fill",
        variant(f"mount --bind -o ro {STATE} {STATE}; mount --bind -o ro /run/k3s-shutdownd /run/k3s-shutdownd"),
        variant(
            f"mkdir -p {STATE}/reports; head -c 999 /dev/urandom | tee >/dev/null {STATE}/last-good-config.json "
            f"{STATE}/reports/000001-{'0' * 32}.json /run/k3s-shutdownd/{{progress.jsonl,pods.json,urgency.json}}"
        ),
    ],
    ids=["full", "read-only", "corrupt"],
)
def test_the_drain_goes_on_when_our_files_fail(lab, agent, damage):
    small_workload(lab, agent)
    agent.sh(f"set -e; mkdir -p {STATE}; {damage}; systemctl restart k3s-shutdownd")

    shutdown = shut_down(agent)

    shutdown.assert_in_order(*TIERS)
    entries = agent.journal("SYSLOG_IDENTIFIER=k3s-shutdownd", since=shutdown.began)
    assert len({e["POD"] for e in entries if e.get("OUTCOME") == "stopped"}) == 5 and shutdown.leftovers == []
    assert next(e for e in entries if e["MESSAGE"].startswith("Finished"))["OUTCOME"] == "clean"


@pytest.mark.variant
@pytest.mark.parametrize("absence", [5, 120])
def test_the_return_outlasts_an_absent_api_a_wrong_clock_and_a_rotated_certificate(lab, agent, absence):
    def waits_for(cause):
        wait(lambda: re.search(cause, cli_json(agent, "status")["waitingFor"] or ""), 30, f"word of {cause}", 0.5)

    shut_down(agent)
    certificate = f"{agent.data_dir}/agent/client-kubelet.crt"
    library = next(lab.layers[-1].glob("usr/lib/*/faketime/libfaketimeMT.so.1")).relative_to(lab.layers[-1])
    clock = f"LD_PRELOAD=/{library} FAKETIME_TIMESTAMP_FILE=/etc/clock FAKETIME_NO_CACHE=1 DONT_FAKE_MONOTONIC=1"
    drop_in = "/etc/systemd/system/k3s-shutdownd.service.d/clock.conf"
    agent.put(drop_in, f"[Service]\nEnvironment={clock} FAKETIME_FORCE_MONOTONIC_FIX=0\n")
    agent.put("/etc/clock", "-3650d\n")
    try:
        with refuse_api(agent):
            agent.boot()
            wait_protected(agent)
            # The cause is that of whoever was asked last: the server refuses, and the agent's proxy hangs up.
            waits_for("connection refused|connection reset by peer|no whole answer")
            time.sleep(absence)
        waits_for("not yet valid")
        # A certificate for someone else stands in for one that has expired.
        for file, path in zip(
            lab.pki.issue("stale", "/CN=stale"), (certificate, certificate[:-3] + "key"), strict=True
        ):
            agent.put(path, file.read_bytes())
        agent.put("/etc/clock", "+0\n")
        waits_for("forbidden")
        assert lab.node("agent")["spec"]["unschedulable"]
    finally:
        agent.path(drop_in).unlink()
        rotated = lab.pki.issue("rotated", "/O=system:nodes/CN=system:node:agent")
        for file, path in zip(rotated, (certificate, certificate[:-3] + "key"), strict=True):
            agent.put(path, file.read_bytes())
    agent.sh("systemctl restart k3s-agent")  # That is when k3s rotates them.
    lab.wait_schedulable("agent", 60)
    assert agent.sh("systemctl show -P NRestarts k3s-shutdownd") == "0\n"
