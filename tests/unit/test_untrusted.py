"""Whatever another node wrote may be wrong in any way. It is ignored, and the rest of that Node still counts."""

import json
import math
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from k3s_shutdownd.cli import status_all
from k3s_shutdownd.core.config import Config, PriorityGroup
from k3s_shutdownd.core.messages import ClusterShutdownStatus
from k3s_shutdownd.core.pods import ORPHAN_LABEL, OWNER_ANNOTATION, REPLACED_BY_ANNOTATION
from k3s_shutdownd.kube import nodes
from k3s_shutdownd.kube.objects import return_patch
from k3s_shutdownd.plan.cluster_shutdown import OtherNodes
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.plan import make_plan
from tests.released import LATEST
from tests.unit.manifests import pod_of
from tests.unit.objects import api_pod

SOUND = {
    nodes.CORDON_RECORD.key: LATEST.sample("marks.json"),
    nodes.DAEMON_STATUS.key: LATEST.sample("node-status.json"),
    nodes.REBOOT_REQUEST.key: LATEST.sample("node-reboot.json"),
    nodes.HAND_OVER_REQUEST.key: LATEST.sample("node-hand-over-request.json"),
    nodes.CLUSTER_SHUTDOWN.key: LATEST.sample("node-departure.json") | {"pairs": [["192.0.2.1", "192.0.2.2"]]},
    nodes.OFFER.key: LATEST.sample("node-offer.json")
    | {"deployments": {"noSurge": ["a/b"], "severalReplicas": []}, "replaced": ["id/uid"], "webhooks": {"a/b": True}},
}
EXTREMES = [10**400, -1, 1e300, -1e300, math.inf, math.nan, "\udc80", "\x1b[2J", "", "1", [[]], {}]
any_json = st.recursive(
    st.sampled_from([None, True, *EXTREMES]) | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)


def variations(thing, wrong):
    """With each part in turn replaced by `wrong`, or left out."""
    yield wrong
    for key, value in thing.items() if isinstance(thing, dict) else ():
        yield {other: each for other, each in thing.items() if other != key}
        yield from (thing | {key: each} for each in variations(value, wrong))
    for index, value in enumerate(thing) if isinstance(thing, list) else ():
        yield from ([*thing[:index], each, *thing[index + 1 :]] for each in variations(value, wrong))


def node_with(annotations, address="192.0.2.7"):
    labels = {"node-role.kubernetes.io/control-plane": "true"}
    status = {"conditions": [{"type": "Ready", "status": "True"}], "addresses": [{"type": "IP", "address": address}]}
    metadata = {"name": "other", "uid": "1", "resourceVersion": "1", "labels": labels, "annotations": annotations}
    return nodes.node_from_api({"metadata": metadata, "status": status})


PLANNED = make_plan([pod_of()], Facts(), Config(priority_groups=(PriorityGroup(0, 30),)))[pod_of()]


def use(node):
    """As the commands and the daemon do."""
    json.dumps(status_all._as_json(node), allow_nan=False)
    status_all._cells(node)
    OtherNodes([node], ClusterShutdownStatus()).awaited(PLANNED, ["192.0.2.1"])
    assert node.cluster_shutdown is None or 0 <= node.cluster_shutdown.announces_for(time.time()) <= 300
    assert node.request is None or 0 <= node.request.seconds < math.inf
    assert node.offer is None or all(isinstance(each.has_failed, bool) for each in node.offer.refusals.values())


def check(wrong):
    for key, sound in SOUND.items():
        for each in variations(sound, wrong):
            node = node_with({key: json.dumps(each)})
            assert node.ready and set(node.unreadable) <= {key}
            use(node)


@seeded
@given(any_json)
def test_any_value_in_any_place(wrong):
    check(wrong)


@pytest.mark.parametrize("wrong", EXTREMES, ids=lambda each: ascii(each)[:10])
def test_extreme_values(wrong):
    check(wrong)


@pytest.mark.parametrize("text", ["", "{", "null", "[" * 100_000, "1" * 5000, "\ufeff{}"], ids=lambda t: ascii(t[:5]))
@pytest.mark.parametrize("key", SOUND)
def test_a_malformed_annotation_is_named_and_spoils_no_other(key, text):
    sound = {each: json.dumps(fields) for each, fields in SOUND.items()}
    node, whole = node_with(sound | {key: text}), node_with(sound)
    assert node.complaint == f"the node other has a malformed {key}, which is ignored" and whole.complaint is None
    assert sum(vars(node)[name] != value for name, value in vars(whole).items() if name != "unreadable") == 1
    use(node)


def test_an_address_that_is_none():
    node = node_with({nodes.CLUSTER_SHUTDOWN.key: "{}"}, address="edge.example")
    assert node.networks == []
    use(node)


@seeded
@given(any_json, st.text(max_size=3) | st.just("9" * 5000))
def test_what_an_orphan_says_of_its_owner(wrong, count):
    for each in variations(json.loads(LATEST.sample("orphan.json")["annotations"][OWNER_ANNOTATION]), wrong):
        annotations = {OWNER_ANNOTATION: json.dumps(each), REPLACED_BY_ANNOTATION: count}
        pod = api_pod(owner=None, labels={ORPHAN_LABEL: "hash"}, annotations=annotations)
        assert pod.owner in (None, json.loads(json.dumps(each))) or "NaN" in json.dumps(each)
        assert pod.owner is None or isinstance(pod.owner["uid"], str)
        return_patch(pod, is_replaced=False)
