"""Who is connected to whom, worked out from each pod's TCP sockets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from ipaddress import ip_address

from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.model.services import API_SERVICE, Address, Service

HOST = "host"
"""In place of a pod's uid: all the sockets on the host's network, the kernel's own among them."""
_API_PORTS_ON_THE_HOST = (6443, 6444)


@dataclass(frozen=True)
class Socket:
    """One end of an established connection."""

    local: Address
    peer: Address
    was_accepted: bool


@dataclass(frozen=True)
class Connections:
    """By the pods' uids."""

    pairs: frozenset[tuple[str, str]] = frozenset()
    """A client and its server."""
    api_clients: frozenset[str] = frozenset()
    are_known: bool = True
    needs: frozenset[tuple[str, str]] = frozenset()
    """Those of the pairs that a Service has brought together. A scraper, for one, goes to each pod's own address."""

    def __or__(self, other: "Connections") -> "Connections":
        pairs, api_clients = self.pairs | other.pairs, self.api_clients | other.api_clients
        return Connections(pairs, api_clients, other.are_known, self.needs | other.needs)


def connections_among(
    pods: Sequence[Pod], sockets: Mapping[str, Sequence[Socket]], services: Sequence[Service]
) -> Connections:
    """kubelet's probes come from no pod's socket, so they have no part in it."""
    held = [(pod, socket) for pod in pods for socket in sockets.get(pod.uid, ())]
    # A Service rewrites the server's address, so the two ends agree only on the client's.
    servers = {_scoped(socket.peer, pod): (pod, socket.local) for pod, socket in held if socket.was_accepted}
    fronts = {address: service for service in services for address in service.addresses}
    api = _addresses_of_the_api(services)
    pairs, needs, api_clients = set(), set(), set()
    for client, socket in ((pod, socket) for pod, socket in held if not socket.was_accepted):
        if other_end := servers.get(_scoped(socket.local, client)):
            server, own_address = other_end
            pairs.add((client.uid, server.uid))
            if socket.peer != own_address or any(each.names_port(server, own_address[1]) for each in services):
                needs.add((client.uid, server.uid))
        elif socket.peer in api or (client.host_network and socket.peer[1] in _API_PORTS_ON_THE_HOST):
            api_clients.add(client.uid)
        elif service := fronts.get(socket.peer):
            needs |= {(client.uid, server.uid) for server in _masqueraded_to(service, pods)}
    between_two = frozenset((client, server) for client, server in pairs | needs if client != server)
    return Connections(between_two, frozenset(api_clients), needs=between_two & needs)


def _scoped(address: Address, pod: Pod) -> tuple[Address, str]:
    """Each network namespace has a loopback of its own."""
    return address, pod.uid if not pod.host_network and ip_address(address[0]).is_loopback else ""


def _addresses_of_the_api(services: Sequence[Service]) -> set[Address]:
    api = [service for service in services if str(service) == API_SERVICE]
    return set().union(*(each.addresses for each in api), *(each.addresses for s in api for each in s.endpoints))


def _masqueraded_to(service: Service, pods: Sequence[Pod]) -> list[Pod]:
    """The client's address is rewritten too if it is the host's. Then only a Service with no other choice tells."""
    behind = [pod for pod in pods if service.selects(pod)]
    return behind if service.ready_pods <= {pod.object_uid for pod in behind} else []
