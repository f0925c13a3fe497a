"""What a server writes to a pod that is handed over, and what it reads from the replacements."""

import json
from dataclasses import replace
from datetime import datetime, timezone

import pytest

from k3s_shutdownd.core.messages import Rollout
from k3s_shutdownd.core.workloads import Deployment
from k3s_shutdownd.kube.objects import orphan_patch, replacements_from_api, return_patch
from k3s_shutdownd.kube.pods import pod_from_api
from tests.unit.control_plane import merge

DEPLOYMENT = Deployment("default", "web", "deployment", Rollout())
REPLICA_SET = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-5d8f", "uid": "set", "controller": True}
BYSTANDER = {"apiVersion": "example.org/v1", "kind": "Tenant", "name": "shop", "uid": "tenant"}
COST = "controller.kubernetes.io/pod-deletion-cost"
NOW = datetime(2025, 1, 31, 12, 0, 30, tzinfo=timezone.utc)
READY = {"conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": "2025-01-31T12:00:05Z"}]}
UNSCHEDULED = {"conditions": [{"type": "PodScheduled", "status": "False", "message": "no room"}]}


def api_object(node="edge", status=None, **metadata):
    usual = {
        "uid": "uid",
        "namespace": "default",
        "name": "web-5d8f-x",
        "labels": {"app": "web", "pod-template-hash": "5d8f"},
        "annotations": {"team": "shop"},
        "ownerReferences": [REPLICA_SET, BYSTANDER],
    }
    spec = {"nodeName": node, "containers": [{"name": "main", "readinessProbe": {}}]}
    return {"metadata": usual | metadata, "spec": spec, "status": status or {}}


def patched(thing, patch):
    """As the API server applies a strategic merge patch, in which owners go by their uid."""
    metadata, changes = thing["metadata"], patch["metadata"]
    assert changes["uid"] == metadata["uid"]
    owners = {each["uid"]: each for each in (*metadata["ownerReferences"], *changes.get("ownerReferences", ()))}
    merged = {key: merge(metadata[key], changes[key]) for key in ("labels", "annotations")}
    kept = [owners[uid] for uid in sorted(owners) if owners[uid].get("$patch") != "delete"]
    return {**thing, "metadata": {**metadata, **merged, "ownerReferences": kept}}


def orphaned(replaced_by=1):
    return patched(api_object(), orphan_patch(pod_from_api(api_object()), DEPLOYMENT, replaced_by))


def test_its_deployment_owns_an_orphan_without_controlling_it():
    stand_in = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web", "uid": "deployment"}
    assert orphaned()["metadata"]["ownerReferences"] == [stand_in, BYSTANDER]


def test_an_orphan_leaves_its_replica_set_but_keeps_its_services_and_its_cilium_identity():
    labels = orphaned()["metadata"]["labels"]
    (stand_in,) = labels.keys() - {"app"}
    assert stand_in.startswith("pod-template-hash") and stand_in != "pod-template-hash" and labels["app"] == "web"


def test_an_orphan_is_still_read_as_its_deployment_s():
    pod = pod_from_api(orphaned(replaced_by=3))
    assert pod.is_orphan and pod.is_of_a_deployment and (pod.workload, pod.replaced_by) == ("default/web", 3)


def orphaned_by_an_earlier_release():
    return api_object(
        labels={"app": "web", "k3s-shutdownd/pod-template-hash": "5d8f"},
        annotations={"team": "shop", "k3s-shutdownd/owner": json.dumps(REPLICA_SET)},
        ownerReferences=[BYSTANDER],
    )


@pytest.mark.parametrize("make", [orphaned, orphaned_by_an_earlier_release])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_giving_it_back_leaves_no_trace_but_which_of_the_two_is_to_go(make, is_replaced):
    back = patched(make(), return_patch(pod_from_api(make()), is_replaced=is_replaced))
    cost = int(back["metadata"]["annotations"].pop(COST, 0))
    assert back == api_object() and (cost < 0) is is_replaced


