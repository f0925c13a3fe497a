"""When the whole cluster goes down, this module says which clients on other nodes a pod outlives."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from ipaddress import ip_address, ip_network

from k3s_shutdownd.core.messages import ClusterShutdownStatus
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.processes import HOST, Socket
from k3s_shutdownd.plan.infrastructure import Layer
from k3s_shutdownd.plan.order import without_cycles
from k3s_shutdownd.plan.pod_plan import PodPlan

Sockets = Mapping[str, Sequence[Socket]]


def peers_of(pod: Pod, sockets: Sockets) -> set[str]:
    """Returns the addresses of its clients.

    On the host's network the kernel may serve its ports, as it does for NFS.
    """
    of_the_kernel = [each for each in sockets.get(HOST, ()) if pod.host_network and each.local[1] in pod.ports]
    accepted = [each for each in (*sockets.get(pod.uid, ()), *of_the_kernel) if each.was_accepted]
    return {each.peer[0] for each in accepted if each.peer[0] != each.local[0]}


def status_of(pod_plans: Sequence[PodPlan], sockets: Sockets, announced_at: float | None) -> ClusterShutdownStatus:
    own = [planned for planned in pod_plans if planned.pod.address and not planned.pod.host_network]
    pairs = {(peer, planned.pod.address) for planned in own for peer in peers_of(planned.pod, sockets)}
    return ClusterShutdownStatus(announced_at, {planned.pod.address: _rank(planned) for planned in own}, sorted(pairs))


def _rank(planned: PodPlan) -> tuple[int, int]:
    """Returns the rank as the nodes publish it.

    Format 1 numbers the layers with one for both backends and file servers.
    """
    return (planned.layer - 1 if planned.layer > Layer.BACKEND else int(planned.layer)), planned.priority


@dataclass(frozen=True)
class OtherNodes:
    """This is what is known of the other nodes."""

    nodes: Sequence[Node] | None
    own: ClusterShutdownStatus

    def awaited(self, planned: PodPlan, peers: Collection[str]) -> set[str]:
        return {peer for peer in peers if self._is_on_another_node(peer) and self._stops_before(peer, planned)}

    def _stops_before(self, client: str, server: PodPlan) -> bool:
        rank = self._ranks.get(client)
        if rank is None or rank != _rank(server):
            return rank is None or rank < _rank(server)
        # A storage engine's peer may be passing on the writes of pods that we can't see.
        return server.layer is not Layer.WORKLOAD or not self._is_in_a_cycle(client, server.pod.address)

    def _is_in_a_cycle(self, client: str, server: str) -> bool:
        return client in self._clients.get(server, ()) and client not in self._earlier[server]

    def _is_on_another_node(self, address: str) -> bool:
        if address in self.own.ranks or ip_address(address).is_loopback:
            return False
        if self.nodes is None or address in self._ranks:
            return True
        up = [node for node in self.nodes if node.ready or node.cluster_shutdown]
        # Until a node has named its pods, a CNI with its own address pools may have put them anywhere.
        return not all(node.cluster_shutdown for node in up) or any(
            ip_address(address) in ip_network(network, strict=False) for node in up for network in node.networks
        )

    @cached_property
    def _statuses(self) -> list[ClusterShutdownStatus]:
        return [self.own, *(node.cluster_shutdown for node in self.nodes or () if node.cluster_shutdown)]

    @cached_property
    def _ranks(self) -> dict[str, tuple[int, int]]:
        return {address: rank for each in self._statuses for address, rank in each.ranks.items()}

    @cached_property
    def _clients(self) -> dict[str, set[str]]:
        """Returns, for each pod, the clients of its own rank."""
        clients = defaultdict(set)
        for client, server in (pair for each in self._statuses for pair in each.pairs):
            if self._ranks.get(client) == self._ranks.get(server):
                clients[server].add(client)
        return clients

    @cached_property
    def _earlier(self) -> dict[str, frozenset[str]]:
        return without_cycles(self._clients)
