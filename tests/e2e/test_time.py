"""Who gets the time when there is too little of it."""

import contextlib
import math
import time

import pytest

from tests.e2e.conftest import layout
from tests.e2e.product import (
    GRACEFUL,
    cli_json,
    configure,
    only_on,
    place,
    power_off,
    shut_down,
    shutting_down,
    wait_for_pod_list,
)
from tests.e2e.scenes import TIERS, reach, small_workload, variant, watch_for_phase
from tests.e2e.verdicts import (
    assert_all_graceful,
    assert_entries_are_true,
    assert_fenced,
    assert_nothing_else_is_blamed,
    evicted,
    pod_names,
    requests,
)
from tests.lab import drop_api, now, wait
from tests.lab.slowness import delay_containerd, freeze, keep_busy, silence_containerd
from tests.lab.webhook import hang_evictions
from tests.lab.workloads import SAN, budget, host_path, mount, pod_spec, priority_class, workload

# In a file for each pod, since a replacement on the other node has a heartbeat too.
HEARTBEAT = "(while :; do cut -d' ' -f1 /proc/uptime >>/san/$POD; sleep 0.5; done) &"


def within(seconds):
    return f"k3s-shutdownd poweroff --within {seconds}s"


def assert_kept_to(shutdown, seconds):
    """The command's own start and our polling are on this clock too."""
    assert shutdown.released_after < seconds + 5


class TestOnTheOnlyNode:
    make_lab = layout("server")

    @pytest.mark.variant
    def test_a_slow_pod_gets_the_time_that_later_tiers_do_not_need(self, lab, server):
        place(
            lab,
            server,
            4,
            workload("Deployment", "app", pod_spec(12)),
            workload("Deployment", "dns", pod_spec(0.2, priorityClassName="system-cluster-critical")),
            workload("DaemonSet", "logs", pod_spec(0.2)),
            workload("DaemonSet", "net", pod_spec(0.2, priorityClassName="system-node-critical")),
        )
        wait_for_pod_list(server, 4)
        pods = pod_names(server)

        shutdown = shut_down(server, within(20))

        assert_all_graceful(shutdown, pods)
        assert shutdown.times("app", "signal")[0] < min(shutdown.times(("dns", "net"), "prestop"))
        assert (shutdown.report.problems, shutdown.leftovers) == ([], [])
        assert_kept_to(shutdown, 20)


def deaf_pod_before_a_database(lab, node, asks, needs):
    deaf = mount(pod_spec(grace=3600, ignore=True, setup=HEARTBEAT), "/san", host_path(SAN), "lab")
    db = pod_spec(needs, grace=asks, priorityClassName="db")
    place(
        lab,
        node,
        2,
        priority_class("db", 1000),
        workload("Deployment", "deaf", deaf),
        workload("StatefulSet", "db", db),
    )
    wait_for_pod_list(node, 2)


def test_the_plan_gives_a_database_its_grace_behind_a_pod_that_asks_for_an_hour(lab, agent):
    deaf_pod_before_a_database(lab, agent, asks=60, needs=0)

    deaf, db = cli_json(agent, "plan")["pods"]

    assert (db["name"], db["grace"], db["cutShort"]) == ("db-0", 60, False)
    assert deaf["tier"] < db["tier"] and deaf["cutShort"]


@pytest.mark.variant
@pytest.mark.parametrize(("period", "asks", "needs"), [(30, 15, 13), (120, 60, 55)])
def test_a_database_starts_beside_a_pod_that_overstays_and_gets_its_grace(lab, agent, period, asks, needs):
    # With more time for the clean-up, what is left over of that would save the database.
    configure(agent, shutdownGracePeriod=f"{period}s", cleanupGracePeriod="10s")
    deaf_pod_before_a_database(lab, agent, asks, needs)
    (deaf,) = pod_names(agent) - {"db-0"}

    shutdown = shut_down(agent)

    assert shutdown.stories == {deaf: ["prestop", "signal"], "db-0": GRACEFUL}
    (db_began,) = shutdown.times("db", "prestop")
    assert db_began - shutdown.times("deaf", "signal")[0] > (period - asks) / 3
    assert float((lab.san / deaf).read_text().split()[-1]) > db_began + asks / 3
    assert_entries_are_true(shutdown)
    assert_nothing_else_is_blamed(shutdown)
    assert_kept_to(shutdown, period + 10)


