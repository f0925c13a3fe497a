"""This module orders the pods by who is connected to whom, so that what a pod needs in order to stop outlives it."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from ipaddress import ip_address
from operator import attrgetter

from k3s_shutdownd.core.config import Role
from k3s_shutdownd.core.pods import STOP_BEFORE_ANNOTATION, Pod, VolumeKind
from k3s_shutdownd.core.processes import Address, Socket
from k3s_shutdownd.core.services import API_SERVICE, Service
from k3s_shutdownd.plan.facts import Connections, Facts
from k3s_shutdownd.plan.infrastructure import Layer, is_cluster_dns, layer_of
from k3s_shutdownd.plan.longhorn import users_of_shares
from k3s_shutdownd.plan.pod_plan import Action, Classification, PodClass, PodPlan

_API_PORTS_ON_THE_HOST = (6443, 6444)

Graph = Mapping[str, Collection[str]]
"""A graph gives each pod's clients, by uid."""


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
    """Finds each pod's clients, by their connections and by their annotations."""
    return _graph(facts.connections.pairs, pods, facts)


def dependants_of(pods: Sequence[Pod], facts: Facts) -> dict[str, set[str]]:
    """Returns only the clients that need the pod that they are connected to.

    Without the Services, we can't tell that one doesn't.
    """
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
    """Returns all that stop before each pod: its clients, theirs and so on, but not those in a cycle with it."""
    reached = {server: _reachable(server, clients) for server in clients}
    return {
        server: frozenset(client for client in found if server not in reached.get(client, ()))
        for server, found in reached.items()
    }


def depths(earlier: Graph, present: Collection[str]) -> dict[str, int]:
    """Returns how many steps each pod must wait for. `earlier` comes from `without_cycles`."""
    found: dict[str, int] = {}
    for uid in sorted(present, key=lambda each: len(earlier.get(each, ()))):
        found[uid] = max((found[client] + 1 for client in earlier.get(uid, ()) if client in found), default=0)
    return found


def idle_annotations(pods: Sequence[Pod], facts: Facts, earlier: Graph) -> Iterator[str]:
    """Yields a sentence for each name that changes nothing, since it may be a mistake."""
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


def keep_for_clients(pod_plans: Mapping[str, PodPlan], dependants: Graph) -> dict[str, PodPlan]:
    """A pod stays if its eviction would put it ahead of one that stops in place, and that has to stop before it."""
    found = dict(pod_plans)
    while kept := _kept_by_the_order(found, dependants):
        found |= kept
    return found


def put_last(pod_plans: Mapping[str, PodPlan], clients: Graph, dependants: Graph, facts: Facts) -> dict[str, PodPlan]:
    """Cluster DNS that stays joins the infrastructure, and so does whatever the infrastructure is connected to."""
    found = {uid: _dns_last(planned) for uid, planned in pod_plans.items()}
    ordinary = {uid for uid, each in found.items() if each.layer is Layer.WORKLOAD and not each.pod.terminating}
    links = [(client, uid) for uid in sorted(ordinary) for client in sorted(clients.get(uid, ()))]
    has_changed = True
    while has_changed:
        has_changed = False
        for client, uid in links:
            # A network's proxy, like a scraper, goes to every pod, so only storage needs all that it is connected to.
            is_storage = client not in ordinary and found[client].classification.role not in (Role.DNS, Role.NETWORK)
            is_needed = is_storage or client in dependants.get(uid, ())
            if is_needed and (later := _outliving(found[uid], found[client], facts)):
                found[uid], has_changed = later, True
    return found


def order_peers(pod_plans: Mapping[str, PodPlan], clients: Graph, facts: Facts) -> tuple[dict[str, PodPlan], Graph]:
    """Within a rank, clients stop first. It also returns, for each pod, those of its clients that do stop before it."""
    found = dict(pod_plans)
    peers = {uid: [each for each in own if found[each].rank == found[uid].rank] for uid, own in clients.items()}
    for uid, earlier in without_cycles(peers).items():
        why_after = _why_after(found[uid].pod, [found[each].pod for each in earlier], peers, facts)
        found[uid] = replace(found[uid], earlier=earlier, why_after=why_after)
    return found, {uid: _clients_before(uid, found, clients) for uid in clients}


