"""Which pods go on serving until a replacement does, when each leaves its Services, and what becomes of those."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.services import Service
from k3s_shutdownd.plan.facts import Situation
from k3s_shutdownd.plan.infrastructure import Layer
from k3s_shutdownd.plan.pod_plan import Action, HandOver, Stop
from k3s_shutdownd.plan.rules import Case, why_no_hand_over

_ADD_A_PROBE = "give it a readiness probe"


@dataclass(frozen=True)
class Forecast:
    """For a Service that has a ready endpoint here."""

    service: str
    stays_up: bool
    reason: str
    cure: str = ""
    """It is never one that could make two pods share a volume."""

    def __str__(self) -> str:
        return f"{self.reason}. To keep it up, {self.cure}" if self.cure else self.reason


def plan_hand_overs(
    stops: Sequence[Stop], situation: Situation, config: Config
) -> tuple[dict[str, HandOver], list[Forecast]]:
    """The hand-overs are by the pod's uid: those that the rules chose, and those of pods that a sibling relieves."""
    chosen = {stop.pod.uid: stop.hand_over for stop in stops if stop.hand_over}
    forecasts = []
    # A pod that is one Service's only endpoint had best be the one that is kept for the others too.
    for service, own in sorted(_served_here(stops, situation), key=lambda each: (len(each[1]), str(each[0]))):
        keepers = [stop for stop in own if stop.hand_over]
        last = max(own, key=lambda stop: _suitability(stop, chosen))
        if situation.is_served_elsewhere(service):
            forecast = Forecast(str(service), True, "it has a ready endpoint on another node")
        elif keepers:
            forecast = _promise(service, keepers[0], "its replacement is ready")
        elif config.hand_over_timeout and any(_relieves(stop, last, situation) for stop in own):
            keepers, forecast = [last], _promise(service, last, "another of its pods is ready elsewhere")
        else:
            forecast = Forecast(str(service), False, *_why_down(last, Case(last.pod, situation, config)))
        forecasts.append(forecast)
        for stop in keepers:
            so_far = chosen.get(stop.pod.uid, HandOver(is_orphaned=False))
            chosen[stop.pod.uid] = replace(so_far, services=(*so_far.services, str(service)))
    return chosen, sorted(forecasts, key=lambda forecast: forecast.service)


def _served_here(stops: Sequence[Stop], situation: Situation) -> Iterator[tuple[Service, list[Stop]]]:
    by_object = {stop.pod.object_uid: stop for stop in stops if not stop.pod.terminating}
    for service in situation.services:
        if own := [by_object[uid] for uid in sorted(service.ready_pods & by_object.keys())]:
            yield service, own


def _suitability(stop: Stop, chosen: Mapping[str, HandOver]) -> tuple[object, ...]:
    """The last to stop, so that it waits for nothing that comes after it."""
    return _can_wait(stop), stop.pod.uid in chosen, stop.rank, len(stop.earlier), str(stop.pod)


def _can_wait(stop: Stop) -> bool:
    return stop.could_move and stop.pod.hand_over is not False


def _relieves(other: Stop, last: Stop, situation: Situation) -> bool:
    """Whether the replacement of `other` can get ready while `last` still runs."""
    goes_first = other is not last and other.action is Action.EVICT and other.rank <= last.rank
    common = [situation.volumes[claim] for claim in other.pod.claims if goes_first and claim in last.pod.claims]
    return goes_first and _can_wait(last) and not any(volume.attaches_to_one_node for volume in common)


def _promise(service: Service, keeper: Stop, until: str) -> Forecast:
    pod = keeper.pod
    if pod.has_probe:
        return Forecast(str(service), True, f"{pod} serves until {until}")
    if service.has_tcp_port:
        caveat = "with no probe, that one also gets requests before it listens"
        return Forecast(str(service), True, f"{pod} serves until {until} and listens; {caveat}", _ADD_A_PROBE)
    return Forecast(str(service), False, f"nothing shows when a replacement of {pod.workload} serves", _ADD_A_PROBE)


def _why_down(last: Stop, case: Case) -> tuple[str, str]:
    """With the cure, if there is a safe one."""
    workload = last.pod.workload
    if not last.could_move or last.action is Action.STAY:
        return f"{workload} stays here ({last.verdict.reason})", last.advice
    if case.alone:
        return f"{workload} stops before its replacement starts: {case.alone}", ""
    if not last.pod.is_of_a_deployment:
        return f"{workload} is no Deployment, so no second pod of it may start", ""
    return why_no_hand_over(case) or (f"{workload} is evicted before it is replaced", "")


def may_withdraw_early(stop: Stop, situation: Situation) -> bool:
    """While this node's kube-proxy still listens, that cuts it off from the pods here too."""
    services, up = situation.services_of(stop.pod), situation.nodes_up
    if stop.layer not in (Layer.WORKLOAD, Layer.DNS) or (situation.other_nodes is not None and not up):
        return False
    standbys = [service.is_served_on(up) and not service.is_node_local for service in services]
    if stop.has_clients and any(service.is_headless for service in services):
        return False
    if stop.layer is Layer.DNS or stop.has_clients:
        return bool(standbys) and all(standbys)
    return any(standbys) or not standbys


def has_a_stand_in(pod: Pod, situation: Situation) -> bool:
    """Whether some request that it would get could go to another pod."""
    return any(service.ready_pods - {pod.object_uid} for service in situation.services_of(pod))


def announced_only_here(situation: Situation) -> list[Service]:
    """The exclusion label would leave these with no node to announce their address."""
    local = (each for each in situation.services if each.is_announced_locally and each.ready_pods)
    return [service for service in local if not situation.is_served_elsewhere(service)]
