"""Pods of every kind and state."""

import json
import threading
import time

import pytest

from tests.e2e.product import GRACEFUL, cli, come_back, configure, leases, only_on, place, shut_down, shutting_down
from tests.e2e.scenes import assert_addresses_are_freed_after_boot, cni_changed, stop_k3s
from tests.lab import is_ready, now, wait
from tests.lab.workloads import budget, container, note, pod_spec, priority_class, sidecar, static_pod, workload

OTHER_RUNTIME = """
    set -e
    printf 'version = 2\\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\\n' >/run/other.toml
    systemd-run -q -p Type=notify -p KillMode=process containerd -c /run/other.toml -a /run/other/containerd.sock \\
        --state /run/other --root /var/lib/rancher/other
    ctr="ctr -a /run/other/containerd.sock -n k8s.io"
    $ctr images import /var/lib/rancher/k3s/agent/images/lab.tar >/dev/null
    ip netns add cni-other
    $ctr run -d --null-io --with-ns network:/run/netns/cni-other $($ctr images ls -q | grep busybox) \\
        $(echo other | sha256sum | cut -c-64) sleep 7777
"""


def with_hook(handler, **options):
    spec = pod_spec(**options)
    spec["containers"][0]["lifecycle"] = {"preStop": handler}
    return spec


def test_stopping_in_place_does_what_kubelet_would(lab, agent):
    """Every kind of hook, the image's signal and sidecars last; then bare and static pods run again."""
    cgi = f'#!/bin/sh\\n{note("prestop")}\\n[ "$HTTP_X_LAB" = yes ] || {{ {note("no-header")}; }}\\necho\\n'
    serve = (
        f"mkdir -p /www/cgi-bin; printf '{cgi}' >/www/cgi-bin/stop; chmod +x /www/cgi-bin/stop; httpd -p 8080 -h /www"
    )
    get = {"httpGet": {"port": "admin", "path": "/cgi-bin/stop", "httpHeaders": [{"name": "X-Lab", "value": "yes"}]}}
    http, host = (with_hook(get, setup=serve, **options) for options in ({}, {"hostNetwork": True}))
    for spec in (http, host):
        spec["containers"][0]["ports"] = [{"name": "admin", "containerPort": 8080}]
    sidecars = [sidecar("first", flush=0.2), sidecar("second", flush=0.5)]
    static_pod(agent, "static", pod_spec(0.2))
    pods = {
        "int": pod_spec(0.2, stop_signal="INT"),
        "http": http,
        "host": host,
        "sleep": with_hook({"sleep": {"seconds": 2}}),
        "main": pod_spec(1, initContainers=sidecars),
    }
    place(lab, agent, 6, *(workload("Pod", name, spec) for name, spec in pods.items()))
    uids = {pod["metadata"]["uid"] for pod in lab.pods()}

    shutdown = shut_down(agent)

    graceful = ("int", "http", "host", "static-agent", "main", "main/first", "main/second")
    assert shutdown.stories == {"sleep": ["signal", "clean"], **dict.fromkeys(graceful, GRACEFUL)}
    assert shutdown.times("sleep", "signal")[0] - shutdown.times("int", "prestop")[0] > 1.5
    order = [(who, what) for _, who, what in sorted(agent.evidence(shutdown.began)) if who.startswith("main")][3:]
    assert [who for who, what in order if what == "clean"] == ["main", "main/second", "main/first"]
    assert shutdown.times("main/second", "signal")[0] >= min(shutdown.times("main", "clean"))
    assert shutdown.times("main/first", "signal")[0] >= shutdown.times("main/second", "clean")[0]
    assert (shutdown.report.problems, shutdown.leftovers) == ([], [])

    booted = now()
    come_back(lab)
    wait(lambda: sum(what == "start" for *_, what in agent.evidence(booted)) == 8, 60, "restart of every container")
    lab.wait_ready(6, "agent")
    assert {pod["metadata"]["uid"] for pod in lab.pods()} == uids


