"""Reading a Node, and writing our cordon and our messages on it."""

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
from k3s_shutdownd.core.nodes import CONTROL_PLANE_LABEL, EXCLUDE_LABEL, Node
from k3s_shutdownd.core.placement import Taint
from k3s_shutdownd.core.schema import Json, Schema

T = TypeVar("T")
_ETCD_LABEL = "node-role.kubernetes.io/etcd"
_SERVER_LABELS = (_ETCD_LABEL, CONTROL_PLANE_LABEL, "node-role.kubernetes.io/master")


@dataclass(frozen=True)
class Annotation(Generic[T]):
    """One kind of message."""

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
    """Those on one Node. Whatever another node wrote is untrusted, so one that is malformed counts as absent."""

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
        is_unreachable=readiness == "Unknown",
        unreadable=tuple(messages.unreadable),
    )


def _is_a_network(text: str) -> bool:
    """The API takes any text for a node's address."""
    try:
        ip_network(text, strict=False)
    except ValueError:
        return False
    return True


def cordon_patch(node: Node, shutdown_id: str, boot_id: str, *, exclude: bool = True) -> Json:
    """Sets the cordon, the label and their record in one write, so that no power cut can part them."""
    earlier = node.cordon_record or _NOTHING_IS_OURS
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


def end_reboot_request_patch(node: Node) -> Json:
    """It fails if the Node has changed, since a new waiter may have written a request of its own."""
    return {"metadata": {**REBOOT_REQUEST.patch(None)["metadata"], "resourceVersion": node.version}}