@pytest.mark.variant
def test_evicted_pods_that_outlast_k3s_get_one_signal_each(lab, agent):
    """k3s stops after 10 s for the resident's sake, when kubelet has signalled some and not others."""
    configure(agent, shutdownGracePeriod="30s", cleanupGracePeriod="10s")
    http = pod_spec(26, prestop=False, setup="httpd -p 8080")
    http["containers"][0]["lifecycle"] = {"preStop": {"httpGet": {"port": 8080}}}
    specs = {"signalled": pod_spec(26), "http": http, "hooked": pod_spec(8, prestop="sleep 15")}
    resident = workload("Pod", "resident", pod_spec(0.2, grace=20))
    place(lab, agent, 4, resident, *(workload("StatefulSet", name, spec) for name, spec in specs.items()))

    shutdown = shut_down(agent)

    assert shutdown.stories == {
        "http-0": GRACEFUL[1:],
        **dict.fromkeys(("signalled-0", "hooked-0", "resident"), GRACEFUL),
    }
    assert shutdown.times("resident", "clean")[0] < shutdown.times("signalled", "clean")[0]
    assert shutdown.report.about("phase")["stop k3s"]["at"] < shutdown.times("hooked", "signal")[0] - shutdown.began
    assert (shutdown.report.problems, shutdown.leftovers) == ([], [])


@pytest.mark.parametrize(("kind", "hook"), [("Pod", 300), variant("StatefulSet", 300), variant("StatefulSet", 15)])
def test_a_long_hook_leaves_a_pod_time_to_flush_when_its_grace_is_cut_short(lab, agent, kind, hook):
    """A plain power-off would run no hook, but the pod would have time to flush.

    The shorter hook ends during the flush, so kubelet asks for a signal too. The pod must get only one.
    """
    configure(agent, shutdownGracePeriod="20s", cleanupGracePeriod="10s")
    place(lab, agent, 1, workload(kind, "worker", pod_spec(4, grace=600, prestop=f"sleep {hook}")))
    wait_for_pod_list(agent, 1)
    (pod,) = pod_names(agent)

    shutdown = shut_down(agent)

    assert shutdown.stories == {pod: GRACEFUL}
    assert bool(evicted(shutdown)) == (kind == "StatefulSet")
    assert shutdown.times("worker", "signal")[0] - shutdown.times("worker", "prestop")[0] > 10
    assert shutdown.report.problems == [("hook", f"preStop of default/{pod}/app", "timed-out")]


def test_a_silent_api_does_not_use_up_a_short_deadline(lab, agent):
    place(
        lab,
        agent,
        3,
        priority_class("db", 1000),
        workload("Deployment", "web", pod_spec(0.2)),
        workload("StatefulSet", "db", pod_spec(1.5, stop_signal="INT", priorityClassName="db")),
        workload("DaemonSet", "net", pod_spec(0.2, priorityClassName="system-node-critical", **only_on(agent))),
    )
    wait_for_pod_list(agent, 3)
    pods = pod_names(agent)

    with drop_api(agent):
        shutdown = shut_down(agent, within(10))

    assert_all_graceful(shutdown, pods)
    assert ("note", "API", "degraded") in shutdown.report.problems
    assert_nothing_else_is_blamed(shutdown)
    assert_kept_to(shutdown, 10)


@pytest.mark.variant
def test_ready_false_still_waits_on_a_longhorn_node_whose_api_missed_the_fence(lab, agent):
    engine = workload("Pod", "engine", pod_spec(0.2), labels={"longhorn.io/component": "instance-manager"})
    place(lab, agent, 2, engine, workload("Pod", "user", pod_spec(2)))
    wait_for_pod_list(agent, 2)
    end_of_fence = watch_for_phase(agent, "before drain")

    with contextlib.ExitStack() as silence:
        silence.enter_context(drop_api(agent))
        with shutting_down(agent, within(10)) as shutdown:
            reach(end_of_fence)
            silence.close()

    written = [at for at, who, what in agent.evidence(shutdown.began) if (who, what) == ("user", "clean")]
    not_ready = [event["at"] for event in requests(shutdown, "/nodes/agent/status")]
    assert [at for at in not_ready if at < min(written, default=math.inf)] == []
    assert_all_graceful(shutdown, {"user", "engine"})


@pytest.mark.variant
def test_a_webhook_that_hangs_leaves_the_local_path_its_time(lab, agent):
    small_workload(lab, agent, flush=0.2)
    pods = pod_names(agent)

    # On an idle machine, containerd would come up in whatever moment was left for it.
    with hang_evictions(lab) as webhook, delay_containerd(agent, 1):
        shutdown = shut_down(agent, within(20))

    assert webhook.objected_to and not evicted(shutdown)
    assert_all_graceful(shutdown, pods)
    assert_nothing_else_is_blamed(shutdown)
    assert_fenced(shutdown)
    assert_kept_to(shutdown, 20)


