"""The one plan: for each pod a method, a place in the order, and the reasons for both. `plan` only shows it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from k3s_shutdownd.core.config import Config, Role
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.plan.dependencies import Graph, clients_of, dependants_of, idle_annotations, without_cycles
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.infrastructure import Layer, is_cluster_dns
from k3s_shutdownd.plan.not_ready import Decision, decide_switch, defer_not_ready
from k3s_shutdownd.plan.pod_plan import Action, Classification, HandOver, PodClass, PodPlan
from k3s_shutdownd.plan.rules import Case, advice_for, decide, needs_api, webhook_that_depends_on
from k3s_shutdownd.plan.traffic import ServiceImpact, plan_hand_overs


@dataclass(frozen=True)
class Plan:
    pod_plans: Mapping[str, PodPlan]
    """By the pod's uid."""
    stop_in_place: Decision
    defer_not_ready: Decision
    service_impacts: Sequence[ServiceImpact]
    caveats: Sequence[str]

    def __getitem__(self, pod: Pod) -> PodPlan:
        """With the pod as it is now."""
        return replace(self.pod_plans[pod.uid], pod=pod)


def make_plan(pods: Iterable[Pod], facts: Facts, config: Config) -> Plan:
    pods = sorted(pods, key=str)
    pod_plans = {pod.uid: _unless_kept(_by_the_rules(Case(pod, facts, config, pods)), facts) for pod in pods}
    if not config.order_by_connections:
        facts = replace(facts, connections=replace(facts.connections, pairs=frozenset(), needs=frozenset()))
    clients, dependants = clients_of(pods, facts), dependants_of(pods, facts)
    while kept := _kept_by_the_order(pod_plans, dependants):
        pod_plans |= kept
    pod_plans = {uid: _dns_last(_unless_obstructed(planned, facts)) for uid, planned in pod_plans.items()}
    peers = {uid: [each for each in own if pod_plans[each].rank == pod_plans[uid].rank] for uid, own in clients.items()}
    earlier = without_cycles(peers)
    for uid, own in earlier.items():
        why_after = _why_after(pod_plans[uid].pod, [pod_plans[each].pod for each in own], peers, facts)
        pod_plans[uid] = replace(pod_plans[uid], earlier=own, why_after=why_after)
    before = {uid: _clients_before(uid, pod_plans, clients) for uid in clients}
    waited_for = {client for own in before.values() for client in own}
    pod_plans = {
        uid: replace(planned, has_clients=bool(before.get(uid)), has_dependencies=uid in waited_for)
        for uid, planned in pod_plans.items()
    }
    hand_overs, service_impacts = plan_hand_overs(list(pod_plans.values()), facts, config)
    pod_plans = {
        uid: _naming_losses(replace(planned, hand_over=hand_overs.get(uid)), facts)
        for uid, planned in pod_plans.items()
    }
    return Plan(
        pod_plans,
        stop_in_place(config, facts),
        defer_not_ready(config, list(pod_plans.values()), facts),
        service_impacts,
        list(idle_annotations(pods, facts, before)),
    )


def _by_the_rules(case: Case) -> PodPlan:
    pod, config = case.pod, case.config
    (action, classification), group = decide(case), config.group_of(pod.priority)
    # One that has begun must be seen through, whatever has changed since.
    is_handed_over = action is Action.HAND_OVER or (case.facts.is_handed_over(pod) and not pod.terminating)
    return PodPlan(
        pod,
        classification,
        action,
        group,
        priority=group.priority if config.priority_groups else pod.priority,
        could_move=action.moves and not pod.terminating,
        hand_over=HandOver(is_orphaned=True) if is_handed_over else None,
        advice=advice_for(case) if action is Action.STAY else "",
    )


def _unless_kept(planned: PodPlan, facts: Facts) -> PodPlan:
    """A pod that would go stays if its eviction has been given up, or if the API can't do without it."""
    pod = planned.pod
    if planned.action is Action.STAY or pod.terminating:
        return planned
    if pod.uid in facts.kept:
        return _called_off(planned, facts.kept[pod.uid], facts)
    if webhook := webhook_that_depends_on(pod, facts, even_if_optional=planned.action is Action.EVICT_FOR_API):
        guess = "may be" if facts.webhooks is None or not facts.are_services_known else "is"
        return _staying(planned, f"the last backend of {webhook}, which {guess} an admission webhook")
    return planned


def _kept_by_the_order(pod_plans: Mapping[str, PodPlan], dependants: Graph) -> dict[str, PodPlan]:
    """An eviction would put them ahead of a pod that stops in place, and that has to stop before them."""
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
            elif other.priority < planned.priority and planned.action is Action.EVICT_FOR_API:
                reason = f"{other.pod.workload} has a lower priority, and stops in place"
            else:
                continue
            kept[planned.pod.uid] = _staying(planned, reason)
            break
    return kept


def _unless_obstructed(planned: PodPlan, facts: Facts) -> PodPlan:
    """A pod that stops in place and is deleted afterwards needs no eviction."""
    if not facts.obstacle or planned.pod.terminating or planned.action is Action.STOP_THEN_REPLACE:
        return planned
    return _called_off(planned, facts.obstacle if planned.is_evicted else planned.classification.reason, facts)


def _called_off(planned: PodPlan, reason: str, facts: Facts) -> PodPlan:
    """Nothing more is begun for the pod, but a hand-over that has begun goes on."""
    planned = _staying(planned, reason)
    return planned if facts.is_handed_over(planned.pod) else replace(planned, could_move=False, hand_over=None)


def _staying(planned: PodPlan, reason: str) -> PodPlan:
    return replace(planned, action=Action.STAY, classification=replace(planned.classification, reason=reason))


def _dns_last(planned: PodPlan) -> PodPlan:
    if planned.is_evicted or planned.layer is not Layer.WORKLOAD or not is_cluster_dns(planned.pod):
        return planned
    return replace(
        planned, classification=Classification(PodClass.INFRASTRUCTURE, "cluster DNS that can't move", Role.DNS)
    )


def _why_after(server: Pod, earlier: Sequence[Pod], peers: Graph, facts: Facts) -> str:
    direct = [pod for pod in earlier if pod.uid in peers[server.uid]]
    connected = {pod.workload for pod in direct if (pod.uid, server.uid) in facts.connections.pairs}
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


def _naming_losses(planned: PodPlan, facts: Facts) -> PodPlan:
    losses = {
        "it doesn't move to another node": planned.could_move and planned.action is Action.STAY and not planned.moves,
        "it stops without the API": needs_api(planned.pod, facts),
    }
    return replace(planned, gives_up=[loss for loss, applies in losses.items() if applies and not planned.is_evicted])


def _clients_before(server: str, pod_plans: Mapping[str, PodPlan], clients: Graph) -> list[str]:
    own = pod_plans[server]
    return [uid for uid in clients[server] if uid in own.earlier or pod_plans[uid].rank < own.rank]


def stop_in_place(config: Config, facts: Facts) -> Decision:
    alone, reason = False, "another node may take the pods"
    if facts.is_cluster_going_down:
        return Decision("stopInPlace", True, "the whole cluster is going down")
    if facts.other_nodes is None and facts.is_only_server:
        alone, reason = True, "the only server can't list the other nodes, so no pod is moved"
    elif facts.other_nodes is not None and not facts.nodes_in_service:
        alone, reason = True, "no other node could take a pod, so none is moved"
    return decide_switch("stopInPlace", config.stop_in_place, alone, reason)
