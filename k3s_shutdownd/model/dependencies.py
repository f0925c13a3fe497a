"""Which pods stop before which, among those that would otherwise stop together."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from k3s_shutdownd.model.pods import STOP_BEFORE_ANNOTATION, Pod
from k3s_shutdownd.model.situation import Situation

Graph = Mapping[str, Collection[str]]
"""Each pod's clients, by uid."""


def clients_of(pods: Sequence[Pod], situation: Situation) -> dict[str, set[str]]:
    """By their connections and by their annotations."""
    return _graph(situation.connections.pairs, pods, situation)


def dependants_of(pods: Sequence[Pod], situation: Situation) -> dict[str, set[str]]:
    """Those of the clients that need their server. Without the Services, we can't tell that one doesn't."""
    connections = situation.connections
    return _graph(connections.needs if situation.are_services_known else connections.pairs, pods, situation)


def _graph(connected: Collection[tuple[str, str]], pods: Sequence[Pod], situation: Situation) -> dict[str, set[str]]:
    known, clients = {pod.uid for pod in pods}, defaultdict(set)
    stated = [(pod.uid, each.uid) for pod in pods for name in pod.stop_before for each in named(name, pods, situation)]
    for client, server in (*connected, *stated):
        if client != server and {client, server} <= known:
            clients[server].add(client)
    return clients


def named(name: str, pods: Sequence[Pod], situation: Situation) -> list[Pod]:
    """`namespace/name` may be a pod's, its workload's or its Service's."""
    services = [service for service in situation.services if str(service) == name]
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


def idle_annotations(pods: Sequence[Pod], situation: Situation, earlier: Graph) -> Iterator[str]:
    """A sentence for each name that changes nothing, since it may be a mistake."""
    for pod in pods:
        for name in pod.stop_before:
            servers = named(name, pods, situation)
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
