"""Which pods could move away, which never can, and which stay for the others' sake."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

from k3s_shutdownd.model.infrastructure import Role, Rule, recognise
from k3s_shutdownd.model.pods import CLASS_ANNOTATION, Pod


class PodClass(str, Enum):
    MOVABLE = "movable"
    RESIDENT = "resident"
    INFRASTRUCTURE = "infrastructure"


@dataclass(frozen=True)
class Verdict:
    pod_class: PodClass
    reason: str
    role: Role | None = None


def classify(pod: Pod, rules: Iterable[Rule] = (), neighbours: Sequence[Pod] = ()) -> Verdict:
    observed = _observe(pod, rules, neighbours)
    if pod.requested_class in (None, observed.pod_class.value):
        return observed
    try:
        requested = PodClass(pod.requested_class)
    except ValueError:
        return Verdict(observed.pod_class, f"{observed.reason}; {CLASS_ANNOTATION} names no class", observed.role)
    if requested is PodClass.MOVABLE and (pod.static or pod.object_uid is None):
        return Verdict(PodClass.RESIDENT, "annotated as movable, but there is nothing to evict")
    role = Rule.role if requested is PodClass.INFRASTRUCTURE else None
    return Verdict(requested, f"annotation {CLASS_ANNOTATION}", role)


def _observe(pod: Pod, rules: Iterable[Rule], neighbours: Sequence[Pod]) -> Verdict:
    if recognised := recognise(pod, rules, neighbours):
        role, reason = recognised
        return Verdict(PodClass.INFRASTRUCTURE, reason, role)
    if pod.terminating:
        return Verdict(PodClass.MOVABLE, "already terminating")
    for applies, reason in (
        (pod.static, "static pod"),
        (pod.object_uid is None, "unknown to the API"),
        (pod.controller is None, "no controller would replace it"),
        (pod.controller == "DaemonSet", "owned by a DaemonSet"),
        (pod.names_node, "its template names this node"),
        (pod.tolerates_cordon, "tolerates the cordon"),
    ):
        if applies:
            return Verdict(PodClass.RESIDENT, reason)
    return Verdict(PodClass.MOVABLE, f"owned by a {pod.controller}")
