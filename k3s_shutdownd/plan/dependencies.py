"""Which pods stop before which: who is connected to whom, and what the annotations add to that."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from ipaddress import ip_address

from k3s_shutdownd.core.pods import STOP_BEFORE_ANNOTATION, Pod
from k3s_shutdownd.core.processes import Address, Socket
from k3s_shutdownd.core.services import API_SERVICE, Service
from k3s_shutdownd.plan.facts import Connections, Facts

_API_PORTS_ON_THE_HOST = (6443, 6444)

Graph = Mapping[str, Collection[str]]
"""Each pod's clients, by uid."""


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


def clients_of(pods: Sequence[Pod], facts: Facts) -> dict[str, set[str]]:
    """By their connections and by their annotations."""
    return _graph(facts.connections.pairs, pods, facts)


def dependants_of(pods: Sequence[Pod], facts: Facts) -> dict[str, set[str]]:
    """Those of the clients that need their server. Without the Services, we can't tell that one doesn't."""
    connections = facts.connections
    return _graph(connections.needs if facts.are_services_known else connections.pairs, pods, facts)


def _graph(connected: Collection[tuple[str, str]], pods: Sequence[Pod], facts: Facts) -> dict[str, set[str]]:
    known, clients = {pod.uid for pod in pods}, defaultdict(set)
    stated = [(pod.uid, each.uid) for pod in pods for name in pod.stop_before for each in named(name, pods, facts)]
    for client, server in (*connected, *stated):
        if client != server and {client, server} <= known:
            clients[server].add(client)
    return clients


def named(name: str, pods: Sequence[Pod], facts: Facts) -> list[Pod]:
    """`namespace/name` may be a pod's, its workload's or its Service's."""
    services = [service for service in facts.services if str(service) == name]
    return [pod for pod in pods if name in (str(pod), pod.workload) or any(each.selects(pod) for each in services)]


def without_cycles(clients: Graph) -> dict[str, frozenset[str]]:
    """All that stop before each pod: its clients, theirs and so on, but not those in a cycle with it."""
    reached = {server: _reachable(server, clients) for server in clients}
    return {
        server: frozenset(client for client in found if server not in reached.get(client, ()))
        for server, found in reached.items()
    }


def depths(earlier: Graph, present: Collection[str]) -> dict[str, int]:
    """How many steps each pod must wait for. `earlier` comes from `without_cycles`."""
    found: dict[str, int] = {}
    for uid in sorted(present, key=lambda each: len(earlier.get(each, ()))):
        found[uid] = max((found[client] + 1 for client in earlier.get(uid, ()) if client in found), default=0)
    return found


def idle_annotations(pods: Sequence[Pod], facts: Facts, earlier: Graph) -> Iterator[str]:
    """A sentence for each name that changes nothing, since it may be a mistake."""
    for pod in pods:
        for name in pod.stop_before:
            servers = named(name, pods, facts)
            if not any(pod.uid in earlier.get(server.uid, ()) for server in servers):
                why = "priority, class or a cycle decides" if servers else "no pod on this node goes by that name"
                yield f"{pod} has {STOP_BEFORE_ANNOTATION}: {name}, but {why}"


def _reachable(start: str, clients: Graph) -> set[str]:
    found: set[str] = set()
    frontier = [start]
    while frontier:
        news = set(clients.get(frontier.pop(), ())) - found
        found |= news
        frontier += news
    return found