def test_pods_in_any_state_are_not_waited_for_in_vain_and_another_runtime_is_left_alone(lab, agent):
    def running(script, **options):
        spec = pod_spec(prestop=False, **options)
        spec["containers"][0]["command"] = ["sh", "-c", f"{note('start')}; {script}"]
        return spec

    no_image = pod_spec()
    no_image["containers"][0].update(image="lab.test/absent:1", imagePullPolicy="Never")
    initialising = pod_spec(initContainers=[container("init", 0.2, prestop=False, lifecycle=None)])
    finalized = workload("Pod", "stuck", pod_spec(**only_on(agent)))
    finalized["metadata"]["finalizers"] = ["lab.test/never"]
    lab.cordon("server")
    lab.apply(
        workload("Deployment", "pending", no_image),
        workload("Deployment", "crashing", running("exit 1")),
        workload("Deployment", "initialising", initialising),
        workload("Job", "complete", running("exit 0")),
        workload("Pod", "leaving", pod_spec(4, **only_on(agent))),
        finalized,
    )
    agent.sh(OTHER_RUNTIME)
    wait(lambda: len({who for _, who, what in agent.evidence() if what == "start"}) == 5, 60, "five starts")
    lab.wait(lambda: lab.get("job", "complete")["status"].get("succeeded"), 30, "the Job's end")
    lab.cordon("server", False)
    began = now()
    lab.kubectl("delete", "pod", "stuck", "leaving", "--wait=false")
    wait(lambda: ("leaving", "signal") in [event[1:] for event in agent.evidence()], 10, "kubelet's signal")

    with shutting_down(agent) as shutdown:
        shutdown.await_release()
        assert agent.sh("pgrep -cf '^sleep 7777'; pgrep -cf '[s]him.* /run/other/'").split() == ["1", "1"]
        assert "/run/other/io.containerd.runtime.v2.task/k8s.io/" in agent.read("/proc/1/mountinfo")
        agent.sh("pkill -KILL -f '^sleep 7777'")  # It ignores TERM, and systemd would wait 90 s for it.

    assert set(shutdown.leftovers) == {"/run/netns/cni-other"}
    assert [what for _, who, what in agent.evidence(began) if who == "leaving"] == GRACEFUL
    assert [story for who, story in shutdown.stories.items() if who.endswith("/init")] == [["signal", "clean"]]
    assert shutdown.report.problems == [] and shutdown.released_after < 20
    assert sorted(pod["metadata"]["name"][:5] for pod in lab.pods("agent")) == ["compl", "pendi", "stuck"]


@pytest.mark.variant
def test_a_pod_that_overstays_is_killed_at_its_limit_and_later_tiers_keep_their_time(lab, agent):
    configure(agent, shutdownGracePeriod="14s", shutdownGracePeriodCriticalPods="4s")
    overstaying = {"deaf": pod_spec(grace=3, ignore=True), "hung": pod_spec(grace=3, prestop="sleep inf", flush=60)}
    place(
        lab,
        agent,
        6,
        *(workload("Deployment", f"{name}a", spec) for name, spec in overstaying.items()),
        *(workload("Pod", f"{name}b", spec) for name, spec in overstaying.items()),
        workload("Deployment", "greedy", pod_spec(grace=1800, ignore=True)),
        workload("DaemonSet", "net", pod_spec(3, priorityClassName="system-node-critical", **only_on(agent))),
    )

    shutdown = shut_down(agent)

    report = shutdown.report
    for name, limit in {"deafa": 3, "deafb": 3, "hunga": 3, "hungb": 3, "greedy": 10}.items():
        entry = report.pod(name)
        assert (entry["outcome"], entry["facts"]["grace"]) == ("killed", limit)
        assert limit <= entry["duration"] < limit + 6
        assert [story for who, story in shutdown.stories.items() if who.startswith(name)] == [["prestop", "signal"]]
    assert report.about("hook")["preStop of default/hungb/app"]["outcome"] == "timed-out"
    assert (report.pod("net")["outcome"], report.pod("net")["facts"]["grace"]) == ("stopped", 4)
    assert (report["result"], shutdown.leftovers) == ("unclean", [])


def test_a_budget_is_honoured_if_it_yields_and_overridden_on_the_record_if_not(lab, agent):
    configure(agent, disruptionBudgetTimeout="9s")
    names = ("yields", "never", "twice")
    budgets = [budget(name, name.removesuffix("2"), minAvailable=1) for name in (*names, "twice2")]
    place(lab, agent, 3, *(workload("Deployment", name, pod_spec(1)) for name in names))
    lab.apply(*budgets)  # Only now: a pod that becomes ready updates just one of its budgets.
    lab.wait(
        lambda: all(b["status"]["currentHealthy"] for b in lab.get("poddisruptionbudgets")["items"]), 20, "budgets"
    )

    threading.Timer(5, lab.apply, [budget("yields", "yields", minAvailable=0)]).start()
    shutdown = shut_down(agent)

    assert list(shutdown.stories.values()) == [GRACEFUL] * 3
    assert shutdown.times("yields", "prestop")[0] - shutdown.began > 4.5
    waited = {subject.split("-")[0]: e["duration"] for subject, e in shutdown.report.about("override").items()}
    assert (
        waited.keys() == {"default/never", "default/twice"}
        and waited["default/twice"] < 2 < 8 < waited["default/never"]
    )
    assert {entry["facts"]["grace"] for entry in shutdown.report.about("pod").values()} == {30}
    marked = [e["objectRef"]["name"][:5] for e in lab.audit(shutdown.began) if "TerminationByKubelet" in str(e)]
    assert {"never", "twice"} <= set(marked)
    assert lab.kubectl("describe", "node", "agent").count("DisruptionBudgetOverridden") == 2
    lab.wait_ready(3, "server")


def test_a_container_that_the_api_has_forgotten_stops_and_is_named(lab, agent):
    place(lab, agent, 1, workload("Pod", "forgotten", pod_spec(0.2)))
    # A kubelet that heard of the deletion would stop the container by itself.
    agent.sh("pkill -STOP -x kubelet")
    lab.kubectl("delete", "pod", "forgotten", "--force", "--grace-period=0")

    shutdown = shut_down(agent)

    assert (shutdown.stories, shutdown.leftovers) == ({"forgotten": GRACEFUL}, [])
    assert "unknown to the API" in shutdown.report.pod("forgotten")["detail"]


