"""Reading a Node, and writing our cordon and our messages on it."""

import json
from collections.abc import Callable, Mapping
from typing import TypeVar

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.messages import (
    CLUSTER_SHUTDOWN_ANNOTATION,
    CLUSTER_SHUTDOWN_LABEL,
    CORDON_RECORD_ANNOTATION,
    DAEMON_STATUS_ANNOTATION,
    OFFER_ANNOTATION,
    REBOOT_ANNOTATION,
    REQUEST_ANNOTATION,
    REQUEST_LABEL,
    ClusterShutdownStatus,
    CordonRecord,
    HandOverRequest,
    LastShutdown,
    Offer,
    PublishedStatus,
    RebootRequest,
    Refusal,
    Rollout,
    Rollouts,
)
from k3s_shutdownd.core.nodes import CONTROL_PLANE_LABEL, EXCLUDE_LABEL, Node
from k3s_shutdownd.core.placement import Taint
from k3s_shutdownd.core.pods import Json
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.core.report import Result

T = TypeVar("T")
_ETCD_LABEL = "node-role.kubernetes.io/etcd"
_SERVER_LABELS = (_ETCD_LABEL, CONTROL_PLANE_LABEL, "node-role.kubernetes.io/master")


def read_annotation(annotations: Mapping[str, str], key: str, parse: Callable[[Json], T]) -> T | None:
    """One that can't be understood counts as absent."""
    try:
        return parse(json.loads(annotations[key]))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
        return None


def annotation_patch(key: str, fields: Json | None, flag: str = "") -> Json:
    """None removes it. `flag` is a label that comes and goes with it, so that others can watch just those nodes."""
    text = fields and json.dumps({"formatVersion": 1, **fields})
    return {"metadata": {"annotations": {key: text}, "labels": {flag: fields and "true"} if flag else {}}}


def node_from_api(thing: Json) -> Node:
    metadata, status = thing["metadata"], thing.get("status", {})
    labels, annotations, spec = metadata.get("labels", {}), metadata.get("annotations", {}), thing.get("spec", {})
    addresses = [each["address"] for each in status.get("addresses", ()) if each["type"].endswith("IP")]
    readiness = next((each["status"] for each in status.get("conditions", ()) if each["type"] == "Ready"), None)
    return Node(
        name=metadata["name"],
        uid=metadata["uid"],
        version=metadata["resourceVersion"],
        ready=readiness == "True",
        boot_id=status.get("nodeInfo", {}).get("bootID", ""),
        cordoned=spec.get("unschedulable", False),
        excluded=EXCLUDE_LABEL in labels,
        cordon_record=_parse_cordon_record(annotations.get(CORDON_RECORD_ANNOTATION)),
        volumes_in_use=frozenset(status.get("volumesInUse") or ()),
        is_server=any(label in labels for label in _SERVER_LABELS),
        is_etcd_member=_ETCD_LABEL in labels,
        finalizers=tuple(metadata.get("finalizers", ())),
        labels=labels,
        taints=[Taint(each["key"], each["effect"], each.get("value", "")) for each in spec.get("taints") or ()],
        offer=offer_among(annotations),
        request=request_among(annotations),
        reboot=reboot_request_among(annotations),
        cluster_shutdown=cluster_shutdown_among(annotations),
        daemon_status=daemon_status_among(annotations),
        networks=[*addresses, *spec.get("podCIDRs", ())],
        images=frozenset(name for image in status.get("images") or () for name in image.get("names") or ()),
        is_unreachable=readiness == "Unknown",
    )


def _parse_cordon_record(text: str | None) -> CordonRecord | None:
    if text is None:
        return None
    try:
        fields = json.loads(text)
        return CordonRecord(
            str(fields["shutdownId"]), str(fields["bootId"]), fields["cordon"] is True, fields["label"] is True
        )
    except (ValueError, KeyError, TypeError):
        # Without a record of what was ours, nothing is.
        return CordonRecord("", "", cordon=False, label=False)


def cordon_patch(node: Node, shutdown_id: str, boot_id: str, *, exclude: bool = True) -> Json:
    """Sets the marks and their record in one write, so that no power cut can part them."""
    earlier = node.cordon_record or CordonRecord("", "", cordon=False, label=False)
    adds_label = exclude and not node.excluded
    cordon, label = earlier.cordon or not node.cordoned, earlier.label or adds_label
    record = {"formatVersion": 1, "shutdownId": shutdown_id, "bootId": boot_id, "cordon": cordon, "label": label}
    return {
        "metadata": {
            "resourceVersion": node.version,
            "annotations": {CORDON_RECORD_ANNOTATION: json.dumps(record)},
            "labels": {EXCLUDE_LABEL: "true"} if adds_label else {},
        },
        "spec": {"unschedulable": True},
    }


def uncordon_patch(node: Node, record: CordonRecord) -> Json:
    return {
        "metadata": {
            "resourceVersion": node.version,
            "annotations": {
                CORDON_RECORD_ANNOTATION: None,
                REQUEST_ANNOTATION: None,
                CLUSTER_SHUTDOWN_ANNOTATION: None,
            },
            "labels": {
                REQUEST_LABEL: None,
                CLUSTER_SHUTDOWN_LABEL: None,
                **({EXCLUDE_LABEL: None} if record.label else {}),
            },
        },
        "spec": {"unschedulable": None} if record.cordon else {},
    }


