"""The plan holds every decision of a shutdown. The shutdown only carries it out, and `plan` only shows it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.pods import LOWEST_PRIORITY, Pod
from k3s_shutdownd.plan.budgets import budget_checks, outage_wait, overdrawn
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.infrastructure import Layer, layer_of
from k3s_shutdownd.plan.longhorn import mark_budgets_held_by_us, move_shares, users_of_shares
from k3s_shutdownd.plan.not_ready import Decision, decide_switch, defer_not_ready
from k3s_shutdownd.plan.order import (
    Graph,
    clients_of,
    dependants_of,
    idle_annotations,
    keep_for_clients,
    order_peers,
    put_last,
)
from k3s_shutdownd.plan.pod_plan import Action, BudgetCheck, HandOver, PodClass, PodPlan
from k3s_shutdownd.plan.rules import Case, advice_for, decide, needs_api, webhook_that_depends_on
from k3s_shutdownd.plan.tiers import PodSeconds, Slot, order, seconds_of_pods, worst_case
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.plan.traffic import (
    AwaitedService,
    ServiceImpact,
    announced_only_here,
    awaited_services,
    given_its_time,
    plan_hand_overs,
    service_exit,
    waits_for_traffic,
    why_traffic_stays,
)


@dataclass(frozen=True)
class Plan:
    facts: Facts
    timetable: Timetable
    pod_plans: Mapping[str, PodPlan]
    """The keys are the pods' uids."""
    obstacle: str | None
    """This says why no pod is evicted."""
    stop_in_place: Decision
    defer_not_ready: Decision
    caveats: Sequence[str]
    _impacts: Sequence[ServiceImpact]

    def __getitem__(self, pod: Pod) -> PodPlan:
        """Returns the pod's plan, with the pod as it is now."""
        return replace(self.pod_plans[pod.uid], pod=pod)

    @property
    def why_traffic_stays(self) -> str | None:
        return why_traffic_stays(self.facts)

    @cached_property
    def waits_for_traffic(self) -> bool:
        return waits_for_traffic(self.facts, self.timetable.config)

    @cached_property
    def leaves_load_balancers(self) -> bool:
        """Says whether the node leaves them now.

        Otherwise it does once its Services are announced elsewhere, or as k3s stops.
        """
        return not announced_only_here(self.facts)

    @property
    def deletes_before_k3s_stops(self) -> bool:
        """Afterwards there is no API, or that can't reach a webhook here which guards the deletions."""
        return self.facts.is_only_server or self.facts.has_tunnel

    @property
    def awaits_other_cordons(self) -> bool:
        """An agent that can't cordon itself would be given pods when the servers are back."""
        return self.facts.is_server and self.facts.is_cluster_going_down

    @cached_property
    def awaited_services(self) -> list[AwaitedService]:
        return list(awaited_services(list(self.pod_plans.values()), self.facts)) if self.waits_for_traffic else []

    @cached_property
    def outage_wait(self) -> float:
        return outage_wait(list(self.pod_plans.values()), self.facts, self.timetable.config)

    @cached_property
    def slots(self) -> list[Slot]:
        """Returns the tiers' places in time, if every pod uses up its grace."""
        return worst_case(order(each for each in self.pod_plans.values() if each.pod.containers), self.timetable)

    @cached_property
    def seconds(self) -> dict[str, PodSeconds]:
        """Returns each pod's seconds by its uid, in the order in which the pods go.

        A pod that has gone or finished has none.
        """
        idle = [each for each in self.pod_plans.values() if not (each.pod.containers or each.pod.is_a_remnant)]
        running = seconds_of_pods(self.slots, self.facts, self.timetable)
        return {**{each.pod.uid: PodSeconds(0, each.grace) for each in idle}, **running}

    @cached_property
    def service_impacts(self) -> list[ServiceImpact]:
        def in_time(impact: ServiceImpact) -> ServiceImpact:
            if impact.keeper is None or not self.pod_plans[impact.keeper].pod.containers:
                return impact
            keeper, wait = self.pod_plans[impact.keeper], self.seconds[impact.keeper].hand_over_wait
            return given_its_time(impact, keeper, wait, self.timetable.config)

        return list(map(in_time, self._impacts))


def make_plan(pods: Iterable[Pod], facts: Facts, config: Config) -> Plan:
    pods, obstacle = sorted(pods, key=str), why_no_evictions(facts)
    if not config.order_by_connections:
        facts = replace(facts, connections=replace(facts.connections, pairs=frozenset(), needs=frozenset()))
    clients, dependants = clients_of(pods, facts), dependants_of(pods, facts)

    # First we decide what becomes of each pod: on its own, for the others' sake, and as far as evictions can be had.
    pod_plans = {pod.uid: _unless_kept(_by_the_rules(Case(pod, facts, config, pods)), facts) for pod in pods}
    pod_plans = keep_for_clients(pod_plans, dependants)
    pod_plans = {uid: _unless_obstructed(planned, obstacle, facts) for uid, planned in pod_plans.items()}

    # Then we put the pods in order.
    pod_plans, users = put_last(pod_plans, clients, dependants, facts), users_of_shares(pods, facts)
    pod_plans = move_shares(pod_plans, users, facts, config, may_evict=obstacle is None)
    clients |= {uid: own | clients.get(uid, set()) for uid, own in users.items()}
    pod_plans, clients_before = order_peers(pod_plans, clients, facts)

    # Then we work out what each waits for before it stops.
    hand_overs, impacts = plan_hand_overs(list(pod_plans.values()), facts, config)
    pod_plans = {uid: replace(planned, hand_over=hand_overs.get(uid)) for uid, planned in pod_plans.items()}
    pod_plans = _with_dependencies(pod_plans, clients_before, facts)
    budgets = budget_checks(list(pod_plans.values()), facts)
    pod_plans = {uid: _with_its_waits(planned, budgets[uid], facts, config) for uid, planned in pod_plans.items()}

    # Last, we mark the PDBs whose answer to a dry run would mislead.
    pod_plans = mark_budgets_held_by_us(pod_plans, facts)
    excess = overdrawn(list(pod_plans.values()), facts)
    pod_plans |= {uid: replace(pod_plans[uid], overdraws=refusal) for uid, refusal in excess.items()}

    return Plan(
        facts,
        facts.timetable or Timetable(config),
        pod_plans,
        obstacle,
        stop_in_place(config, facts),
        defer_not_ready(config, list(pod_plans.values()), facts),
        list(idle_annotations(pods, facts, clients_before)),
        impacts,
    )


