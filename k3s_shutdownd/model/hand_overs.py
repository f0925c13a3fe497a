"""Which pods go on serving until a replacement does, and what becomes of each Service."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from k3s_shutdownd.model.config import Config
from k3s_shutdownd.model.methods import Method
from k3s_shutdownd.model.orphans import Objection, objection_to_orphaning
from k3s_shutdownd.model.pods import HAND_OVER_ANNOTATION, TEMPLATE_HASH_LABEL
from k3s_shutdownd.model.services import Service
from k3s_shutdownd.model.situation import Situation
from k3s_shutdownd.model.stops import HandOver, Stop

_ANOTHER_REPLICA = "run a replica on another node"


@dataclass(frozen=True)
class Forecast:
    """For a Service that has a ready endpoint here."""

    service: str
    stays_up: bool
    reason: str
    cure: str = ""

    def __str__(self) -> str:
        return f"{self.reason}. To keep it up, {self.cure}" if self.cure else self.reason


def plan_hand_overs(
    stops: Sequence[Stop], situation: Situation, config: Config
) -> tuple[dict[str, HandOver], list[Forecast]]:
    """The hand-overs are by the pod's uid."""
    # One that an earlier process began must be seen through.
    orphans = (stop.pod for stop in stops if stop.pod.is_orphan and not stop.pod.terminating)
    chosen = {pod.uid: HandOver(True, tuple(map(str, situation.services_of(pod)))) for pod in orphans}
    forecasts = []
    # A pod that is one Service's only endpoint had best be the one that is kept for the others too.
    for service, own in sorted(_served_here(stops, situation), key=lambda each: (len(each[1]), str(each[0]))):
        if situation.is_served_elsewhere(service):
            forecasts.append(Forecast(str(service), True, "it has a ready endpoint on another node"))
            continue
        kept = max(own, key=lambda stop: _suitability(stop, chosen))
        is_orphaned = kept.pod.uid in chosen and chosen[kept.pod.uid].is_orphaned
        is_relieved = not is_orphaned and any(_is_replaced_meanwhile(stop, kept, situation) for stop in own)
        if objection := _objection(kept, service, situation, config, is_relieved=is_relieved):
            forecasts.append(Forecast(str(service), False, objection.reason, objection.cure or _ANOTHER_REPLICA))
            continue
        so_far = chosen.get(kept.pod.uid, HandOver(is_orphaned=not is_relieved))
        chosen[kept.pod.uid] = replace(so_far, services=tuple(dict.fromkeys([*so_far.services, str(service)])))
        forecasts.append(Forecast(str(service), True, _promise(kept, situation, is_relieved=is_relieved)))
    return chosen, sorted(forecasts, key=lambda forecast: forecast.service)


def _served_here(stops: Sequence[Stop], situation: Situation) -> Iterator[tuple[Service, list[Stop]]]:
    by_object = {stop.pod.object_uid: stop for stop in stops if not stop.pod.terminating}
    for service in situation.services:
        if own := [by_object[uid] for uid in sorted(service.ready_pods & by_object.keys())]:
            yield service, own


def _suitability(stop: Stop, chosen: Mapping[str, HandOver]) -> tuple[object, ...]:
    """The last to stop, so that it waits for nothing that comes after it."""
    is_willing = stop.could_move and stop.pod.may_hand_over
    return is_willing, stop.pod.uid in chosen, stop.rank, len(stop.earlier), str(stop.pod)


def _is_replaced_meanwhile(other: Stop, kept: Stop, situation: Situation) -> bool:
    common = [situation.volumes.get(claim) for claim in other.pod.claims if claim in kept.pod.claims]
    goes_first = other is not kept and other.method is Method.EVICT and other.rank <= kept.rank
    return goes_first and other.could_move and all(volume and volume.is_shared for volume in common)


def _objection(
    kept: Stop, service: Service, situation: Situation, config: Config, *, is_relieved: bool
) -> Objection | None:
    if not kept.could_move:
        return Objection(f"{kept.pod.workload} stays here ({kept.verdict.reason})")
    if not config.hand_over_timeout:
        return Objection("handOverTimeout is 0s", "raise that")
    if not kept.pod.may_hand_over:
        return Objection(f'{kept.pod.workload} is annotated {HAND_OVER_ANNOTATION}: "false"', "remove that")
    if is_relieved or kept.pod.is_orphan:
        return None
    if objection := objection_to_orphaning(kept.pod, situation.volumes, situation.rollouts.get(kept.pod.workload)):
        return objection
    if TEMPLATE_HASH_LABEL in service.selector:
        return Objection(f"it selects on {TEMPLATE_HASH_LABEL}, which a hand-over removes", "select on other labels")
    if not situation.can_orphan:
        return Objection("no server's daemon offers hand-overs", "install k3s-shutdownd on a server")
    return None


def _promise(kept: Stop, situation: Situation, *, is_relieved: bool) -> str:
    if is_relieved:
        return f"{kept.pod} serves until another of its pods is ready elsewhere"
    proviso = "" if kept.pod.workload in situation.rollouts else ", if its Deployment allows a surge"
    return f"{kept.pod} serves until its replacement is ready{proviso}"