@pytest.mark.variant
def test_pods_that_would_come_straight_back_are_not_evicted(lab, agent):
    """Even one that is forced to be movable is evicted only once."""
    movable = {"k3s-shutdownd/class": "movable"}
    forced = workload("ReplicaSet", "forced", pod_spec(0.2, nodeName="agent"), annotations=movable)
    place(
        lab,
        agent,
        5,
        priority_class("db", 1000),
        workload("Deployment", "orphan", pod_spec(0.2)),
        workload("Deployment", "slow", pod_spec(4, priorityClassName="db")),
        workload("ReplicaSet", "pinned", pod_spec(0.2, nodeName="agent")),
        workload("Deployment", "tolerant", pod_spec(0.2, tolerations=[{"operator": "Exists"}], **only_on(agent))),
        forced,
    )
    lab.kubectl("delete", "deployment", "orphan", "--cascade=orphan")

    shutdown = shut_down(agent)

    evicted = [e["objectRef"]["name"] for e in lab.audit(shutdown.began) if e["requestURI"].endswith("/eviction")]
    assert sorted(name.split("-")[0] for name in evicted) == ["forced", "orphan", "slow"]
    assert all(story[-3:] == GRACEFUL and story[:-3] in ([], ["start"]) for story in shutdown.stories.values())
    assert [who[:6] for who, story in shutdown.stories.items() if "start" in story] == ["forced"]
    assert (shutdown.report.problems, shutdown.leftovers) == ([], [])


@pytest.mark.variant
def test_a_job_that_ignores_disruptions_is_retried_without_using_up_its_limit(lab, agent):
    """Whether its pod was evicted or stopped in place."""
    policy = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}
    specs = {"moves": pod_spec(teardown="exit 1"), "stays": pod_spec(teardown="exit 1", nodeName="agent")}
    fields = {"backoffLimit": 0, "podFailurePolicy": policy}
    movable = workload("Job", "moves", specs["moves"], annotations={"k3s-shutdownd/class": "movable"}, **fields)
    place(lab, agent, 2, movable, workload("Job", "stays", specs["stays"], **fields))
    first = {pod["metadata"]["name"] for pod in lab.pods()}

    shut_down(agent)
    lab.wait_ready(1, "server", 60)
    come_back(lab)

    def retried():
        return {p["metadata"]["name"][:5] for p in lab.pods() if is_ready(p) and p["metadata"]["name"] not in first}

    lab.wait(lambda: retried() == set(specs), 90, "second attempt of both Jobs", 0.5)
    time.sleep(1)
    assert [lab.get("job", name)["status"].get("failed", 0) for name in specs] == [0, 0]


def test_a_power_off_tears_down_only_the_sandboxes_that_need_it(lab, agent):
    """A runtime class may keep state of its own. A plain sandbox ends in the sweep, with no call to the CNI."""
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "own"}, "handler": "runc"}
    lab.kubectl("apply", "-f", "-", stdin=json.dumps(runtime))
    specs = {"plain": pod_spec(restartPolicy="Never", teardown="exit 7"), "special": pod_spec(runtimeClassName="own")}
    place(lab, agent, 2, *(workload("Pod", name, spec) for name, spec in specs.items()))
    plain = lab.get("pod", "plain")["status"]["podIP"]

    with shutting_down(agent) as shutdown:
        shutdown.await_release()
        assert leases(agent) == {plain}

    assert (shutdown.report.problems, shutdown.leftovers) == ([], [])
    assert "app exited with 7" in shutdown.report.pod("plain")["detail"]
    come_back(lab)
    ended = lab.wait(
        lambda: lab.get("pod", "plain")["status"]["containerStatuses"][0]["state"].get("terminated"), 30, "exit"
    )
    assert ended["exitCode"] == 7


@pytest.mark.variant
def test_a_cni_plugin_that_we_do_not_know_gets_every_teardown(lab, agent):
    with cni_changed(agent, "}}]", '}}, {"type": "tuning"}]'):
        place(lab, agent, 2, workload("Deployment", "moves", pod_spec()), workload("Pod", "stays", pod_spec()))
        assert len(leases(agent)) == 2
        with shutting_down(agent) as shutdown:
            shutdown.await_release()
            assert leases(agent) == set()


@pytest.mark.variant
def test_the_addresses_of_swept_sandboxes_are_freed_after_boot(agent):
    assert_addresses_are_freed_after_boot(agent)


@pytest.mark.variant
def test_a_drain_finishes_a_teardown_that_k3s_began(lab, agent):
    place(lab, agent, 1, workload("Pod", "half", pod_spec()))
    stop_k3s(agent)
    agent.sh("pkill -KILL -f '^sh -c trap exit TERM; sleep inf'")  # The sandbox's process.
    assert len(leases(agent)) == 1
    assert cli(agent, "drain --yes")[0] == 0
    assert leases(agent) == set()
