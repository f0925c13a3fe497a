"""An API that is there, but answers late, wrongly or with a refusal; and pods that kubelet is still busy with."""

import contextlib
import math
import time

import pytest

from tests.e2e.product import only_on, place, rather_on, shut_down, shutting_down, wait_for_pod_list, wait_protected
from tests.e2e.scenes import variant
from tests.e2e.verdicts import (
    assert_all_graceful,
    assert_entries_are_true,
    assert_fenced,
    assert_nothing_else_is_blamed,
    evicted,
    pod_names,
)
from tests.lab import is_ready, now, wait
from tests.lab.proxy import Failure, proxied
from tests.lab.slowness import stall_etcd
from tests.lab.webhook import WEBHOOK, deny_evictions, hang_evictions
from tests.lab.workloads import EVIDENCE, pod_spec, priority_class, service, workload

TIERS = ("web", "db", "net")
THROTTLED = (429, "TooManyRequests", "Too many requests, please try again later.")
UNAVAILABLE = Failure(503, "ServiceUnavailable", "the server is currently unable to handle the request")
CONTENDED = Failure(
    409,
    "Conflict",
    'Operation cannot be fulfilled on poddisruptionbudgets.policy "web": the object has been modified; '
    "please apply your changes to the latest version and try again",
    {"name": "web", "group": "policy", "kind": "poddisruptionbudgets"},
)


def three_tiers(lab, node, *more):
    """Returns the names of all pods, and of the movable ones."""
    place(
        lab,
        node,
        3 + len(more),
        priority_class("db", 1000),
        workload("Deployment", "web", pod_spec(0.2, grace=15)),
        workload("StatefulSet", "db", pod_spec(0.2, priorityClassName="db")),
        workload("DaemonSet", "net", pod_spec(0.2, priorityClassName="system-node-critical", **only_on(node))),
        *map(service, TIERS),
        *more,
    )
    lab.wait(lambda: len(lab.ready_endpoints(node.name)) == 3, 30, "endpoints")
    wait_for_pod_list(node, 3 + len(more))
    pods = pod_names(node)
    return pods, {pod for pod in pods if not pod.startswith("net")}


def assert_database_moved(lab):
    """A StatefulSet starts no replacement while the old object stands."""
    assert "db-0" not in {pod["metadata"]["name"] for pod in lab.pods("agent")}
    lab.wait(lambda: is_ready(lab.get("pod", "db-0")), 60, "replacement of the database")


def assert_as_if_nothing_had_happened(shutdown, pods, movable):
    assert_fenced(shutdown)
    assert evicted(shutdown) == movable
    assert pod_names(shutdown.node) == pods - movable
    assert_database_moved(shutdown.node.lab)
    assert_all_graceful(shutdown, pods)
    shutdown.assert_in_order(*TIERS)
    assert (shutdown.report.problems, shutdown.leftovers) == ([], [])


@contextlib.contextmanager
def watching_through_a_proxy(node):
    with proxied(node) as proxy:
        wait_protected(node)
        wait(lambda: any("/pods?" in r.path and "watch=" in r.path for r in proxy.requests), 30, "watch on the pods")
        yield proxy


@pytest.mark.parametrize(
    "failure",
    [
        pytest.param(Failure(500, "InternalError", "etcdserver: leader changed"), id="500"),
        variant(UNAVAILABLE, id="503"),
        variant(Failure(*THROTTLED), id="429"),
        variant(Failure(*THROTTLED, retry_after=3), id="429 with Retry-After"),
        variant(CONTENDED, id="409"),
    ],
)
def test_one_failed_request_is_tried_again_and_changes_nothing(lab, agent, failure):
    pods, movable = three_tiers(lab, agent)

    with watching_through_a_proxy(agent) as proxy:
        proxy.fail_once("/eviction", failure)
        shutdown = shut_down(agent)

    (failed,) = [request for request in proxy.requests if request.failed_at]
    pauses = [r.at - failed.failed_at for r in proxy.requests if r.path == failed.path and r is not failed]
    assert pauses, "the eviction wasn't tried again"
    assert min(pauses) >= (failure.retry_after or 0)
    assert_as_if_nothing_had_happened(shutdown, pods, movable)


@pytest.mark.variant
def test_a_request_that_meets_two_outages_is_tried_until_the_api_is_back(lab, agent):
    """Ready=False misses the moment between them, as it can when servers stop in turn."""
    pods, movable = three_tiers(lab, agent)
    tries = []

    def two_outages(path):
        if is_the_request := path == "/api/v1/nodes/agent/status":
            tries.append(now())
        elapsed = now() - tries[0] if tries else math.inf
        is_between_them = 7 < elapsed < 13
        return UNAVAILABLE if elapsed < 22 and (is_the_request or not is_between_them) else None

    with watching_through_a_proxy(agent) as proxy:
        proxy.failure_for = two_outages
        shutdown = shut_down(agent)

    assert tries[-1] - tries[0] > 20
    assert_as_if_nothing_had_happened(shutdown, pods, movable)


