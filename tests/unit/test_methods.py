"""Who is evicted, and why not."""

from dataclasses import replace

import pytest

from k3s_shutdownd.core.config import Config, Switch
from k3s_shutdownd.core.messages import Offer, Rollout
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.placement import ClaimedVolume, Taint
from k3s_shutdownd.core.pods import Container
from k3s_shutdownd.core.services import Endpoint, Service, merged
from k3s_shutdownd.kube.nodes import OFFER, node_from_api
from k3s_shutdownd.kube.objects import webhooks_from_api
from k3s_shutdownd.kube.pods import affinity_from_api
from k3s_shutdownd.plan.facts import Connections, Facts
from k3s_shutdownd.plan.plan import make_plan
from tests.unit.objects import api_pod

OTHER = Node("other", ready=True, labels={"zone": "a", "cores": "4"})
ALONE = Facts(is_only_server=True, other_nodes=[])
TOKEN = {"name": "token", "projected": {"sources": [{"serviceAccountToken": {}}]}}


def term(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}


def requiring(*terms):
    return {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    }


def operator(*volumes, **options):
    return api_pod(spec={"serviceAccountName": "own", "volumes": [TOKEN, *volumes]}, **options)


def running(name, pod, **fields):
    return replace(pod, uid=name, name=name, containers=[Container(name, "main")], **fields)


def stop_of(pod, facts, *others, **settings):
    return make_plan([pod, *others], facts, Config(**settings))[pod]


@pytest.mark.parametrize(
    ("spec", "node", "moves"),
    [
        ({}, {}, True),
        ({}, {"ready": False}, False),
        ({}, {"cordoned": True}, False),
        ({}, {"taints": [Taint("gpu", "NoSchedule")]}, False),
        ({}, {"taints": [Taint("gpu", "NoExecute")]}, False),
        ({}, {"taints": [Taint("gpu", "PreferNoSchedule")]}, True),
        ({"tolerations": [{"key": "gpu", "value": "a"}]}, {"taints": [Taint("gpu", "NoSchedule", "a")]}, True),
        ({"tolerations": [{"key": "gpu"}]}, {"taints": [Taint("gpu", "NoSchedule", "a")]}, False),
        ({"tolerations": [{"key": "gpu", "operator": "Exists"}]}, {"taints": [Taint("gpu", "NoSchedule", "a")]}, True),
        ({"tolerations": [{"key": "gpu", "effect": "NoExecute"}]}, {"taints": [Taint("gpu", "NoSchedule")]}, False),
        ({"nodeSelector": {"zone": "a"}}, {}, True),
        ({"nodeSelector": {"zone": "a", "disk": "ssd"}}, {}, False),
        (requiring(term("zone", "In", "b")), {}, False),
        (requiring(term("zone", "In", "b"), term("cores", "Gt", "3")), {}, True),
        (requiring(term("cores", "Lt", "4")), {}, False),
        (requiring(term("zone", "Gt", "1")), {}, False),
        (requiring(term("disk", "NotIn", "hdd")), {}, True),
        (requiring(term("disk", "Exists")), {}, False),
        (requiring(term("disk", "DoesNotExist")), {}, True),
        (requiring({}), {}, False),
        (requiring({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["other"]}]}), {}, True),
        (requiring({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["edge"]}]}), {}, False),
        ({"nodeSelector": {"zone": "b"}, **requiring(term("zone", "Exists"))}, {}, False),
    ],
)
def test_placement(spec, node, moves):
    stop = stop_of(api_pod(spec=spec), Facts(other_nodes=[replace(OTHER, **node)]))
    assert stop.method.value == ("evict" if moves else "in place")


def test_one_node_must_fit_the_pod_and_all_its_volumes():
    claims = [{"name": name, "persistentVolumeClaim": {"claimName": name, "readOnly": True}} for name in "ab"]
    volumes = {
        f"default/{zone}": ClaimedVolume(affinity_from_api({"nodeSelectorTerms": [term("zone", "In", zone)]}))
        for zone in "ab"
    }
    facts = Facts(other_nodes=[OTHER, replace(OTHER, name="third", labels={"zone": "b"})], volumes=volumes)
    methods = [stop_of(api_pod(spec={"volumes": own}), facts).method for own in (claims[:1], claims[1:], claims)]
    assert methods == ["evict", "evict", "in place"]


