"""This works out what a plan means for the people who use the workloads: what will be down, and why."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.pod_plan import Action, PodClass, PodPlan
from k3s_shutdownd.plan.traffic import ServiceImpact

API_IS_DOWN = "the API will be down during this reboot"


@dataclass(frozen=True)
class Downtime:
    name: str
    reason: str
    lasts_until_boot: bool
    """If it doesn't, it ends once the pod has moved."""


def downtimes(pod_plans: Iterable[PodPlan], impacts: Sequence[ServiceImpact], facts: Facts) -> list[Downtime]:
    by_service = {impact.service: impact for impact in impacts}

    def find() -> Iterator[Downtime]:
        for planned in (each for each in pod_plans if each.pod.containers and not each.pod.terminating):
            own = [by_service[name] for name in map(str, facts.services_of(planned.pod)) if name in by_service]
            lost = [impact for impact in own if not impact.stays_up]
            if is_kept_here(planned) or lost or not (own or _goes_unnoticed(planned, facts)):
                reason = _why_it_stops_first(planned, lost) if planned.moves else why_it_stays(planned, facts)
                yield Downtime(name_of(planned.pod, facts), reason, not planned.moves)

    return list(dict.fromkeys(find()))


def is_kept_here(planned: PodPlan) -> bool:
    """Its owner would expect it to move, and it doesn't."""
    return planned.classification.pod_class is PodClass.MOVABLE and not (planned.pod.terminating or planned.moves)


def why_it_stays(planned: PodPlan, facts: Facts) -> str:
    is_covered = facts.is_covered_elsewhere(planned.pod)
    return planned.classification.reason + (". Its Service stays up" if is_covered else "")


def name_of(pod: Pod, facts: Facts) -> str:
    """A Deployment's only replica goes by the Deployment's name. Of any other pod, we can speak only of the pod."""
    return pod.workload if pod.is_of_a_deployment and not _has_siblings(pod, facts) else str(pod)


def _has_siblings(pod: Pod, facts: Facts) -> bool:
    rollout = facts.rollout_of(pod)
    return facts.has_a_ready_twin(pod) or bool(rollout and rollout.has_several_replicas)


def _goes_unnoticed(planned: PodPlan, facts: Facts) -> bool:
    """With no Service to go by, a pod isn't missed if it serves only this node, or if another does its work."""
    pod = planned.pod
    is_covered = planned.hand_over is not None or (planned.moves and _has_siblings(pod, facts))
    return pod.controller == "DaemonSet" or pod.static or is_covered


def _why_it_stops_first(planned: PodPlan, lost: Sequence[ServiceImpact]) -> str:
    if planned.action is Action.STOP_THEN_REPLACE:
        return planned.classification.reason
    return lost[0].reason if lost else "no replacement is started first"
