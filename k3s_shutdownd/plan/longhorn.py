"""Longhorn keeps its instance manager's PDB for as long as any volume is attached to the node.

A pod that stops in place keeps its volume attached, and so does a share manager, which exports one over NFS.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

from k3s_shutdownd.core.config import Config, Switch
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.text import a_few
from k3s_shutdownd.plan.evidence import image_out_of_reach, why_nowhere_to_go
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.infrastructure import Layer
from k3s_shutdownd.plan.pod_plan import Action, BudgetCheck, PodPlan

_DRIVER = "driver.longhorn.io"
_COMPONENT_LABEL = "longhorn.io/component"
_SHARE_LABEL = "longhorn.io/share-manager"
_PODS_NAMED = 3


def is_instance_manager(pod: Pod) -> bool:
    return pod.labels.get(_COMPONENT_LABEL) == "instance-manager"


def attached_claim(pod: Pod, facts: Facts) -> str | None:
    """Returns a claim of the pod's that keeps a Longhorn volume attached to this node.

    A shared one is attached elsewhere.
    """
    known = ((claim, facts.volumes[claim]) for claim in pod.claims if claim in facts.volumes)
    return next((claim for claim, volume in known if volume.driver == _DRIVER and volume.attaches_to_one_node), None)


def users_of_shares(pods: Iterable[Pod], facts: Facts) -> dict[str, set[str]]:
    """Returns the pods here that mount each share manager's volume, by its uid.

    A claim that is unknown may be that one.
    """
    pods = [pod for pod in pods if not pod.is_a_remnant]

    def mounts(pod: Pod, volume: str) -> bool:
        return any(claim not in facts.volumes or facts.volumes[claim].handle == volume for claim in pod.claims)

    exports = {pod.uid: pod.labels[_SHARE_LABEL] for pod in pods if _is_share_manager(pod)}
    return {uid: {pod.uid for pod in pods if mounts(pod, volume)} for uid, volume in exports.items()}


def move_shares(
    pod_plans: Mapping[str, PodPlan], users: Mapping[str, set[str]], facts: Facts, config: Config, *, may_evict: bool
) -> dict[str, PodPlan]:
    """Longhorn moves a share manager only when it is deleted. Until then, its clients on other nodes hang."""
    found = dict(pod_plans)
    for uid, own in users.items():
        if found[uid].action is Action.STAY and found[uid].layer is not Layer.WORKLOAD:
            is_free = may_evict and uid not in facts.kept
            found[uid] = _moved(found[uid], [found[each] for each in own], facts, config, may_evict=is_free)
    return found


def mark_budgets_held_by_us(pod_plans: Mapping[str, PodPlan], facts: Facts) -> dict[str, PodPlan]:
    """Such a PDB refuses in the same words as one that guards the last healthy replica of a volume."""
    staying = [each.pod for each in pod_plans.values() if not (each.is_evicted or each.pod.terminating)]
    holding = {pod.uid for pod in staying if attached_claim(pod, facts) and not pod.is_a_remnant}
    for share, users in users_of_shares(staying, facts).items():
        holding |= users or {share}  # A share stays for the sake of its users, if it has any that stay.
    if not holding:
        return dict(pod_plans)
    holders = sorted({pod_plans[uid].pod.workload for uid in holding})
    doubt = (
        f"Longhorn keeps its PDB while {a_few(holders, _PODS_NAMED)} would stop in place, so nothing tells "
        "whether it holds the last healthy replica of a volume"
    )

    def is_held(planned: PodPlan) -> bool:
        return is_instance_manager(planned.pod) and planned.budget is not BudgetCheck.NONE

    return {
        uid: replace(planned, budget=BudgetCheck.IN_VAIN, doubt=doubt) if is_held(planned) else planned
        for uid, planned in pod_plans.items()
    }


def _is_share_manager(pod: Pod) -> bool:
    return pod.labels.get(_COMPONENT_LABEL) == "share-manager" and _SHARE_LABEL in pod.labels


def _moved(share: PodPlan, users: Sequence[PodPlan], facts: Facts, config: Config, *, may_evict: bool) -> PodPlan:
    if cause := _why_it_stays(share.pod, facts, config):
        return share.staying(f"{share.classification.reason}; {cause}")
    if may_evict and all(user.is_evicted for user in users):
        last = max([share, *users], key=attrgetter("priority"))
        share = replace(share, layer=Layer.WORKLOAD, priority=last.priority, group=last.group)
        share = replace(share, action=Action.EVICT, exports=share.pod.labels[_SHARE_LABEL])
    elif facts.is_cordoned and not facts.is_only_server:
        share = replace(share, action=Action.STOP_THEN_REPLACE)
    else:
        return share
    reason = "Longhorn's share manager, which moves once its users here have gone"
    return replace(share, could_move=True, classification=replace(share.classification, reason=reason))


def _why_it_stays(pod: Pod, facts: Facts, config: Config) -> str | None:
    if pod.requested_class or pod.safe_to_evict is False or config.stop_in_place is Switch.ALWAYS:
        return "an annotation or stopInPlace keeps it here"
    if pod.controller is None or pod.may_return or pod.terminating:
        return "an eviction wouldn't move it"
    if image := image_out_of_reach(pod, facts):
        return f"another node may lack its image {image.name}"
    return why_nowhere_to_go(pod, facts) if facts.nodes_in_service else "no other node is known to be in service"
