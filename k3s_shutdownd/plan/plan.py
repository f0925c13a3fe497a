"""The one plan: for each pod a method, a place in the order, and the reasons for both. `plan` only shows it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from k3s_shutdownd.core.config import Config, Role
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.plan.dependencies import Graph, clients_of, dependants_of, idle_annotations, without_cycles
from k3s_shutdownd.plan.facts import Situation
from k3s_shutdownd.plan.infrastructure import Layer, is_cluster_dns
from k3s_shutdownd.plan.not_ready import Decision, decide_switch, defer_not_ready
from k3s_shutdownd.plan.pod_plan import Action, HandOver, PodClass, Stop, Verdict
from k3s_shutdownd.plan.rules import Case, advice_for, decide, needs_api, webhook_that_depends_on
from k3s_shutdownd.plan.traffic import Forecast, plan_hand_overs


@dataclass(frozen=True)
class Plan:
    stops: Mapping[str, Stop]
    """By the pod's uid."""
    stop_in_place: Decision
    defer_not_ready: Decision
    forecasts: Sequence[Forecast]
    caveats: Sequence[str]

    def __getitem__(self, pod: Pod) -> Stop:
        """With the pod as it is now."""
        return replace(self.stops[pod.uid], pod=pod)


def make_plan(pods: Iterable[Pod], situation: Situation, config: Config) -> Plan:
    pods = sorted(pods, key=str)
    stops = {pod.uid: _unless_kept(_by_the_rules(Case(pod, situation, config, pods)), situation) for pod in pods}
    if not config.order_by_connections:
        situation = replace(situation, connections=replace(situation.connections, pairs=frozenset(), needs=frozenset()))
    clients, dependants = clients_of(pods, situation), dependants_of(pods, situation)
    while kept := _kept_by_the_order(stops, dependants):
        stops |= kept
    stops = {uid: _dns_last(_unless_obstructed(stop, situation)) for uid, stop in stops.items()}
    peers = {uid: [each for each in own if stops[each].rank == stops[uid].rank] for uid, own in clients.items()}
    earlier = without_cycles(peers)
    for uid, own in earlier.items():
        why_after = _why_after(stops[uid].pod, [stops[each].pod for each in own], peers, situation)
        stops[uid] = replace(stops[uid], earlier=own, why_after=why_after)
    before = {uid: _clients_before(uid, stops, clients) for uid in clients}
    waited_for = {client for own in before.values() for client in own}
    stops = {
        uid: replace(stop, has_clients=bool(before.get(uid)), has_servers=uid in waited_for)
        for uid, stop in stops.items()
    }
    hand_overs, forecasts = plan_hand_overs(list(stops.values()), situation, config)
    stops = {
        uid: _naming_losses(replace(stop, hand_over=hand_overs.get(uid)), situation) for uid, stop in stops.items()
    }
    return Plan(
        stops,
        stop_in_place(config, situation),
        defer_not_ready(config, list(stops.values()), situation),
        forecasts,
        list(idle_annotations(pods, situation, before)),
    )


def _by_the_rules(case: Case) -> Stop:
    pod, config = case.pod, case.config
    (action, verdict), group = decide(case), config.group_of(pod.priority)
    # One that has begun must be seen through, whatever has changed since.
    is_handed_over = action is Action.HAND_OVER or (case.situation.is_handed_over(pod) and not pod.terminating)
    return Stop(
        pod,
        verdict,
        action,
        group,
        priority=group.priority if config.priority_groups else pod.priority,
        could_move=action.moves and not pod.terminating,
        hand_over=HandOver(is_orphaned=True) if is_handed_over else None,
        advice=advice_for(case) if action is Action.STAY else "",
    )


def _unless_kept(stop: Stop, situation: Situation) -> Stop:
    """A pod that would go stays if its eviction has been given up, or if the API can't do without it."""
    pod = stop.pod
    if stop.action is Action.STAY or pod.terminating:
        return stop
    if pod.uid in situation.kept:
        return _called_off(stop, situation.kept[pod.uid], situation)
    if webhook := webhook_that_depends_on(pod, situation, even_if_optional=stop.action is Action.EVICT_FOR_API):
        guess = "may be" if situation.webhooks is None or not situation.are_services_known else "is"
        return _staying(stop, f"the last backend of {webhook}, which {guess} an admission webhook")
    return stop