@pytest.mark.variant
def test_a_busy_node_leaves_the_local_path_its_time(lab, agent):
    small_workload(lab, agent, flush=0.2)
    place(
        lab,
        agent,
        9,
        workload("DaemonSet", "logs", pod_spec(0.2, **only_on(agent))),
        workload("Deployment", "more", pod_spec(0.2), 3),
    )
    wait_for_pod_list(agent, 9)
    pods = pod_names(agent)

    with keep_busy(agent, 4):
        shutdown = shut_down(agent, within(10))

    assert_all_graceful(shutdown, pods)
    assert_nothing_else_is_blamed(shutdown)
    assert_kept_to(shutdown, 10)


@pytest.mark.parametrize(
    ("late", "command"),
    [pytest.param(4, within(20), id="4 s of 20"), variant(25, "systemctl poweroff", id="25 s of 150")],
)
def test_a_containerd_that_comes_late_still_runs_the_hooks(lab, agent, late, command):
    small_workload(lab, agent, flush=0.2)
    pods = pod_names(agent)

    with delay_containerd(agent, late):
        shutdown = shut_down(agent, command)

    assert_all_graceful(shutdown, pods)
    assert shutdown.times("cni", "prestop")[0] - shutdown.began > late
    assert_nothing_else_is_blamed(shutdown)
    if late > 20:  # Under the short deadline, order may give way.
        shutdown.assert_in_order(*TIERS)


def test_pods_that_get_no_signal_in_time_are_left_to_systemd(lab, agent):
    place(lab, agent, 1, workload("DaemonSet", "writer", pod_spec(1, **only_on(agent))))
    wait_for_pod_list(agent, 1)
    (pod,) = pod_names(agent)
    silence_containerd(agent)

    shutdown = power_off(agent, within(5))

    assert shutdown.stories == {pod: ["signal", "clean"]}
    assert ("note", "Clean-up", "left") in shutdown.report.problems


@pytest.mark.parametrize(
    ("program", "kind", "grace", "limit"),
    [
        ("containerd", "DaemonSet", 16, 60),
        variant("containerd-shim", "DaemonSet", 16, 60),
        variant("containerd", "Deployment", 30, 30),
        variant("containerd-shim", "Deployment", 1800, 60),
    ],
)
def test_a_runtime_that_hangs_midway_costs_no_pod_its_signal(lab, agent, program, kind, grace, limit):
    """The first pod takes long enough to stop for the runtime to be frozen before the second one's turn."""
    pinned = only_on(agent) if kind == "DaemonSet" else {}
    first = workload(kind, "first", pod_spec(2, **pinned))
    second = workload(kind, "second", pod_spec(1, grace=grace, priorityClassName="high", **pinned))
    place(lab, agent, 2, priority_class("high", 1000), first, second)
    wait_for_pod_list(agent, 2)

    with shutting_down(agent, within(limit)) as shutdown:
        wait(lambda: any("signal" in story for story in shutdown.stories.values()), 60, "signal to the first pod")
        freeze(agent, program)

    stories = {pod.partition("-")[0]: story for pod, story in shutdown.stories.items()}
    assert stories == {"first": GRACEFUL, "second": ["signal", "clean"]}
    assert ("note", "Runtime", "degraded") in shutdown.report.problems


@pytest.mark.variant
def test_a_budget_is_waited_for_out_of_a_grace_that_is_cut_anyway(lab, agent):
    place(lab, agent, 1, workload("StatefulSet", "db", pod_spec(0.5, grace=1800)))
    lab.apply(budget("db", "db", minAvailable=1))
    lab.wait(lambda: lab.get("poddisruptionbudget", "db")["status"]["currentHealthy"], 30, "budget")

    with shutting_down(agent) as shutdown:
        time.sleep(8)
        yielded = now()
        lab.apply(budget("db", "db", minAvailable=0))

    assert shutdown.times("db", "prestop")[0] > yielded - 0.01
    answers = [event["responseStatus"]["code"] for event in requests(shutdown, "/db-0/eviction")]
    assert (answers[0], evicted(shutdown)) == (429, {"db-0"})
    assert_all_graceful(shutdown, {"db-0"})
    assert (shutdown.report.problems, shutdown.leftovers) == ([], [])