def daemon_status_among(annotations: Mapping[str, str]) -> PublishedStatus | None:
    def parse(fields: Json) -> PublishedStatus:
        last = fields["lastShutdown"]
        return PublishedStatus(
            str(fields["version"]),
            str(fields["bootId"]),
            str(fields["protection"]),
            last
            and LastShutdown(
                str(last["id"]),
                str(last["action"]),
                Result(last["result"]),
                float(last["startedAt"]),
                float(last["duration"]),
            ),
        )

    return read_annotation(annotations, DAEMON_STATUS_ANNOTATION, parse)


def daemon_status_patch(daemon_status: PublishedStatus | None) -> Json:
    if daemon_status is None:
        return annotation_patch(DAEMON_STATUS_ANNOTATION, None)
    fields = {
        "version": daemon_status.version,
        "bootId": daemon_status.boot_id,
        "protection": daemon_status.protection,
        "lastShutdown": daemon_status.last and daemon_status.last.to_json(),
    }
    return annotation_patch(DAEMON_STATUS_ANNOTATION, fields)


def reboot_request_among(annotations: Mapping[str, str]) -> RebootRequest | None:
    def parse(fields: Json) -> RebootRequest:
        waiter = Process(int(fields["pid"]), int(fields["started"]))
        return RebootRequest(str(fields["bootId"]), waiter, int(fields["claim"]))

    return read_annotation(annotations, REBOOT_ANNOTATION, parse)


def reboot_patch(wish: RebootRequest | None) -> Json:
    if wish is None:
        return annotation_patch(REBOOT_ANNOTATION, None)
    fields = {
        "bootId": wish.boot_id,
        "pid": wish.waiter.pid,
        "started": wish.waiter.started,
        "claim": wish.claim,
    }
    return annotation_patch(REBOOT_ANNOTATION, fields)


def request_among(annotations: Mapping[str, str]) -> HandOverRequest | None:
    def parse(fields: Json) -> HandOverRequest:
        orphans, watched = ([str(uid) for uid in fields[key]] for key in ("orphans", "watched"))
        return HandOverRequest(
            str(fields["shutdownId"]), min(timeouts.LONGEST, int(fields["seconds"])), orphans, watched
        )

    return read_annotation(annotations, REQUEST_ANNOTATION, parse)


def request_patch(request: HandOverRequest | None) -> Json:
    if request is None:
        return annotation_patch(REQUEST_ANNOTATION, None, REQUEST_LABEL)
    fields = {
        "shutdownId": request.shutdown_id,
        "seconds": round(request.seconds),
        "orphans": request.orphans,
        "watched": request.watched,
    }
    return annotation_patch(REQUEST_ANNOTATION, fields, REQUEST_LABEL)


def offer_among(annotations: Mapping[str, str]) -> Offer | None:
    def parse(fields: Json) -> Offer:
        return Offer(
            str(fields["bootId"]),
            {str(name): value is True for name, value in fields["webhooks"].items()},
            _rollouts_from(fields["deployments"]) if "deployments" in fields else None,
            {key: Refusal(str(each["reason"]), each["failed"]) for key, each in fields["refusals"].items()},
            frozenset(map(str, fields.get("replaced", ()))),
        )

    return read_annotation(annotations, OFFER_ANNOTATION, parse)


def offer_patch(offer: Offer | None) -> Json:
    if offer is None:
        return annotation_patch(OFFER_ANNOTATION, None)
    rollouts = offer.rollouts or {}
    fields = {
        "bootId": offer.boot_id,
        "webhooks": offer.webhooks,
        "deployments": {
            "noSurge": sorted(name for name, each in rollouts.items() if not each.allows_surge),
            "severalReplicas": sorted(name for name, each in rollouts.items() if each.has_several_replicas),
        },
        # Format 1 has `nowhereToGo`: the pod is not to be evicted. That holds after every refusal.
        "refusals": {
            key: {"reason": each.reason, "failed": each.has_failed, "nowhereToGo": True}
            for key, each in offer.refusals.items()
        },
        "replaced": sorted(offer.replaced),
    }
    return annotation_patch(OFFER_ANNOTATION, fields)


def _rollouts_from(fields: Json) -> Rollouts:
    no_surge, several = set(fields["noSurge"]), set(fields["severalReplicas"])
    return {name: Rollout(name not in no_surge, name in several) for name in no_surge | several}


def cluster_shutdown_among(annotations: Mapping[str, str]) -> ClusterShutdownStatus | None:
    def parse(fields: Json) -> ClusterShutdownStatus:
        return ClusterShutdownStatus(
            None if fields["announcedAt"] is None else float(fields["announcedAt"]),
            {address: (int(layer), int(priority)) for address, (layer, priority) in fields["ranks"].items()},
            [(str(client), str(server)) for client, server in fields["pairs"]],
        )

    return read_annotation(annotations, CLUSTER_SHUTDOWN_ANNOTATION, parse)


def cluster_shutdown_patch(cluster_shutdown: ClusterShutdownStatus | None) -> Json:
    if cluster_shutdown is None:
        return annotation_patch(CLUSTER_SHUTDOWN_ANNOTATION, None, CLUSTER_SHUTDOWN_LABEL)
    fields = {
        "announcedAt": cluster_shutdown.announced_at,
        "ranks": cluster_shutdown.ranks,
        "pairs": cluster_shutdown.pairs,
    }
    return annotation_patch(CLUSTER_SHUTDOWN_ANNOTATION, fields, CLUSTER_SHUTDOWN_LABEL)
