"""This module decides which pods serve until they are replaced, when each leaves its Services, and which stay up."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.services import Service
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.infrastructure import Layer, is_cluster_dns, is_service_lb
from k3s_shutdownd.plan.pod_plan import Action, HandOver, PodPlan, ServiceExit
from k3s_shutdownd.plan.rules import Case, why_no_hand_over

_ADD_A_PROBE = "give it a readiness probe"


@dataclass(frozen=True)
class ServiceImpact:
    """This says what becomes of a Service that has a ready endpoint here."""

    service: str
    stays_up: bool
    reason: str
    fix: str = ""
    """It is never one that could make two pods share a volume."""
    keeper: str | None = None
    """The pod here with this uid keeps it up until another serves."""

    def __str__(self) -> str:
        return f"{self.reason}. Fix: {self.fix}" if self.fix else self.reason


def plan_hand_overs(
    pod_plans: Sequence[PodPlan], facts: Facts, config: Config
) -> tuple[dict[str, HandOver], list[ServiceImpact]]:
    """The hand-overs are by the pod's uid: those that the rules chose, and those of pods that a sibling relieves."""
    chosen = {planned.pod.uid: planned.hand_over for planned in pod_plans if planned.hand_over}
    service_impacts = []
    # A pod that is one Service's only endpoint had best be the one that is kept for the others too.
    for service, own in sorted(_served_here(pod_plans, facts), key=lambda each: (len(each[1]), str(each[0]))):
        keepers = [planned for planned in own if planned.hand_over]
        last = max(own, key=lambda planned: _suitability(planned, chosen))
        if facts.is_served_elsewhere(service):
            impact = ServiceImpact(str(service), True, "it has a ready endpoint on another node")
        elif keepers:
            impact = _promise(service, keepers[0], "its replacement is ready")
        elif config.hand_over_timeout and any(_relieves(planned, last, facts) for planned in own):
            keepers, impact = [last], _promise(service, last, "another of its pods is ready elsewhere")
        else:
            impact = ServiceImpact(str(service), False, *_why_down(last, Case(last.pod, facts, config)))
        service_impacts.append(impact)
        for planned in keepers:
            so_far = chosen.get(planned.pod.uid, HandOver(is_orphaned=False))
            chosen[planned.pod.uid] = replace(so_far, services=(*so_far.services, str(service)))
    return chosen, sorted(service_impacts, key=lambda impact: impact.service)


def given_its_time(impact: ServiceImpact, keeper: PodPlan, wait: float, config: Config) -> ServiceImpact:
    """A wait that the deadline has cut below one period of a default readiness probe promises nothing."""
    if round(wait) >= round(config.hand_over_timeout):
        return impact
    if wait >= timeouts.KUBELET_CYCLE:
        return replace(impact, reason=f"{impact.reason}, for {wait:.0f} s at most")
    reason = f"the deadline lets {keeper.pod} wait only {wait:.0f} s for a replacement"
    return ServiceImpact(impact.service, False, reason, "give the shutdown more time, or the pods less grace")


def why_traffic_stays(facts: Facts) -> str | None:
    """Says why there is no use in steering traffic away from this node."""
    if facts.is_cluster_going_down:
        return "the whole cluster is going down"
    if not (facts.api_answers and facts.is_cordoned):
        return "the node isn't cordoned"
    return None if facts.nodes_up else "no other node is known to be up"


def waits_for_traffic(facts: Facts, config: Config) -> bool:
    has_services = any(service.selector for service in facts.services)
    return has_services and config.hand_over_timeout > 0 and not why_traffic_stays(facts)


def service_exit(planned: PodPlan, facts: Facts) -> ServiceExit:
    is_infrastructure = planned.layer is not Layer.WORKLOAD
    # When every node is going, there is no better place for the traffic, and it may be someone's last write.
    if facts.is_cluster_going_down:
        return ServiceExit.BEFORE_ITS_SIGNAL if is_infrastructure else ServiceExit.LAST
    # Its clients here may need its name until they have stopped.
    moments = ServiceExit.BEFORE_ITS_SIGNAL if is_infrastructure or planned.has_clients else ServiceExit.AFTER_K3S_STOPS
    # A proxy that goes on listening would also cut it off from the pods here that have yet to connect.
    if not (facts.proxy_stops_with_k3s or is_dispensable(planned.pod, facts)):
        moments = ServiceExit.LAST
    # ServiceLB goes by nothing else. The pod forwards all the same, to clients that are slow to hear of it.
    if is_service_lb(planned.pod) and not why_traffic_stays(facts):
        moments |= ServiceExit.AT_THE_CORDON
    if planned.is_evicted and planned.action.moves:
        moments |= ServiceExit.BEFORE_ITS_EVICTION
    # The controllers that pass it on to the other nodes stop with k3s here.
    if facts.leads_controllers and _may_leave_early(planned, facts):
        moments |= ServiceExit.BEFORE_K3S_STOPS
    return moments


