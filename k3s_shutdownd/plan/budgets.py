"""This module decides whose PodDisruptionBudgets count, and what a refusal means."""

from collections import Counter
from collections.abc import Mapping, Sequence

from k3s_shutdownd.core.config import Config, InfrastructureRule
from k3s_shutdownd.core.errors import ApiError, DisruptionBudgetError
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.text import counted
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.infrastructure import Layer
from k3s_shutdownd.plan.pod_plan import BudgetCheck, PodClass, PodPlan
from k3s_shutdownd.plan.rules import requested_class

SWITCHING_OVER = "no other instance has become the primary yet"
_PODS_NAMED = 3
_YIELD_ONLY_TO_A_DRAIN = (
    InfrastructureRule("Longhorn", labels=(("longhorn.io/component", "instance-manager"),)),
    InfrastructureRule("Longhorn", labels=(("longhorn.io/component", "share-manager"),)),
    InfrastructureRule("CloudNativePG", labels=(("cnpg.io/instanceRole", "primary"),)),
    InfrastructureRule("CloudNativePG", labels=(("cnpg.io/podRole", "instance"), ("role", "primary"))),
    InfrastructureRule("KubeVirt", labels=(("kubevirt.io", "virt-launcher"),)),
    InfrastructureRule("Strimzi", labels=(("strimzi.io/kind", "Kafka"),)),
)


def is_budgeted(pod: Pod) -> bool:
    """Says whether `kubectl drain` would ask the pod's PDB, or its annotation has us evict it all the same."""
    is_leaving = pod.terminating or pod.finished
    is_left_alone = pod.controller == "DaemonSet" and requested_class(pod) is not PodClass.MOVABLE
    return pod.object_uid is not None and not (is_leaving or pod.static or is_left_alone)


def budgets_can_be_met(facts: Facts) -> bool:
    is_only_node = facts.is_only_server if facts.other_nodes is None else not facts.other_nodes
    return not (is_only_node or facts.is_cluster_going_down)


def refused_by_budget(refusals: Mapping[str, ApiError]) -> frozenset[str]:
    """`refusals` are those of dry-run evictions, by the pod's uid."""
    return frozenset(uid for uid, refusal in refusals.items() if isinstance(refusal, DisruptionBudgetError))


def budget_checks(pod_plans: Sequence[PodPlan], facts: Facts) -> dict[str, BudgetCheck]:
    """Says how each pod's PDB is asked, by the pod's uid.

    Every PDB that could be met is asked, however its pod stops.
    """
    staying = (each for each in pod_plans if each.layer is Layer.WORKLOAD and not each.is_evicted)
    has_storage_users = any(each.pod.containers and each.pod.has_external_volumes for each in staying)

    def check_of(planned: PodPlan) -> BudgetCheck:
        if not (is_budgeted(planned.pod) and budgets_can_be_met(facts)):
            return BudgetCheck.NONE
        if planned.is_evicted:
            return BudgetCheck.BY_EVICTION
        can_wait = planned.holds_data and has_storage_users and not facts.is_only_server
        return BudgetCheck.AFTER_ITS_CLIENTS if can_wait else BudgetCheck.BEFORE_K3S_STOPS

    return {planned.pod.uid: check_of(planned) for planned in pod_plans}


def overdrawn(pod_plans: Sequence[PodPlan], facts: Facts) -> dict[str, str]:
    """Returns what the PDB would say of each pod that is one too many for it, by that pod's uid."""
    found: dict[str, str] = {}
    together = _down_together(pod_plans, facts)
    for budget in facts.budgets or ():
        own = list(filter(budget.selects, together))
        limit = f"{budget.namespace}/{budget.name} lets {counted(budget.allowed, 'pod')} go"
        found |= {pod.uid: f"{limit}, and {len(own)} would stop together" for pod in own[max(1, budget.allowed) :]}
    return found