@pytest.mark.parametrize(
    "objection",
    [
        pytest.param(lambda lab: deny_evictions(lab, "web-guarded", 500), id="500"),
        variant(lambda lab: deny_evictions(lab, "web-guarded", 403), id="403"),
        variant(lambda lab: hang_evictions(lab, "web-guarded", timeout=2), id="timeout"),
    ],
)
def test_a_webhook_that_refuses_one_eviction_affects_only_that_pod_and_is_named(lab, agent, objection):
    pods, movable = three_tiers(lab, agent, workload("Deployment", "web-guarded", pod_spec(0.2)))

    with objection(lab) as webhook:
        shutdown = shut_down(agent)

    (guarded,) = webhook.objected_to
    assert evicted(shutdown) == movable - {guarded}
    assert_fenced(shutdown)
    assert_database_moved(lab)
    assert_all_graceful(shutdown, pods)
    shutdown.assert_in_order(*TIERS)
    assert any(WEBHOOK in e["detail"] for e in shutdown.report["entries"] if e["subject"] == f"default/{guarded}")
    assert ("note", "API", "degraded") not in shutdown.report.problems
    assert_nothing_else_is_blamed(shutdown)


def test_a_pod_that_hangs_in_post_start_affects_no_other(lab, agent):
    """kubelet does nothing else for a pod until that hook returns, so it doesn't act on the eviction."""
    _, movable = three_tiers(lab, agent)
    stuck = pod_spec(0.2, grace=5, **rather_on(agent))
    stuck["containers"][0]["lifecycle"]["postStart"] = {"exec": {"command": ["sleep", "inf"]}}
    lab.apply(workload("Deployment", "stuck", stuck))
    wait(lambda: any(who.startswith("stuck") for _, who, _ in agent.evidence()), 60, "start of the container")
    wait_for_pod_list(agent, 4)
    pods = pod_names(agent)

    shutdown = shut_down(agent)

    assert evicted(shutdown) >= movable
    assert_fenced(shutdown)
    assert_database_moved(lab)
    assert_all_graceful(shutdown, pods)
    assert shutdown.times("web", "clean")[0] <= shutdown.times("db", "prestop")[0]
    assert shutdown.times("db", "clean")[0] <= shutdown.times("net", "prestop")[0]
    assert_nothing_else_is_blamed(shutdown)


@pytest.mark.variant
def test_an_api_whose_every_answer_takes_two_seconds_is_waited_for(lab, agent):
    pods, movable = three_tiers(lab, agent)

    with watching_through_a_proxy(agent) as proxy:
        proxy.delay = 2
        shutdown = shut_down(agent)

    assert_as_if_nothing_had_happened(shutdown, pods, movable)


@pytest.mark.variant
def test_an_etcd_election_is_waited_for(lab, agent, server):
    pods, movable = three_tiers(lab, agent)

    with contextlib.ExitStack() as election:
        election.enter_context(stall_etcd(server))
        with shutting_down(agent) as shutdown:
            time.sleep(10)
            election.close()

    assert_as_if_nothing_had_happened(shutdown, pods, movable)


def test_pods_that_are_starting_get_their_signal_and_one_true_entry_each(lab, agent):
    # A container's first process drops a signal for which it has no handler yet.
    traps_are_set = "until grep -q start /evidence/$POD.log; do sleep 0.1; done"
    # Both kinds, since only a hook gives reason to doubt that kubelet has sent the signal.
    specs = [pod_spec(0.2, grace=10, prestop=hook, **rather_on(agent)) for hook in (traps_are_set, False)] * 5
    first_start = f"until compgen -G '{EVIDENCE}/*.log'; do sleep 0.01; done"

    # The node itself waits for the moment, because a command takes long to reach it while it is this busy.
    with shutting_down(agent, "true") as shutdown:
        trigger = agent.spawn(f"{first_start}; systemctl poweroff")
        lab.apply(*(workload("Deployment", f"new{number}", spec) for number, spec in enumerate(specs)))
        trigger.communicate(timeout=90)

    told = shutdown.stories
    assert told and {who: story for who, story in told.items() if story.count("signal") != 1} == {}
    assert_entries_are_true(shutdown)
    # A container that comes and goes between two inventories isn't seen, and its entry says just that.
    for who in (who for who in told if "no container was seen" in shutdown.report.pod(who)["detail"]):
        life = [at for at, whose, _ in agent.evidence(shutdown.began) if whose == who]
        assert told[who][-1] == "clean" and life[-1] - life[0] < 2, who
    assert shutdown.leftovers == []
