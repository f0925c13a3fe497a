"""Whose disruption budgets count, and what a refusal means."""

from collections.abc import Mapping

from k3s_shutdownd.core.config import InfrastructureRule, Role
from k3s_shutdownd.core.errors import ApiError, DisruptionBudgetError
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.infrastructure import Layer
from k3s_shutdownd.plan.pod_plan import PodPlan

_YIELD_ONLY_TO_A_DRAIN = (
    InfrastructureRule("Longhorn", labels=(("longhorn.io/component", "instance-manager"),)),
    InfrastructureRule("Longhorn", labels=(("longhorn.io/component", "share-manager"),)),
    InfrastructureRule("CloudNativePG", labels=(("cnpg.io/instanceRole", "primary"),)),
    InfrastructureRule("CloudNativePG", labels=(("cnpg.io/podRole", "instance"), ("role", "primary"))),
    InfrastructureRule("KubeVirt", labels=(("kubevirt.io", "virt-launcher"),)),
    InfrastructureRule("Strimzi", labels=(("strimzi.io/kind", "Kafka"),)),
)


def is_budgeted(pod: Pod) -> bool:
    """Whether `kubectl drain` would ask for it."""
    is_leaving = pod.terminating or pod.finished
    return pod.object_uid is not None and not (is_leaving or pod.static or pod.controller == "DaemonSet")


def budgets_can_be_met(facts: Facts) -> bool:
    is_only_node = facts.is_only_server if facts.other_nodes is None else not facts.other_nodes
    return not (is_only_node or facts.is_cluster_going_down)


def refused_by_budget(refusals: Mapping[str, ApiError]) -> frozenset[str]:
    """`refusals` are those of dry-run evictions, by the pod's uid."""
    return frozenset(uid for uid, refusal in refusals.items() if isinstance(refusal, DisruptionBudgetError))


def holds_data(planned: PodPlan) -> bool:
    """Its budget may be saying that this node has the last healthy copy of something."""
    return planned.layer is not Layer.WORKLOAD and planned.classification.role in (Role.STORAGE, Role.FILE_SERVER)


def who_waits_for_a_drain(pod: Pod, refusal: ApiError) -> str | None:
    """Until the drain has begun, these refuse in any case, and in the same words as when they mean it."""
    known = next((rule.name for rule in _YIELD_ONLY_TO_A_DRAIN if rule.matches(pod)), None)
    says_not_yet = refusal.is_by_webhook and isinstance(refusal, DisruptionBudgetError)
    return known or ("an admission webhook" if says_not_yet else None)


def is_met_by_hand_over(planned: PodPlan, refusal: ApiError) -> bool:
    lacks_one_pod = isinstance(refusal, DisruptionBudgetError) and refusal.pods_short == 1
    return lacks_one_pod and bool(planned.hand_over and planned.hand_over.is_orphaned)
