"""The Node object, and the marks that a shutdown puts on it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from k3s_shutdownd.model.bulletins import Bulletin, bulletin_among
from k3s_shutdownd.model.departures import DEPARTURE_ANNOTATION, DEPARTURE_LABEL, Departure, departure_among
from k3s_shutdownd.model.offers import Offer, offer_among
from k3s_shutdownd.model.placement import Taint
from k3s_shutdownd.model.pods import Json
from k3s_shutdownd.model.reboots import RebootWish, reboot_wish_among
from k3s_shutdownd.model.requests import REQUEST_ANNOTATION, REQUEST_LABEL, HandOverRequest, request_among
from k3s_shutdownd.model.rollouts import Rollouts

MARKS_ANNOTATION = "k3s-shutdownd/marks"
EXCLUDE_LABEL = "node.kubernetes.io/exclude-from-external-load-balancers"
_ETCD_LABEL = "node-role.kubernetes.io/etcd"
CONTROL_PLANE_LABEL = "node-role.kubernetes.io/control-plane"
_SERVER_LABELS = (_ETCD_LABEL, CONTROL_PLANE_LABEL, "node-role.kubernetes.io/master")


@dataclass(frozen=True)
class Marks:
    """What a shutdown really changed, so that we undo nothing else."""

    shutdown_id: str
    boot_id: str
    cordon: bool
    label: bool


@dataclass(frozen=True)
class Node:
    name: str
    uid: str = ""
    version: str = ""
    ready: bool = False
    boot_id: str = ""
    cordoned: bool = False
    excluded: bool = False
    marks: Marks | None = None
    volumes_in_use: frozenset[str] = frozenset()
    is_server: bool = False
    is_etcd_member: bool = False
    finalizers: tuple[str, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: Sequence[Taint] = ()
    offer: Offer | None = None
    request: HandOverRequest | None = None
    reboot: RebootWish | None = None
    departure: Departure | None = None
    bulletin: Bulletin | None = None
    networks: Sequence[str] = ()
    """Its own addresses, and the ranges of its pods'."""
    images: frozenset[str] = frozenset()
    """Every name of those that kubelet lists, which by default are the 50 largest."""
    is_unreachable: bool = False
    """The control plane has stopped hearing from it."""

    @property
    def is_going_down(self) -> bool:
        """Or has gone, and hasn't booted since."""
        return self.marks is not None and self.marks.boot_id == self.boot_id

    @property
    def standing_request(self) -> HandOverRequest | None:
        """It counts only behind the fence of the same shutdown, in the same boot."""
        marks, request = self.marks, self.request
        if marks and request and self.cordoned and not self.is_unreachable:
            return request if (marks.shutdown_id, marks.boot_id) == (request.shutdown_id, self.boot_id) else None
        return None

    @property
    def has_outdated_taints(self) -> bool:
        """Of those that the control plane derives from the cordon and from readiness."""
        causes = {"node.kubernetes.io/unschedulable": self.cordoned, "node.kubernetes.io/not-ready": not self.ready}
        return not all(causes.get(taint.key, True) for taint in self.taints)

    @property
    def standing_offer(self) -> Offer | None:
        is_current = self.is_server and self.ready and self.offer and self.offer.boot_id == self.boot_id
        return self.offer if is_current else None


def offered_rollouts(nodes: Iterable[Node]) -> list[Rollouts]:
    offers = (offer for node in nodes if (offer := node.standing_offer))
    return [offer.rollouts for offer in offers if offer.rollouts is not None]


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
        marks=_parse_marks(annotations.get(MARKS_ANNOTATION)),
        volumes_in_use=frozenset(status.get("volumesInUse") or ()),
        is_server=any(label in labels for label in _SERVER_LABELS),
        is_etcd_member=_ETCD_LABEL in labels,
        finalizers=tuple(metadata.get("finalizers", ())),
        labels=labels,
        taints=[Taint(each["key"], each["effect"], each.get("value", "")) for each in spec.get("taints") or ()],
        offer=offer_among(annotations),
        request=request_among(annotations),
        reboot=reboot_wish_among(annotations),
        departure=departure_among(annotations),
        bulletin=bulletin_among(annotations),
        networks=[*addresses, *spec.get("podCIDRs", ())],
        images=frozenset(name for image in status.get("images") or () for name in image.get("names") or ()),
        is_unreachable=readiness == "Unknown",
    )


def _parse_marks(text: str | None) -> Marks | None:
    if text is None:
        return None
    try:
        fields = json.loads(text)
        return Marks(
            str(fields["shutdownId"]), str(fields["bootId"]), fields["cordon"] is True, fields["label"] is True
        )
    except (ValueError, KeyError, TypeError):
        # Without a record of what was ours, nothing is.
        return Marks("", "", cordon=False, label=False)


def fence_patch(node: Node, shutdown_id: str, boot_id: str, *, exclude: bool = True) -> Json:
    """Sets the marks and their record in one write, so that no power cut can part them."""
    earlier = node.marks or Marks("", "", cordon=False, label=False)
    adds_label = exclude and not node.excluded
    cordon, label = earlier.cordon or not node.cordoned, earlier.label or adds_label
    record = {"formatVersion": 1, "shutdownId": shutdown_id, "bootId": boot_id, "cordon": cordon, "label": label}
    return {
        "metadata": {
            "resourceVersion": node.version,
            "annotations": {MARKS_ANNOTATION: json.dumps(record)},
            "labels": {EXCLUDE_LABEL: "true"} if adds_label else {},
        },
        "spec": {"unschedulable": True},
    }


def lift_patch(node: Node, marks: Marks) -> Json:
    return {
        "metadata": {
            "resourceVersion": node.version,
            "annotations": {MARKS_ANNOTATION: None, REQUEST_ANNOTATION: None, DEPARTURE_ANNOTATION: None},
            "labels": {REQUEST_LABEL: None, DEPARTURE_LABEL: None, **({EXCLUDE_LABEL: None} if marks.label else {})},
        },
        "spec": {"unschedulable": None} if marks.cordon else {},
    }


@dataclass(frozen=True)
class Etcd:
    members: int
    ready: int

    @property
    def has_quorum(self) -> bool:
        return self.ready > self.members // 2


def etcd_without(nodes: Sequence[Node], name: str) -> Etcd:
    """While that node is down, and still a member."""
    members = [node for node in nodes if node.is_etcd_member]
    return Etcd(len(members), sum(node.ready and not node.is_going_down and node.name != name for node in members))


def objection_to_retiring(node: Node, nodes: Sequence[Node]) -> str | None:
    """k3s removes a deleted server from etcd without any check of its own."""
    if node.is_server and not any(other.is_server and other.ready and other.name != node.name for other in nodes):
        return "it is the last server that is up"
    # The removal is itself a write, for which the old membership must have a quorum.
    if node.is_etcd_member and not (etcd := etcd_without(nodes, node.name)).has_quorum:
        return f"only {etcd.ready} of {etcd.members} etcd members would be up, which is no quorum"
    return None
