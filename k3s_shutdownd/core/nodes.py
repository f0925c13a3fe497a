"""The nodes of the cluster, and which of them are down or going down."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from k3s_shutdownd.core.messages import (
    ClusterShutdownStatus,
    CordonRecord,
    HandOverRequest,
    Offer,
    PublishedStatus,
    RebootRequest,
    Rollouts,
)
from k3s_shutdownd.core.placement import Taint

EXCLUDE_LABEL = "node.kubernetes.io/exclude-from-external-load-balancers"
CONTROL_PLANE_LABEL = "node-role.kubernetes.io/control-plane"


@dataclass(frozen=True)
class Node:
    name: str
    uid: str = ""
    version: str = ""
    ready: bool = False
    boot_id: str = ""
    cordoned: bool = False
    excluded: bool = False
    cordon_record: CordonRecord | None = None
    volumes_in_use: frozenset[str] = frozenset()
    is_server: bool = False
    is_etcd_member: bool = False
    finalizers: tuple[str, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: Sequence[Taint] = ()
    offer: Offer | None = None
    request: HandOverRequest | None = None
    reboot: RebootRequest | None = None
    cluster_shutdown: ClusterShutdownStatus | None = None
    daemon_status: PublishedStatus | None = None
    networks: Sequence[str] = ()
    """Its own addresses, and the ranges of its pods'."""
    images: frozenset[str] = frozenset()
    """Every name of those that kubelet lists, which by default are the 50 largest."""
    is_unreachable: bool = False
    """The control plane has stopped hearing from it."""
    unreadable: Sequence[str] = ()
    """Those of our annotations on it that are malformed. They count as absent."""

    @property
    def complaint(self) -> str | None:
        names = " and ".join(self.unreadable)
        return f"the node {self.name} has a malformed {names}, which is ignored" if names else None

    @property
    def is_going_down(self) -> bool:
        """Or has gone, and hasn't booted since."""
        return self.cordon_record is not None and self.cordon_record.boot_id == self.boot_id

    @property
    def standing_request(self) -> HandOverRequest | None:
        """It counts only behind the cordon of the same shutdown, in the same boot."""
        record, request = self.cordon_record, self.request
        if record and request and self.cordoned and not self.is_unreachable:
            return request if (record.shutdown_id, record.boot_id) == (request.shutdown_id, self.boot_id) else None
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


def absences(nodes: Iterable[Node]) -> list[str]:
    """A sentence for each. One that only an administrator has cordoned is taken to be out of use on purpose."""
    found = []
    for node in nodes:
        if node.is_going_down:
            found.append(f"{node.name} is down or going down")
        elif node.cordon_record:
            found.append(f"{node.name} has booted, and isn't back in service")
        elif not (node.ready or node.cordoned):
            found.append(f"{node.name} is down")
    return sorted(found)


def longest_announcement(nodes: Iterable[Node], wall_clock: float) -> tuple[float, str | None]:
    """For how many more seconds the whole cluster counts as going down, and which node says so."""
    statuses = {node.name: node.cluster_shutdown for node in nodes if node.cluster_shutdown}
    seconds, name = max(((each.announces_for(wall_clock), name) for name, each in statuses.items()), default=(0, ""))
    return seconds, name if seconds else None
