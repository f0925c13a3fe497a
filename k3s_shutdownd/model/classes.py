"""Which pods could move away, which never do, and which stay for the others' sake."""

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


def requested_class(pod: Pod) -> PodClass | None:
    """None also if its annotation names no class."""
    return next((each for each in PodClass if each.value == (pod.requested_class or "").strip().lower()), None)


def is_annotated_to_stay(pod: Pod) -> bool:
    """A class that we can't read may be a misspelt wish to stay, so it counts as one."""
    names_no_class = pod.requested_class is not None and requested_class(pod) is None
    return pod.safe_to_evict is False or requested_class(pod) is PodClass.RESIDENT or names_no_class


def as_infrastructure(pod: Pod, rules: Iterable[Rule], neighbours: Sequence[Pod]) -> tuple[Role, str] | None:
    """Its role, and how we know. The annotation overrules what we would recognise."""
    requested = requested_class(pod)
    if requested is None:
        return recognise(pod, rules, neighbours)
    if requested is PodClass.INFRASTRUCTURE:
        return recognise(pod, rules, neighbours) or (Rule.role, f"annotation {CLASS_ANNOTATION}")
    return None
