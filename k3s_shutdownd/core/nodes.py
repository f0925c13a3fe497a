"""These values describe the nodes of the cluster, and tell which of them are down or going down."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from k3s_shutdownd.core.messages import (
    Budget,
    ClusterShutdownStatus,
    CordonRecord,
    HandOverRequest,
    Offer,
    PublishedStatus,
    RebootRequest,
    Rollouts,
    WaitReason,
)
from k3s_shutdownd.core.placement import Taint
from k3s_shutdownd.core.report import Result

EXCLUDE_LABEL = "node.kubernetes.io/exclude-from-external-load-balancers"
CONTROL_PLANE_LABEL = "node-role.kubernetes.io/control-plane"
TUNNEL_LABEL = "egress.k3s.io/cluster"
"""k3s sets it where the API server reaches the pods through the node's own k3s."""
MAINTENANCE_ANNOTATION = "k3s-shutdownd/maintenance"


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
    unrecorded: CordonRecord | None = None
    """The API says that we have set this, although someone has removed our cordon record."""
    hold: str | None = None
    maintenance: str | None = None
    """Each of the two is the reason that its annotation gives."""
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
    """These are the node's own addresses, and the ranges of its pods' addresses."""
    images: frozenset[str] = frozenset()
    """These are all the names of the images that kubelet lists, which by default are the 50 largest."""
    kubelet_version: str = ""
    is_unreachable: bool = False
    """The control plane has stopped hearing from it."""
    unreadable: Sequence[str] = ()
    """These annotations of ours are malformed. They count as absent."""

    @property
    def complaint(self) -> str | None:
        names = " and ".join(self.unreadable)
        return f"the node {self.name} has a malformed {names}, which is ignored" if names else None

    @property
    def is_going_down(self) -> bool:
        """It is also true of a node that has gone down, until that boots again."""
        return self.cordon_record is not None and self.cordon_record.boot_id == self.boot_id

    @property
    def stage(self) -> str | None:
        """Says how far the node has come, if it is going down. Its daemon publishes a drain's result as that ends."""
        if not (self.cordon_record and self.is_going_down):
            return None
        last = self.daemon_status.last if self.daemon_status else None
        if last is None or last.id != self.cordon_record.shutdown_id:
            return "off" if self.is_unreachable else "draining"
        if last.result not in (Result.CLEAN, Result.UNCLEAN):
            return "partly drained"
        if last.action == "drain":
            return "drained"
        return "rebooting" if last.action == "reboot" and not self.is_unreachable else "off"

    @property
    def holds_reboot_lock(self) -> bool:
        return bool(self.reboot and self.reboot.claim)

    @property
    def is_returning(self) -> bool:
        """Its `reboot` is over, and the lock stays until its pods are ready again."""
        if not (self.reboot and self.reboot.claim):
            return False
        says_so = self.reboot.waiting is not None and self.reboot.waiting.reason == WaitReason.RETURN
        return says_so or self.reboot.boot_id != self.boot_id

    @property
    def absence(self) -> str | None:
        """Says why it isn't in service. A cordon alone is no absence, since an administrator means it."""
        if self.is_going_down:
            return f"{self.name} is {self.stage}"
        if self.cordon_record:
            return f"{self.name} has booted, and isn't back in service"
        if not self.ready:
            return f"{self.name} is down"
        if self.is_returning:
            waiting = self.reboot.waiting if self.reboot else None
            has_said_why = waiting and waiting.reason == WaitReason.RETURN
            return f"{self.name} is still recovering" + (f": {waiting.detail}" if waiting and has_said_why else "")
        return None

    @property
    def standing_request(self) -> HandOverRequest | None:
        """It counts only behind the cordon of the same shutdown, in the same boot."""
        record, request = self.cordon_record, self.request
        if record and request and self.cordoned and not self.is_unreachable:
            return request if (record.shutdown_id, record.boot_id) == (request.shutdown_id, self.boot_id) else None
        return None

    @property
    def has_outdated_taints(self) -> bool:
        """Looks at the taints that the control plane derives from the cordon and from readiness."""
        causes = {"node.kubernetes.io/unschedulable": self.cordoned, "node.kubernetes.io/not-ready": not self.ready}
        return not all(causes.get(taint.key, True) for taint in self.taints)

    @property
    def standing_offer(self) -> Offer | None:
        is_current = self.is_server and self.ready and self.offer and self.offer.boot_id == self.boot_id
        return self.offer if is_current else None


def offered_rollouts(nodes: Iterable[Node]) -> list[Rollouts]:
    offers = (offer for node in nodes if (offer := node.standing_offer))
    return [offer.rollouts for offer in offers if offer.rollouts is not None]


def offered_budgets(nodes: Iterable[Node], own_name: str | None) -> tuple[Budget, ...] | None:
    """Returns None if no server lists the PDBs. This node's own offer holds even after we have marked it NotReady."""
    offers = (replace(node, ready=True) if node.name == own_name else node for node in nodes if node.offer)
    lists = [offer.budgets for node in offers if (offer := node.standing_offer) and offer.budgets is not None]
    return tuple(dict.fromkeys(budget for listed in lists for budget in listed)) if lists else None


@dataclass(frozen=True)
class Etcd:
    members: int
    ready: int

    @property
    def has_quorum(self) -> bool:
        return self.ready > self.members // 2


def etcd_without(nodes: Sequence[Node], name: str) -> Etcd:
    """Returns how etcd stands while that node is down, and still a member."""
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
    """Returns a sentence for each node that is out of service. Nobody waits for a node that is under maintenance."""
    return sorted(node.absence for node in nodes if node.absence and not node.maintenance)


def longest_announcement(nodes: Iterable[Node], wall_clock: float) -> tuple[float, str | None]:
    """Returns for how many more seconds the whole cluster counts as going down, and which node says so."""
    statuses = {node.name: node.cluster_shutdown for node in nodes if node.cluster_shutdown}
    seconds, name = max(((each.announces_for(wall_clock), name) for name, each in statuses.items()), default=(0, ""))
    return seconds, name if seconds else None