def _kept_by_the_order(pod_plans: Mapping[str, PodPlan], dependants: Graph) -> dict[str, PodPlan]:
    workloads = [planned for planned in pod_plans.values() if planned.layer is Layer.WORKLOAD]
    staying = [
        planned
        for planned in workloads
        if planned.pod.containers and not (planned.is_evicted or is_cluster_dns(planned.pod))
    ]
    kept = {}
    for planned in (planned for planned in workloads if planned.is_evicted and not planned.pod.terminating):
        own = dependants.get(planned.pod.uid, ())
        for other in staying:
            if other.priority <= planned.priority and other.pod.uid in own:
                reason = f"its client {other.pod.workload} stops in place"
            elif other.priority < planned.priority and planned.classification.yields_to_priority:
                reason = f"{other.pod.workload} has a lower priority, and stops in place"
            else:
                continue
            kept[planned.pod.uid] = planned.staying(reason)
            break
    return kept


def _dns_last(planned: PodPlan) -> PodPlan:
    if planned.is_evicted or planned.layer is not Layer.WORKLOAD or not is_cluster_dns(planned.pod):
        return planned
    classification = Classification(PodClass.INFRASTRUCTURE, "cluster DNS that can't move", Role.DNS)
    return replace(planned, classification=classification, layer=layer_of(planned.pod, Role.DNS))


def _outliving(planned: PodPlan, client: PodPlan, facts: Facts) -> PodPlan | None:
    """Returns None unless that client is infrastructure, and the pod has to stop later for its sake."""
    if client.layer is Layer.WORKLOAD or not client.pod.containers or is_cluster_dns(planned.pod):
        return None
    layer, reason = client.layer, f"{client.pod.workload}, which is infrastructure, is connected to it"
    # Its own data comes first. It still outlives every workload, and the unmounting of their volumes.
    if layer > Layer.BACKEND and _may_need_storage(planned.pod, facts):
        layer, reason = Layer.BACKEND, f"{reason}, but may in turn serve its volumes"
    last = max(planned, client, key=attrgetter("priority")) if layer is client.layer else planned
    if (layer, last.priority) <= (planned.layer, planned.priority):
        return None
    role = client.classification.role if client.classification.role in (Role.DNS, Role.NETWORK) else Role.STORAGE
    return replace(
        planned,
        action=Action.STAY if planned.is_evicted else planned.action,
        classification=Classification(PodClass.INFRASTRUCTURE, reason, role),
        layer=layer,
        priority=last.priority,
        group=last.group,
    )


def _may_need_storage(pod: Pod, facts: Facts) -> bool:
    """A directory on this node needs no other pod, even behind a claim."""
    on_this_node = {claim for claim, volume in facts.volumes.items() if volume.host_path}
    external = [each for each in pod.volumes if each.kind not in (VolumeKind.HOST_PATH, VolumeKind.EMPTY_DIR)]
    return pod.has_external_volumes and not (external and all(each.source in on_this_node for each in external))


def _why_after(server: Pod, earlier: Sequence[Pod], peers: Graph, facts: Facts) -> str:
    direct = [pod for pod in earlier if pod.uid in peers[server.uid]]
    connected = {pod.workload for pod in direct if (pod.uid, server.uid) in facts.connections.pairs}
    mounting = users_of_shares([server, *direct], facts).get(server.uid, ())
    users = {pod.workload for pod in direct if pod.uid in mounting} - connected
    stated = {pod.workload for pod in direct} - connected - users
    reasons = [
        (users, "which mounts its volume", "which mount its volume"),
        (connected, "which is connected to it", "which are connected to it"),
        (stated, "whose annotation says so", "whose annotations say so"),
        (set() if direct else {pod.workload for pod in earlier}, *["like the rest of its cycle"] * 2),
    ]
    return "; ".join(
        f"after {', '.join(sorted(names))}, {one if len(names) == 1 else several}"
        for names, one, several in reasons
        if names
    )


def _clients_before(server: str, pod_plans: Mapping[str, PodPlan], clients: Graph) -> list[str]:
    own = pod_plans[server]
    return [uid for uid in clients[server] if uid in own.earlier or pod_plans[uid].rank < own.rank]