def why_no_evictions(facts: Facts) -> str | None:
    is_late = facts.timetable is not None and facts.now >= facts.timetable.last_eviction()
    causes = (
        (facts.obstacle, facts.obstacle),
        (not facts.kubelet_runs, "k3s isn't running, so kubelet would stop nothing"),
        (not facts.api_answers, "the API is out of reach"),
        (not facts.is_cordoned, "the node isn't cordoned, so the pods could come straight back"),
        (is_late, "the time is too short for evictions"),
        (not facts.runtime_lists_all, "the runtime doesn't say what runs"),
    )
    return next((reason for applies, reason in causes if applies), None)


def stop_in_place(config: Config, facts: Facts) -> Decision:
    alone, reason = False, "another node may take the pods"
    if facts.is_cluster_going_down:
        return Decision("stopInPlace", True, "the whole cluster is going down")
    if facts.other_nodes is None and facts.is_only_server:
        alone, reason = True, "the only server can't list the other nodes, so no pod is moved"
    elif facts.other_nodes is not None and not facts.nodes_in_service:
        alone, reason = True, "no other node could take a pod, so none is moved"
    return decide_switch("stopInPlace", config.stop_in_place, alone, reason)


def _by_the_rules(case: Case) -> PodPlan:
    pod, config = case.pod, case.config
    if evicted := case.facts.evicted.get(pod.uid):
        return replace(evicted, pod=pod)
    action, classification = decide(case)
    priority = LOWEST_PRIORITY if classification.stops_with_the_api else pod.priority
    group = config.group_of(priority)
    is_infrastructure = classification.pod_class is PodClass.INFRASTRUCTURE
    # One that has begun must be seen through, whatever has changed since.
    is_handed_over = action is Action.HAND_OVER or (case.facts.is_handed_over(pod) and not pod.terminating)
    return PodPlan(
        pod,
        classification,
        action,
        group,
        priority=group.priority if config.priority_groups else priority,
        layer=layer_of(pod, classification.role) if is_infrastructure else Layer.WORKLOAD,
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
    if webhook := webhook_that_depends_on(pod, facts, even_if_optional=planned.action is Action.REPLACE_AT_BOOT):
        guess = "may be" if facts.webhooks is None or not facts.are_services_known else "is"
        return planned.staying(f"the last backend of {webhook}, which {guess} an admission webhook")
    return planned


def _unless_obstructed(planned: PodPlan, obstacle: str | None, facts: Facts) -> PodPlan:
    """A pod that stops in place and is deleted afterwards needs no eviction, but it does need the cordon."""
    needs_nothing = planned.pod.terminating or (planned.action is Action.STOP_THEN_REPLACE and facts.is_cordoned)
    if obstacle is None or needs_nothing:
        return planned
    return _called_off(planned, planned.classification.reason if planned.action is Action.STAY else obstacle, facts)


def _called_off(planned: PodPlan, reason: str, facts: Facts) -> PodPlan:
    """Nothing more is begun for the pod, but a hand-over that has begun goes on."""
    planned = planned.staying(reason)
    return planned if facts.is_handed_over(planned.pod) else replace(planned, could_move=False, hand_over=None)


def _with_dependencies(pod_plans: Mapping[str, PodPlan], clients_before: Graph, facts: Facts) -> dict[str, PodPlan]:
    def stays_up(planned: PodPlan) -> bool:
        is_handed_over = planned.hand_over is not None and bool(facts.services_of(planned.pod))
        return is_handed_over or facts.is_covered_elsewhere(planned.pod)

    going_down = {uid for uid, clients in clients_before.items() if clients and not stays_up(pod_plans[uid])}
    with_dependencies = {client for clients in clients_before.values() for client in clients}
    losing_one = {client for uid in going_down for client in clients_before[uid]}
    return {
        uid: replace(
            planned,
            has_clients=bool(clients_before.get(uid)),
            has_dependencies=uid in with_dependencies,
            dependencies_stay_up=uid not in losing_one,
        )
        for uid, planned in pod_plans.items()
    }


def _with_its_waits(planned: PodPlan, budget: BudgetCheck, facts: Facts, config: Config) -> PodPlan:
    is_ordered = planned.holds_data or (planned.layer is Layer.WORKLOAD and config.order_by_connections)
    losses = {
        "it doesn't move to another node": planned.could_move and planned.action is Action.STAY and not planned.moves,
        "it stops without the API": needs_api(planned.pod, facts),
    }
    return replace(
        planned,
        budget=budget,
        leaves_services=service_exit(planned, facts),
        may_finish=planned.pod.runs_to_completion and config.job_completion_timeout > 0,
        outlives_remote_clients=is_ordered and facts.is_cluster_going_down and facts.other_nodes != [],
        gives_up=[loss for loss, applies in losses.items() if applies and not planned.is_evicted],
    )
