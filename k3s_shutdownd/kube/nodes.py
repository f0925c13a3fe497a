"""This module reads a Node, and writes our cordon and our messages on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_network
from typing import Generic, TypeVar

from k3s_shutdownd.core.errors import FormatError
from k3s_shutdownd.core.messages import (
    ClusterShutdownStatus,
    CordonRecord,
    HandOverRequest,
    Offer,
    PublishedStatus,
    RebootRequest,
)
from k3s_shutdownd.core.nodes import CONTROL_PLANE_LABEL, EXCLUDE_LABEL, MAINTENANCE_ANNOTATION, Node
from k3s_shutdownd.core.placement import Taint
from k3s_shutdownd.core.pods import HOLD_ANNOTATION
from k3s_shutdownd.core.schema import Json, Schema
from k3s_shutdownd.kube.pods import reason_in

T = TypeVar("T")
_ETCD_LABEL = "node-role.kubernetes.io/etcd"
_SERVER_LABELS = (_ETCD_LABEL, CONTROL_PLANE_LABEL, "node-role.kubernetes.io/master")


@dataclass(frozen=True)
class Annotation(Generic[T]):
    """An annotation carries one kind of message."""

    key: str
    schema: Schema[T]
    label: str = ""
    """It comes and goes with the annotation, so that others can watch just those nodes."""

    def patch(self, message: T | None) -> Json:
        """None removes it."""
        text = None if message is None else self.schema.render(message)
        labels = {self.label: text and "true"} if self.label else {}
        return {"metadata": {"annotations": {self.key: text}, "labels": labels}}


CORDON_RECORD = Annotation[CordonRecord]("k3s-shutdownd/marks", Schema(CordonRecord))
DAEMON_STATUS = Annotation[PublishedStatus]("k3s-shutdownd/status", Schema(PublishedStatus))
REBOOT_REQUEST = Annotation[RebootRequest]("k3s-shutdownd/reboot", Schema(RebootRequest))
REBOOT_LOCK_LABEL = "k3s-shutdownd/reboot-lock"
OFFER = Annotation[Offer]("k3s-shutdownd/offer", Schema(Offer))
HAND_OVER_REQUEST = Annotation[HandOverRequest](
    "k3s-shutdownd/hand-over-request", Schema(HandOverRequest), label="k3s-shutdownd/hand-over-requested"
)
CLUSTER_SHUTDOWN = Annotation[ClusterShutdownStatus](
    "k3s-shutdownd/departure", Schema(ClusterShutdownStatus), label="k3s-shutdownd/departing"
)

_NOTHING_IS_OURS = CordonRecord("", "", cordon=False, label=False)


@dataclass
class _Messages:
    """These are the messages on one Node.

    Whatever another node wrote is untrusted, so one that is malformed counts as absent.
    """

    annotations: Mapping[str, str]
    unreadable: list[str] = field(default_factory=list)

    def read(self, annotation: Annotation[T], if_malformed: T | None = None) -> T | None:
        if annotation.key not in self.annotations:
            return None
        try:
            return annotation.schema.parse(self.annotations[annotation.key])
        except FormatError:
            self.unreadable.append(annotation.key)
            return if_malformed


def node_from_api(thing: Json) -> Node:
    metadata, status = thing["metadata"], thing.get("status", {})
    labels, spec = metadata.get("labels", {}), thing.get("spec", {})
    messages = _Messages(metadata.get("annotations", {}))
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
        cordon_record=messages.read(CORDON_RECORD, if_malformed=_NOTHING_IS_OURS),
        unrecorded=None if CORDON_RECORD.key in messages.annotations else _set_by_us(thing),
        hold=reason_in(messages.annotations, HOLD_ANNOTATION),
        maintenance=reason_in(messages.annotations, MAINTENANCE_ANNOTATION),
        volumes_in_use=frozenset(status.get("volumesInUse") or ()),
        is_server=any(label in labels for label in _SERVER_LABELS),
        is_etcd_member=_ETCD_LABEL in labels,
        finalizers=tuple(metadata.get("finalizers", ())),
        labels=labels,
        taints=[Taint(each["key"], each["effect"], each.get("value", "")) for each in spec.get("taints") or ()],
        offer=messages.read(OFFER),
        request=messages.read(HAND_OVER_REQUEST),
        reboot=messages.read(REBOOT_REQUEST),
        cluster_shutdown=messages.read(CLUSTER_SHUTDOWN),
        daemon_status=messages.read(DAEMON_STATUS),
        networks=[*filter(_is_a_network, addresses), *spec.get("podCIDRs", ())],
        images=frozenset(name for image in status.get("images") or () for name in image.get("names") or ()),
        kubelet_version=status.get("nodeInfo", {}).get("kubeletVersion", ""),
        is_unreachable=readiness == "Unknown",
        unreadable=tuple(messages.unreadable),
    )


def _set_by_us(thing: Json) -> CordonRecord | None:
    """The API server notes which client has last changed each field, by its user agent."""
    managers = thing["metadata"].get("managedFields", ())
    ours = [each.get("fieldsV1", {}) for each in managers if each.get("manager") == "k3s-shutdownd"]
    cordon = any("f:unschedulable" in fields.get("f:spec", {}) for fields in ours)
    label = any(f"f:{EXCLUDE_LABEL}" in fields.get("f:metadata", {}).get("f:labels", {}) for fields in ours)
    return CordonRecord("", "", cordon, label) if cordon or label else None


def _is_a_network(text: str) -> bool:
    """The API takes any text for a node's address."""
    try:
        ip_network(text, strict=False)
    except ValueError:
        return False
    return True


def cordon_patch(node: Node, shutdown_id: str, boot_id: str, *, exclude: bool = True) -> Json:
    """Sets the cordon, the label and their record in one write, so that no power cut can part them."""
    earlier = node.cordon_record or node.unrecorded or _NOTHING_IS_OURS
    adds_label = exclude and not node.excluded
    record = CordonRecord(shutdown_id, boot_id, earlier.cordon or not node.cordoned, earlier.label or adds_label)
    return {
        "metadata": {
            "resourceVersion": node.version,
            "annotations": {CORDON_RECORD.key: CORDON_RECORD.schema.render(record)},
            "labels": {EXCLUDE_LABEL: "true"} if adds_label else {},
        },
        "spec": {"unschedulable": True},
    }


def uncordon_patch(node: Node, record: CordonRecord) -> Json:
    labels = [HAND_OVER_REQUEST.label, CLUSTER_SHUTDOWN.label, *([EXCLUDE_LABEL] if record.label else [])]
    return {
        "metadata": {
            "resourceVersion": node.version,
            "annotations": dict.fromkeys([CORDON_RECORD.key, HAND_OVER_REQUEST.key, CLUSTER_SHUTDOWN.key]),
            "labels": dict.fromkeys(labels),
        },
        "spec": {"unschedulable": None} if record.cordon else {},
    }


def reboot_request_patch(request: RebootRequest | None, unless_changed: Node | None = None) -> Json:
    """The label lets every daemon watch for the lock's holder alone.

    Whoever isn't the waiter gives the Node that it has read, since a new waiter may have written a request since.
    """
    metadata = REBOOT_REQUEST.patch(request)["metadata"]
    metadata["labels"][REBOOT_LOCK_LABEL] = "true" if request and request.claim else None
    return {"metadata": metadata | ({"resourceVersion": unless_changed.version} if unless_changed else {})}