def _kept_by_the_order(stops: Mapping[str, Stop], dependants: Graph) -> dict[str, Stop]:
    """An eviction would put them ahead of a pod that stops in place, and that has to stop before them."""
    workloads = [stop for stop in stops.values() if stop.layer is Layer.WORKLOAD]
    staying = [stop for stop in workloads if stop.pod.containers and not (stop.is_evicted or is_cluster_dns(stop.pod))]
    kept = {}
    for stop in (stop for stop in workloads if stop.is_evicted and not stop.pod.terminating):
        own = dependants.get(stop.pod.uid, ())
        for other in staying:
            if other.priority <= stop.priority and other.pod.uid in own:
                reason = f"its client {other.pod.workload} stops in place"
            elif other.priority < stop.priority and stop.action is Action.EVICT_FOR_API:
                reason = f"{other.pod.workload} has a lower priority, and stops in place"
            else:
                continue
            kept[stop.pod.uid] = _staying(stop, reason)
            break
    return kept


def _unless_obstructed(stop: Stop, situation: Situation) -> Stop:
    """A pod that stops in place and is deleted afterwards needs no eviction."""
    if not situation.obstacle or stop.pod.terminating or stop.action is Action.STOP_THEN_REPLACE:
        return stop
    return _called_off(stop, situation.obstacle if stop.is_evicted else stop.verdict.reason, situation)


def _called_off(stop: Stop, reason: str, situation: Situation) -> Stop:
    """Nothing more is begun for the pod, but a hand-over that has begun goes on."""
    stop = _staying(stop, reason)
    return stop if situation.is_handed_over(stop.pod) else replace(stop, could_move=False, hand_over=None)


def _staying(stop: Stop, reason: str) -> Stop:
    return replace(stop, action=Action.STAY, verdict=replace(stop.verdict, reason=reason))


def _dns_last(stop: Stop) -> Stop:
    if stop.is_evicted or stop.layer is not Layer.WORKLOAD or not is_cluster_dns(stop.pod):
        return stop
    return replace(stop, verdict=Verdict(PodClass.INFRASTRUCTURE, "cluster DNS that can't move", Role.DNS))


def _why_after(server: Pod, earlier: Sequence[Pod], peers: Graph, situation: Situation) -> str:
    direct = [pod for pod in earlier if pod.uid in peers[server.uid]]
    connected = {pod.workload for pod in direct if (pod.uid, server.uid) in situation.connections.pairs}
    stated = {pod.workload for pod in direct} - connected
    reasons = [
        (connected, "which is connected to it", "which are connected to it"),
        (stated, "whose annotation says so", "whose annotations say so"),
        (set() if direct else {pod.workload for pod in earlier}, *["like the rest of its cycle"] * 2),
    ]
    return "; ".join(
        f"after {', '.join(sorted(names))}, {one if len(names) == 1 else several}"
        for names, one, several in reasons
        if names
    )


def _naming_losses(stop: Stop, situation: Situation) -> Stop:
    losses = {
        "it doesn't move to another node": stop.could_move and stop.action is Action.STAY and not stop.moves,
        "it stops without the API": needs_api(stop.pod, situation),
    }
    return replace(stop, gives_up=[loss for loss, applies in losses.items() if applies and not stop.is_evicted])


def _clients_before(server: str, stops: Mapping[str, Stop], clients: Graph) -> list[str]:
    own = stops[server]
    return [uid for uid in clients[server] if uid in own.earlier or stops[uid].rank < own.rank]


def stop_in_place(config: Config, situation: Situation) -> Decision:
    alone, reason = False, "another node may take the pods"
    if situation.is_cluster_going_down:
        return Decision("stopInPlace", True, "the whole cluster is going down")
    if situation.other_nodes is None and situation.is_only_server:
        alone, reason = True, "the only server can't list the other nodes, so no pod is moved"
    elif situation.other_nodes is not None and not situation.nodes_in_service:
        alone, reason = True, "no other node could take a pod, so none is moved"
    return decide_switch("stopInPlace", config.stop_in_place, alone, reason)