def test_a_pod_without_a_probe_outlasts_a_replacement_that_only_looks_ready():
    unprobed = replace(pod_from_api(orphaned()), has_probe=False)
    assert int(return_patch(unprobed, is_replaced=False)["metadata"]["annotations"][COST]) > 0


@pytest.mark.parametrize(("default", "has_probe"), [("", True), ("app", False)])
def test_a_sidecar_s_probe_says_nothing_of_the_app(default, has_probe):
    thing = api_object(annotations={"kubectl.kubernetes.io/default-container": default})
    thing["spec"]["containers"].append({"name": "app"})
    assert pod_from_api(thing).has_probe is has_probe


def replacements(*candidates, metadata=(), status=(), **spec):
    controller = {"metadata": {"uid": "set", **dict(metadata)}, "spec": spec, "status": dict(status)}
    return replacements_from_api(pod_from_api(orphaned()), controller, candidates, NOW)


def waiting(reason, key="containerStatuses"):
    return {"phase": "Pending", key: [{"state": {"waiting": {"reason": reason, "message": "no such image"}}}]}


@pytest.mark.parametrize(("seconds", "is_replaced"), [(0, True), (25, True), (26, False)])
def test_a_replacement_counts_after_min_ready_seconds(seconds, is_replaced):
    found = replacements(api_object("other", READY), minReadySeconds=seconds)
    assert (found.have_replaced(pod_from_api(orphaned())), found.refusal) == (is_replaced, None)


@pytest.mark.parametrize(
    "candidate",
    [
        api_object("edge", READY),
        api_object("other", READY, deletionTimestamp="2025-01-31T12:00:20Z"),
        api_object("other", READY, ownerReferences=[{**REPLICA_SET, "uid": "another"}]),
        api_object("other", {"phase": "Failed"}),
    ],
    ids=["on the same node", "terminating", "another ReplicaSet's", "failed"],
)
def test_what_is_no_replacement(candidate):
    found = replacements(candidate)
    assert (found.ready, found.starting) == (0, 0)


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (waiting("ErrImageNeverPull"), "can't start on other: no such image"),
        (waiting("ErrImageNeverPull", "initContainerStatuses"), "can't start on other: no such image"),
        (waiting("ImagePullBackOff"), None),
        (waiting("ContainerCreating"), None),
        (UNSCHEDULED, "can't be scheduled: no room"),
        ({**UNSCHEDULED, "nominatedNodeName": "other"}, None),
    ],
)
def test_only_a_replacement_that_cannot_start_ends_the_wait(status, cause):
    refusal = replacements(api_object("other", status)).refusal
    assert (refusal and (refusal.reason, refusal.has_failed)) == (cause and (f"its replacement {cause}", True))


@pytest.mark.parametrize(("replicas", "are_complete"), [(1, True), (2, False)])
def test_a_replacement_on_the_same_node_completes_its_replica_set(replicas, are_complete):
    assert replacements(api_object("edge", READY), replicas=replicas).are_complete is are_complete


def test_one_that_is_starting_outweighs_one_that_cannot():
    assert replacements(api_object("other", waiting("ErrImageNeverPull")), api_object("third")).refusal is None


def test_a_quota_that_forbids_the_replacement_ends_the_wait():
    failure = {"type": "ReplicaFailure", "status": "True", "message": "exceeded quota"}
    assert "exceeded quota" in replacements(status={"conditions": [failure]}).refusal.reason


@pytest.mark.parametrize(("replicas", "ready", "is_replaced"), [(3, 1, False), (3, 2, True), (1, 1, True)])
def test_an_orphan_waits_for_no_more_pods_than_its_replica_set_wants(replicas, ready, is_replaced):
    found = replacements(*[api_object("other", READY)] * ready, replicas=replicas)
    assert found.have_replaced(pod_from_api(orphaned(replaced_by=2))) is is_replaced


def test_a_replica_set_that_is_being_deleted_wants_no_pod():
    assert replacements(replicas=2, metadata={"deletionTimestamp": "2025-01-31T12:00:20Z"}).wanted == 0