@dataclass(frozen=True)
class AwaitedService:
    """k3s stays up until the replacements of its evicted pods are among its endpoints."""

    name: str
    moved: Sequence[Pod]
    wanted: int
    """The Service then has this many ready pods on other nodes."""


def awaited_services(pod_plans: Sequence[PodPlan], facts: Facts) -> Iterator[AwaitedService]:
    """Either the cluster needs our controllers to hear of them, or the pods that stay need our kube-proxy to."""
    moved = [planned.pod for planned in facts.evicted.values() if planned.could_move]
    has_pods_left = any(planned.pod.containers and not planned.is_evicted for planned in pod_plans)
    for service in facts.services_at_start:
        ready = service.ready_pods
        own = [pod for pod in moved if pod.object_uid in ready]
        if own and facts.leads_controllers:
            yield AwaitedService(str(service), own, ready_elsewhere(service, facts) + len(own))
        elif own and has_pods_left and is_cluster_dns(own[0]):
            yield AwaitedService(str(service), own, 1)


def ready_elsewhere(service: Service, facts: Facts) -> int:
    return len({each.pod for each in service.endpoints if each.ready and each.node in facts.nodes_in_service})


def _served_here(pod_plans: Sequence[PodPlan], facts: Facts) -> Iterator[tuple[Service, list[PodPlan]]]:
    by_object = {planned.pod.object_uid: planned for planned in pod_plans if not planned.pod.terminating}
    for service in facts.services:
        if own := [by_object[uid] for uid in sorted(service.ready_pods & by_object.keys())]:
            yield service, own


def _suitability(planned: PodPlan, chosen: Mapping[str, HandOver]) -> tuple[object, ...]:
    """The best keeper is the last to stop, so that it waits for nothing that comes after it."""
    return _can_wait(planned), planned.pod.uid in chosen, planned.rank, len(planned.earlier), str(planned.pod)


def _can_wait(planned: PodPlan) -> bool:
    return planned.could_move and planned.pod.hand_over is not False


def _relieves(other: PodPlan, last: PodPlan, facts: Facts) -> bool:
    """Says whether the replacement of `other` can get ready while `last` still runs."""
    goes_first = other is not last and other.action is Action.EVICT and other.rank <= last.rank
    common = [facts.volumes[claim] for claim in other.pod.claims if goes_first and claim in last.pod.claims]
    return goes_first and _can_wait(last) and not any(volume.attaches_to_one_node for volume in common)


def _promise(service: Service, keeper: PodPlan, until: str) -> ServiceImpact:
    pod = keeper.pod
    if pod.has_probe:
        return ServiceImpact(str(service), True, f"{pod} serves until {until}", keeper=pod.uid)
    if service.has_tcp_port:
        caveat = "with no probe, that one also gets requests before it listens"
        return ServiceImpact(
            str(service), True, f"{pod} serves until {until} and listens; {caveat}", _ADD_A_PROBE, pod.uid
        )
    return ServiceImpact(
        str(service), False, f"nothing shows when a replacement of {pod.workload} serves", _ADD_A_PROBE
    )


def _why_down(last: PodPlan, case: Case) -> tuple[str, str]:
    """Returns the reason, and the fix if there is a safe one."""
    workload = last.pod.workload
    if not last.could_move or last.action is Action.STAY:
        return f"{workload} stays here: {last.classification.reason}", last.advice
    if case.alone:
        return f"{workload} {case.alone.removeprefix('it ')}", ""
    if not last.pod.is_of_a_deployment:
        return f"{workload} isn't a Deployment, so its replacement can't start first", ""
    return why_no_hand_over(case) or (f"{workload} is evicted before it is replaced", "")


def _may_leave_early(planned: PodPlan, facts: Facts) -> bool:
    """While this node's kube-proxy still listens, that cuts it off from the pods here too."""
    services, up = facts.services_of(planned.pod), facts.nodes_up
    if planned.layer not in (Layer.WORKLOAD, Layer.DNS) or (facts.other_nodes is not None and not up):
        return False
    standbys = _standbys(planned.pod, facts)
    if planned.has_clients and any(service.is_headless for service in services):
        return False
    if planned.layer is Layer.DNS or planned.has_clients:
        return bool(standbys) and all(standbys)
    return any(standbys) or not standbys


def _standbys(pod: Pod, facts: Facts) -> list[bool]:
    """Says, for each of its Services, whether a client here would be led to another node instead."""
    return [each.is_served_on(facts.nodes_up) and not each.is_node_local for each in facts.services_of(pod)]


def is_dispensable(pod: Pod, facts: Facts) -> bool:
    """Says whether another node would take every request that it gets through a Service."""
    return all(_standbys(pod, facts))


def has_a_stand_in(pod: Pod, facts: Facts) -> bool:
    """Says whether some request that it would get could go to another pod."""
    return any(service.ready_pods - {pod.object_uid} for service in facts.services_of(pod))


def announced_only_here(facts: Facts) -> list[Service]:
    """The exclusion label would leave these with no node to announce their address."""
    local = (each for each in facts.services if each.is_announced_locally and each.ready_pods)
    return [service for service in local if not facts.is_served_elsewhere(service)]
