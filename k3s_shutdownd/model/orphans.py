"""Taking a pod out of its ReplicaSet, which then starts another, and giving it back."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from k3s_shutdownd.model.offers import Refusal
from k3s_shutdownd.model.placement import ClaimedVolume
from k3s_shutdownd.model.pods import (
    HAND_OVER_ANNOTATION,
    ORPHAN_LABEL,
    OWNER_ANNOTATION,
    TEMPLATE_HASH_LABEL,
    Json,
    Pod,
)

_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
_LOWEST_COST = str(-(2**31) + 1)


@dataclass(frozen=True)
class Objection:
    reason: str
    cure: str = ""


@dataclass(frozen=True)
class Rollout:
    """How a ReplicaSet's pods are replaced."""

    is_deployment: bool
    allows_surge: bool = False


@dataclass(frozen=True)
class Replacements:
    """The other pods of a pod's controller, but for those on its own node."""

    ready: int = 0
    starting: int = 0
    obstacle: Refusal | None = None

    @property
    def refusal(self) -> Refusal | None:
        return None if self.starting else self.obstacle


def objection_to_orphaning(pod: Pod, volumes: Mapping[str, ClaimedVolume], rollout: Rollout | None) -> Objection | None:
    """Only where two may run at once. The plan asks this, and so does the server before it acts."""
    is_of_a_deployment = pod.controller == "ReplicaSet" and TEMPLATE_HASH_LABEL in pod.labels
    if not is_of_a_deployment or (rollout and not rollout.is_deployment):
        return Objection(f"{pod.workload} is no Deployment, so no second pod of it may start")
    if not pod.may_hand_over:
        return Objection(f'{pod.workload} is annotated {HAND_OVER_ANNOTATION}: "false"', "remove that")
    if rollout and not rollout.allows_surge:
        return Objection(f"{pod.workload} allows no surge", "give it a RollingUpdate strategy with maxSurge above 0")
    if pod.has_exclusive_disk or not all(claim in volumes and volumes[claim].is_shared for claim in pod.claims):
        return Objection(f"{pod.workload} has a volume that only one pod can use", "give it a ReadWriteMany volume")
    return None


def rollout_from_api(deployment: Json | None) -> Rollout:
    if deployment is None:
        return Rollout(is_deployment=False)
    surge = deployment["spec"].get("strategy", {}).get("rollingUpdate", {}).get("maxSurge", 0)
    return Rollout(is_deployment=True, allows_surge=int(str(surge).removesuffix("%")) > 0)


def replacements_from_api(pod: Pod, controller: Json, candidates: Sequence[Json]) -> Replacements:
    uid = controller["metadata"]["uid"]
    owned = (each for each in candidates if any(o["uid"] == uid for o in each["metadata"].get("ownerReferences", ())))
    alive = [each for each in owned if "deletionTimestamp" not in each["metadata"]]
    ready, starting, obstacle = 0, 0, None
    if failure := _condition(controller, "ReplicaFailure", "True"):
        obstacle = Refusal(f"its replacement can't be created: {failure.get('message')}", has_failed=True)
    for each in (each for each in alive if each["spec"].get("nodeName") != pod.node):
        unscheduled = _condition(each, "PodScheduled", "False")
        if unscheduled and not each["status"].get("nominatedNodeName"):
            reason = f"its replacement can't be scheduled: {unscheduled.get('message')}"
            obstacle = Refusal(reason, has_failed=True, has_nowhere_to_go=True)
        elif _condition(each, "Ready", "True"):
            ready += 1
        elif each["status"].get("phase") not in ("Succeeded", "Failed"):
            starting += 1
    return Replacements(ready, starting, obstacle)


def orphan_patch(pod: Pod) -> Json:
    """All that is needed to undo it goes into the same write."""
    labels = {TEMPLATE_HASH_LABEL: None, ORPHAN_LABEL: pod.labels[TEMPLATE_HASH_LABEL]}
    annotations = {OWNER_ANNOTATION: json.dumps(pod.owner)}
    return {"metadata": {"uid": pod.object_uid, "labels": labels, "annotations": annotations}}


def return_patch(pod: Pod, *, is_replaced: bool) -> Json:
    """The ReplicaSet then has a pod too many. If it has been deleted meanwhile, this one is collected."""
    labels = {TEMPLATE_HASH_LABEL: pod.labels[ORPHAN_LABEL], ORPHAN_LABEL: None}
    # On a dead node it looks as ready as its replacement, and the younger of the two would go.
    annotations = {OWNER_ANNOTATION: None, **({_DELETION_COST: _LOWEST_COST} if is_replaced else {})}
    owners = {"ownerReferences": [pod.owner]} if pod.owner else {}
    return {"metadata": {"uid": pod.object_uid, "labels": labels, "annotations": annotations, **owners}}


def _condition(thing: Json, kind: str, status: str) -> Json | None:
    conditions = thing.get("status", {}).get("conditions", ())
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, status)), None)
