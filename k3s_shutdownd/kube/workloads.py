"""Reading Deployments and their replacements, taking a pod out of its ReplicaSet, and giving it back."""

import json
from collections.abc import Sequence
from datetime import datetime, timedelta

from k3s_shutdownd.core.messages import Refusal, Rollout
from k3s_shutdownd.core.pods import (
    ORPHAN_LABEL,
    ORPHAN_LABELS,
    OWNER_ANNOTATION,
    REPLACED_BY_ANNOTATION,
    TEMPLATE_HASH_LABEL,
    Pod,
    template_hash_among,
)
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.core.workloads import Deployment, Replacements
from k3s_shutdownd.kube.pods import parse_time

_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
_LOWEST_COST, _HIGHEST_COST = str(-(2**31) + 1), str(2**31 - 1)


def deployment_from_api(thing: Json) -> Deployment:
    metadata, spec = thing["metadata"], thing["spec"]
    # `Recreate` has no such key.
    surge = spec.get("strategy", {}).get("rollingUpdate", {}).get("maxSurge", 0)
    rollout = Rollout(int(str(surge).removesuffix("%")) > 0, spec.get("replicas", 1) > 1)
    return Deployment(metadata["namespace"], metadata["name"], metadata["uid"], rollout)


def has_no_retry_left(job: Json) -> bool:
    rules = job["spec"].get("podFailurePolicy", {}).get("rules", ())
    ignored = (each["type"] for rule in rules if rule["action"] == "Ignore" for each in rule.get("onPodConditions", ()))
    limit = job["spec"].get("backoffLimitPerIndex", job["spec"].get("backoffLimit", 6))
    return "DisruptionTarget" not in ignored and job.get("status", {}).get("failed", 0) >= limit


def replacements_from_api(pod: Pod, controller: Json, candidates: Sequence[Json], now: datetime) -> Replacements:
    uid, spec = controller["metadata"]["uid"], controller["spec"]
    owned = (each for each in candidates if any(o["uid"] == uid for o in each["metadata"].get("ownerReferences", ())))
    alive = [each for each in owned if "deletionTimestamp" not in each["metadata"]]
    ready, starting, obstacle, min_ready_seconds = 0, 0, None, spec.get("minReadySeconds", 0)
    if failure := _condition(controller, "ReplicaFailure", "True"):
        obstacle = Refusal(f"its replacement can't be created: {failure.get('message')}", has_failed=True)
    for each in (each for each in alive if each["spec"].get("nodeName") != pod.node):
        if cause := _why_it_cant_start(each):
            obstacle = Refusal(f"its replacement {cause}", has_failed=True)
        elif _is_available(each, min_ready_seconds, now):
            ready += 1
        elif each["status"].get("phase") not in ("Succeeded", "Failed"):
            starting += 1
    wanted = 0 if "deletionTimestamp" in controller["metadata"] else spec.get("replicas", 1)
    here = [each for each in alive if each["spec"].get("nodeName") == pod.node]
    ready_here = sum(_is_available(each, min_ready_seconds, now) for each in here)
    return Replacements(ready, starting, obstacle, wanted, ready_here)


def orphan_patch(pod: Pod, deployment: Deployment, replaced_by: int) -> Json:
    """All that is needed to undo it goes into the same write."""
    labels = {TEMPLATE_HASH_LABEL: None, ORPHAN_LABEL: pod.labels[TEMPLATE_HASH_LABEL]}
    annotations = {OWNER_ANNOTATION: json.dumps(pod.owner), REPLACED_BY_ANNOTATION: str(replaced_by)}
    # With an owner, the pod is neither pruned nor denied as a bare one, and it goes if its Deployment is deleted.
    stand_in = {"apiVersion": "apps/v1", "kind": "Deployment", "name": deployment.name, "uid": deployment.uid}
    owners = [stand_in, *map(_removal, filter(None, [pod.owner]))]
    return _patch(pod, labels, annotations, owners)


def return_patch(pod: Pod, *, is_replaced: bool) -> Json:
    """The ReplicaSet then has a pod too many. If it has been deleted meanwhile, this one is collected."""
    labels = {TEMPLATE_HASH_LABEL: template_hash_among(pod.labels), **dict.fromkeys(ORPHAN_LABELS)}
    annotations: dict[str, str | None] = {OWNER_ANNOTATION: None, REPLACED_BY_ANNOTATION: None}
    if is_replaced:  # On a dead node it looks as ready as its replacement, and the younger of the two would go.
        annotations[_DELETION_COST] = _LOWEST_COST
    elif not pod.has_probe:  # Its replacement looks ready even if it doesn't listen.
        annotations[_DELETION_COST] = _HIGHEST_COST
    stand_ins = [_removal(owner) for owner in pod.other_owners if owner["kind"] == "Deployment"]
    return _patch(pod, labels, annotations, [pod.owner, *stand_ins] if pod.owner else [])


def _patch(pod: Pod, labels: Json, annotations: Json, owners: Sequence[Json]) -> Json:
    metadata = {"uid": pod.object_uid, "labels": labels, "annotations": annotations}
    return {"metadata": {**metadata, "ownerReferences": owners} if owners else metadata}


def _removal(owner: Json) -> Json:
    return {"$patch": "delete", "uid": owner["uid"]}


def _why_it_cant_start(thing: Json) -> str | None:
    status = thing.get("status", {})
    if (unscheduled := _condition(thing, "PodScheduled", "False")) and not status.get("nominatedNodeName"):
        return f"can't be scheduled: {unscheduled.get('message')}"
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = container.get("state", {}).get("waiting", {})
        if waiting.get("reason") == "ErrImageNeverPull":
            return f"can't start on {thing['spec'].get('nodeName')}: {waiting.get('message')}"
    return None


def _is_available(thing: Json, min_ready_seconds: int, now: datetime) -> bool:
    ready = _condition(thing, "Ready", "True")
    if ready is None or not min_ready_seconds:
        return ready is not None
    return now - parse_time(ready["lastTransitionTime"]) >= timedelta(seconds=min_ready_seconds)


def _condition(thing: Json, kind: str, status: str) -> Json | None:
    conditions = thing.get("status", {}).get("conditions", ())
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, status)), None)