@pytest.mark.parametrize(
    ("pod", "facts", "settings", "method", "goes_without"),
    [
        (operator(), ALONE, {}, "evict", False),
        (operator(), replace(ALONE, is_cluster_going_down=True), {}, "evict", False),
        (operator(), replace(ALONE, is_only_server=False), {}, "in place", False),
        (operator(), replace(ALONE, obstacle="no time"), {}, "in place", True),
        (operator(), ALONE, {"stop_in_place": Switch.ALWAYS}, "in place", True),
        (operator({"name": "a", "emptyDir": {}}), ALONE, {}, "in place", True),
        (operator({"name": "a", "ephemeral": {}}), ALONE, {}, "in place", True),
        (operator({"name": "a", "emptyDir": {"medium": "Memory"}}), ALONE, {}, "evict", False),
        (operator(owner="DaemonSet"), ALONE, {}, "in place", True),
        (operator(owner=None), ALONE, {}, "in place", True),
        (operator(labels={"k8s-app": "kube-dns"}), ALONE, {}, "in place", True),
        (api_pod(spec={"serviceAccountName": "own"}), ALONE, {}, "in place", False),
        (api_pod(spec={"volumes": [TOKEN]}), ALONE, {}, "in place", False),
        (api_pod(), replace(ALONE, connections=Connections(api_clients=frozenset({"uid"}))), {}, "evict", False),
    ],
)
def test_need_for_the_api(pod, facts, settings, method, goes_without):
    stop = stop_of(pod, facts, **settings)
    assert (stop.method, "it stops without the API" in stop.gives_up) == (method, goes_without)


def test_the_order_keeps_a_whole_chain_in_place():
    pods = [running("a", api_pod("DaemonSet")), *(running(name, api_pod(), priority=ord(name)) for name in "bcd")]
    pairs = frozenset({("a", "b"), ("b", "c"), ("d", "a")})
    facts = Facts(connections=Connections(pairs, needs=pairs))
    pod_plans = make_plan(pods, facts, Config()).pod_plans
    assert [uid for uid, stop in pod_plans.items() if stop.method == "evict"] == ["d"]
    assert pod_plans["c"].reason == "its client default/b stops in place; it doesn't move to another node"


@pytest.mark.parametrize(("priority", "method"), [(-1, "in place"), (0, "evict"), (1, "evict")])
def test_the_api_costs_no_lower_priority_its_place(priority, method):
    assert stop_of(operator(), ALONE, running("other", api_pod(), priority=priority)).method == method


GATE = Service("default", "gate", {"app": "gate"}, frozenset({("192.0.2.1", 8443)}))
ON_443 = replace(GATE, addresses=frozenset({("192.0.2.1", 443)}))


@pytest.mark.parametrize(
    ("service", "webhooks", "stays"),
    [
        (GATE, {"default/gate": True}, True),
        (GATE, {"default/gate": False}, False),
        (replace(GATE, endpoints=[Endpoint("twin", "other")]), {"default/gate": True}, False),
        (replace(GATE, endpoints=[Endpoint("twin", "other", ready=False)]), {"default/gate": True}, True),
        (replace(GATE, endpoints=[Endpoint("twin", "going")]), {"default/gate": True}, True),
        (ON_443, {}, False),
        (ON_443, None, True),
        (replace(ON_443, is_exposed=True), None, False),
        (replace(GATE, name="policy-webhook"), None, True),
        (GATE, None, False),
    ],
)
def test_webhooks(service, webhooks, stays):
    nodes, pod = [OTHER, Node("going", ready=True, cordoned=True)], api_pod(labels={"app": "gate"})
    plan = make_plan([pod], Facts(other_nodes=nodes, services=[service], webhooks=webhooks), Config())
    assert (plan[pod].method == "in place", plan.defer_not_ready.applies) == (stays, stays)


def test_a_webhook_that_fails_open_still_outranks_the_api():
    facts = replace(ALONE, services=[GATE], webhooks={"default/gate": False})
    assert stop_of(operator(labels={"app": "gate"}), facts).method == "in place"


def test_reading_webhooks():
    def calling(name, policy):
        return {"clientConfig": {"service": {"namespace": "ns", "name": name}}, "failurePolicy": policy}

    lists = (
        [calling("a", "Fail"), {"clientConfig": {"url": "https://example.org"}}],
        None,
        [calling(n, "Ignore") for n in "ab"],
    )
    assert merged(webhooks_from_api({"webhooks": each}) for each in lists) == {"ns/a": True, "ns/b": False}


@pytest.mark.parametrize(
    ("boot", "role", "stands"),
    [("this", "control-plane", True), ("last", "control-plane", False), ("this", "x", False)],
)
def test_an_offer_counts_only_from_a_server_s_current_boot(boot, role, stands):
    offer, labels = (
        Offer(boot, {"ns/a": True}, {"ns/b": Rollout(allows_surge=False)}),
        {f"node-role.kubernetes.io/{role}": "true"},
    )
    metadata = {"name": "a", "uid": "a", "resourceVersion": "1", **OFFER.patch(offer)["metadata"], "labels": labels}
    status = {"nodeInfo": {"bootID": "this"}, "conditions": [{"type": "Ready", "status": "True"}]}
    assert node_from_api({"metadata": metadata, "status": status}).standing_offer == (offer if stands else None)
