"""This module reads Services, endpoints, webhooks, claims and Deployments, and builds a hand-over's two patches."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from k3s_shutdownd.core.messages import Budget, Refusal, Rollout
from k3s_shutdownd.core.placement import ClaimedVolume, Requirement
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
from k3s_shutdownd.core.services import SERVICE_LABEL, Endpoint, Service, Slice, Webhooks, merged
from k3s_shutdownd.core.workloads import Deployment, Replacements
from k3s_shutdownd.kube.informer import get_if_present
from k3s_shutdownd.kube.pods import affinity_from_api, condition_of, parse_time
from k3s_shutdownd.kube.transport import Transport

_METRICS_WORDS = ("metric", "prom", "exporter", "telemetry", "monitoring")

_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
_LOWEST_COST, _HIGHEST_COST = str(-(2**31) + 1), str(2**31 - 1)


def service_from_api(thing: Json) -> Service:
    metadata, spec = thing["metadata"], thing["spec"]
    balanced = [
        each["ip"] for each in thing.get("status", {}).get("loadBalancer", {}).get("ingress", ()) if "ip" in each
    ]
    hosts = [*spec.get("clusterIPs", ()), *spec.get("externalIPs", ()), *balanced]
    return Service(
        namespace=metadata["namespace"],
        name=metadata["name"],
        selector=spec.get("selector") or {},
        addresses=frozenset((host, port["port"]) for host in hosts for port in spec.get("ports", ())),
        is_exposed=spec.get("type") in ("LoadBalancer", "NodePort"),
        is_headless=spec.get("clusterIP") == "None",
        is_node_local=spec.get("internalTrafficPolicy") == "Local",
        is_announced_locally=spec.get("type") == "LoadBalancer" and spec.get("externalTrafficPolicy") == "Local",
        has_tcp_port=any(port.get("protocol", "TCP") == "TCP" for port in spec.get("ports", ())),
    )


def slice_from_api(thing: Json) -> Slice:
    metadata, ports = thing["metadata"], thing.get("ports") or ()
    for_metrics = [port for port in ports if any(word in port.get("name", "") for word in _METRICS_WORDS)]
    endpoints = [
        Endpoint(
            pod=each.get("targetRef", {}).get("uid", ""),
            node=each.get("nodeName", ""),
            ready=all(each.get("conditions", {}).get(key, True) for key in ("ready", "serving")),
            addresses=frozenset((host, port.get("port", 0)) for host in each["addresses"] for port in ports),
            name=each.get("targetRef", {}).get("name", ""),
            metrics_ports=frozenset(port.get("port", 0) for port in for_metrics),
        )
        for each in thing.get("endpoints") or ()
    ]
    return Slice(f"{metadata['namespace']}/{metadata['labels'][SERVICE_LABEL]}", endpoints)


def webhooks_from_api(configuration: Json) -> Webhooks:
    return merged(
        {f"{service['namespace']}/{service['name']}": webhook.get("failurePolicy") != "Ignore"}
        for webhook in configuration.get("webhooks") or ()
        if (service := webhook["clientConfig"].get("service"))
    )


def volume_from_api(claim: Mapping[str, Any], volume: Mapping[str, Any], *, driver_attaches: bool) -> ClaimedVolume:
    """`driver_attaches` is the `attachRequired` of its CSI driver, if it has one."""
    spec, names = volume["spec"], {claim["spec"]["volumeName"]}
    if csi := spec.get("csi"):
        handle = csi["volumeHandle"]
        names |= {f"kubernetes.io/csi/{csi['driver']}^{handle}", hashlib.sha256(handle.encode()).hexdigest()}
    # The attach controller goes by the volume's modes, and the scheduler by the claim's.
    is_attached = driver_attaches or "iscsi" in spec or "fc" in spec
    is_for_many = not {"ReadWriteMany", "ReadOnlyMany"}.isdisjoint(spec.get("accessModes", ()))
    is_for_one_pod = "ReadWriteOncePod" in claim["spec"].get("accessModes", ())
    required = spec.get("nodeAffinity", {}).get("required")
    return ClaimedVolume(
        affinity=affinity_from_api(required) if required else None,
        attaches_to_one_node=is_for_one_pod or (is_attached and not is_for_many),
        host_path=(spec.get("hostPath") or spec.get("local") or {}).get("path"),
        driver=csi["driver"] if csi else None,
        handle=csi["volumeHandle"] if csi else None,
        names=frozenset(names),
    )


async def claimed_volume(transport: Transport, claim: str) -> ClaimedVolume:
    namespace, name = claim.split("/")
    found = await transport.request("GET", f"/api/v1/namespaces/{namespace}/persistentvolumeclaims/{name}")
    if not (volume_name := found["spec"].get("volumeName")):
        return ClaimedVolume()
    volume = await transport.request("GET", f"/api/v1/persistentvolumes/{volume_name}")
    csi = volume["spec"].get("csi")
    return volume_from_api(found, volume, driver_attaches=bool(csi) and await _attaches(transport, csi["driver"]))


async def _attaches(transport: Transport, driver: str) -> bool:
    """Kubernetes takes it that a driver does, unless its CSIDriver object says otherwise."""
    found = await get_if_present(transport, f"/apis/storage.k8s.io/v1/csidrivers/{driver}")
    return found is None or found["spec"].get("attachRequired") is not False


def deployment_from_api(thing: Json) -> Deployment:
    metadata, spec = thing["metadata"], thing["spec"]
    # `Recreate` has no such key.
    surge = spec.get("strategy", {}).get("rollingUpdate", {}).get("maxSurge", 0)
    rollout = Rollout(int(str(surge).removesuffix("%")) > 0, spec.get("replicas", 1) > 1)
    return Deployment(metadata["namespace"], metadata["name"], metadata["uid"], rollout)


def budget_from_api(thing: Json) -> Budget | None:
    """Returns None for a PDB that selects no pod, or that would let all of its pods go."""
    metadata, selector, status = thing["metadata"], thing["spec"].get("selector"), thing.get("status", {})
    allowed = max(0, status.get("disruptionsAllowed", 0))
    if selector is None or allowed >= status.get("currentHealthy", 0):
        return None
    labels = [Requirement(key, "In", (value,)) for key, value in selector.get("matchLabels", {}).items()]
    expressions = [
        Requirement(each["key"], each["operator"], tuple(each.get("values", ())))
        for each in selector.get("matchExpressions", ())
    ]
    return Budget(metadata["namespace"], metadata["name"], (*labels, *expressions), allowed)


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
    if failure := condition_of(controller, "ReplicaFailure", "True"):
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
    if (unscheduled := condition_of(thing, "PodScheduled", "False")) and not status.get("nominatedNodeName"):
        return f"can't be scheduled: {unscheduled.get('message')}"
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = container.get("state", {}).get("waiting", {})
        if waiting.get("reason") == "ErrImageNeverPull":
            return f"can't start on {thing['spec'].get('nodeName')}: {waiting.get('message')}"
    return None


def _is_available(thing: Json, min_ready_seconds: int, now: datetime) -> bool:
    ready = condition_of(thing, "Ready", "True")
    if ready is None or not min_ready_seconds:
        return ready is not None
    return now - parse_time(ready["lastTransitionTime"]) >= timedelta(seconds=min_ready_seconds)