def why_budgets_may_be_overdrawn(pod_plans: Sequence[PodPlan], facts: Facts) -> str | None:
    """Only a server may read how many pods a PDB lets go."""
    counts = Counter(pod.workload for pod in _down_together(pod_plans, facts))
    several = sorted(workload for workload, count in counts.items() if count > 1)
    if facts.budgets is not None or not several:
        return None
    return f"several pods of {several[0]} would stop together, and no server's daemon says whether a PDB allows that"


def _down_together(pod_plans: Sequence[PodPlan], facts: Facts) -> list[Pod]:
    """Returns the healthy pods that stop before anything has replaced them."""

    def counts(planned: PodPlan) -> bool:
        is_replaced_first = planned.hand_over and planned.hand_over.is_orphaned
        # Once a hand-over has begun, its replacement is in the PDB's count, so the old pod must be in ours.
        is_made_up_for = is_replaced_first and not facts.is_handed_over(planned.pod)
        return not ((planned.is_evicted and planned.action.moves) or is_made_up_for)

    asked = (each for each in pod_plans if each.budget is not BudgetCheck.NONE and each.pod.containers)
    return [planned.pod for planned in asked if planned.pod.ready and counts(planned)]


def explain_refusal(pod: Pod, refusal: ApiError, namespace: Sequence[Pod]) -> str:
    """Adds the pods of its workload that the PDB is short of."""
    broken = [each for each in namespace if each.workload == pod.workload and each.trouble and not each.terminating]
    sentences = [str(refusal).rstrip("."), *(each.unreadiness for each in broken[:_PODS_NAMED] if not each.finished)]
    if any(each.uid == pod.uid for each in broken):
        sentences.append("unhealthyPodEvictionPolicy: AlwaysAllow in the PDB would let a pod go that is never ready")
    return "; ".join(sentences)


def budget_may_change_the_action(pod: Pod, facts: Facts) -> bool:
    """Only these pods' PDBs are asked as the facts are gathered, since each question costs a shutdown a request."""
    if not (is_budgeted(pod) and budgets_can_be_met(facts)):
        return False
    could_be_spared = facts.can_orphan and pod.is_of_a_deployment and facts.has_a_ready_twin(pod)
    return could_be_spared or not pod.containers


def outage_wait(pod_plans: Sequence[PodPlan], facts: Facts, config: Config) -> float:
    """Returns for how long the evictions wait for an API or a kubelet that has gone away.

    Stopping in place costs little, unless a hand-over is under way, or it would take down together what a PDB
    lets go only one by one.
    """
    due = [each for each in pod_plans if each.is_evicted and not each.pod.terminating]
    asked = [each.pod for each in due if each.budget is BudgetCheck.BY_EVICTION]
    siblings = Counter(each.pod.workload for each in pod_plans if each.pod.containers)
    held = facts.held_by_budget | facts.refused_by_budget
    is_worth_it = any(each.hand_over for each in due) or any(p.uid in held or siblings[p.workload] > 1 for p in asked)
    return config.disruption_budget_timeout if is_worth_it else 0


def who_waits_for_a_drain(pod: Pod, refusal: ApiError) -> str | None:
    """Until the drain has begun, these refuse in any case, and in the same words as when they mean it."""
    known = next((rule.name for rule in _YIELD_ONLY_TO_A_DRAIN if rule.matches(pod)), None)
    says_not_yet = refusal.is_by_webhook and isinstance(refusal, DisruptionBudgetError)
    return known or ("an admission webhook" if says_not_yet else None)


def is_switching_over(pod: Pod) -> bool:
    """CloudNativePG takes its old primary out of the PDB as a switchover begins, and says so until that ends."""
    return pod.labels.get("cnpg.io/instanceRole") == "unhealthy"


def is_met_by_hand_over(planned: PodPlan, refusal: ApiError) -> bool:
    lacks_one_pod = isinstance(refusal, DisruptionBudgetError) and refusal.pods_short == 1
    return lacks_one_pod and bool(planned.hand_over and planned.hand_over.is_orphaned)
