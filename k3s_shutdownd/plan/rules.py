"""These rules say which pods move, and how.

A pod moves only on evidence that moving is safe, and the first rule that fits decides.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from k3s_shutdownd.core.config import Config, InfrastructureRule, Role, Switch
from k3s_shutdownd.core.pods import (
    CLASS_ANNOTATION,
    EXPENDABLE_VOLUMES_ANNOTATION,
    SAFE_TO_EVICT_ANNOTATION,
    TEMPLATE_HASH_LABEL,
    Pod,
)
from k3s_shutdownd.core.services import Service, looks_like_a_webhooks_pod
from k3s_shutdownd.plan.evidence import (
    data_left_behind,
    eviction_keeps_it_alone,
    image_out_of_reach,
    node_bound_claims,
    why_it_runs_alone,
    why_nowhere_to_go,
)
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.infrastructure import KUBE_VIP, is_cluster_dns, recognise
from k3s_shutdownd.plan.longhorn import attached_claim, is_instance_manager
from k3s_shutdownd.plan.pod_plan import Action, Classification, PodClass


def requested_class(pod: Pod) -> PodClass | None:
    """Also returns None if the annotation names no class."""
    return next((each for each in PodClass if each.value == (pod.requested_class or "").strip().lower()), None)


def is_annotated_to_stay(pod: Pod) -> bool:
    """A class that we can't read may be a misspelt wish to stay, so it counts as one."""
    names_no_class = pod.requested_class is not None and requested_class(pod) is None
    return pod.safe_to_evict is False or requested_class(pod) is PodClass.RESIDENT or names_no_class


def is_left_to_finish(pod: Pod) -> bool:
    """`reboot` waits for a pod that is a Job's, or that asks not to be disturbed and will end by itself."""
    asks = pod.safe_to_evict is False or pod.do_not_disrupt
    return pod.controller == "Job" or (asks and (pod.runs_to_completion or pod.has_deadline))


def as_infrastructure(
    pod: Pod, rules: Iterable[InfrastructureRule], neighbours: Sequence[Pod]
) -> tuple[Role, str] | None:
    """Returns its role, and how we know. The annotation overrules what we would recognise."""
    requested = requested_class(pod)
    if requested is None:
        return recognise(pod, rules, neighbours)
    if requested is PodClass.INFRASTRUCTURE:
        return recognise(pod, rules, neighbours) or (InfrastructureRule.role, f"annotation {CLASS_ANNOTATION}")
    return None


def needs_api(pod: Pod, facts: Facts) -> bool:
    """Elsewhere than on the only server, a pod that stops in place still has the API."""
    return facts.is_only_server and (pod.has_own_account or pod.uid in facts.connections.api_clients)


def webhook_that_depends_on(pod: Pod, facts: Facts, *, even_if_optional: bool = False) -> str | None:
    """Once that pod is gone, the webhook may refuse its replacement, or the lifting of our cordon."""

    def is_webhook(service: Service) -> bool:
        if facts.webhooks is None:
            return service.looks_like_a_webhook
        return str(service) in facts.webhooks and (even_if_optional or facts.webhooks[str(service)])

    if facts.are_services_known:
        own = facts.services_of(pod)
        return next((str(each) for each in own if is_webhook(each) and not facts.is_served_elsewhere(each)), None)
    if facts.webhooks is None:
        return "a Service that can't be listed" if looks_like_a_webhooks_pod(pod) else None
    return next((name for name in facts.webhooks if name.startswith(f"{pod.namespace}/")), None)


@dataclass(frozen=True)
class Case:
    """A case is one pod, with the facts about it that several rules share."""

    pod: Pod
    facts: Facts
    config: Config
    neighbours: Sequence[Pod] = ()

    @cached_property
    def infrastructure(self) -> tuple[Role, str] | None:
        return as_infrastructure(self.pod, self.config.infrastructure, self.neighbours)

    @cached_property
    def nowhere(self) -> str | None:
        """Says why no other node would run it."""
        if self.facts.is_cluster_going_down:
            return "the whole cluster is going down"
        return None if self.config.stop_in_place is Switch.NEVER else why_nowhere_to_go(self.pod, self.facts)

    @cached_property
    def alone(self) -> str | None:
        """Says why it must not run beside its replacement."""
        pod, facts = self.pod, self.facts
        reason = why_it_runs_alone(pod, facts.volumes, facts.rollout_of(pod), facts.shared_mounts)
        return reason and f"it must run alone, since {reason}"

    @property
    def is_annotated_movable(self) -> bool:
        return requested_class(self.pod) is PodClass.MOVABLE


@dataclass(frozen=True)
class PodRule:
    """A rule is one row of the manual's table, which `make manual` writes from these."""

    name: str
    test: Callable[[Case], str | None]
    """Gives the reason if the rule fits."""
    action: Action
    description: str
    """It is Markdown. It completes "a pod that"."""
    pod_class: PodClass = PodClass.MOVABLE
    """`check` warns of a `movable` pod that stays."""
    loss: str = ""
    """This follows the pod's name, and says why it must not be deleted.

    With one, Ready=False waits, and `retire` skips the rule.
    """
    stops_with_the_api: bool = False
    yields_to_priority: bool = False
    """`Classification` explains these two."""


def _floats_the_api_s_address(case: Case) -> str | None:
    """Its lease doesn't depend on the API server here, so it would keep the address after that has stopped."""
    facts = case.facts
    has_a_successor = facts.is_server and not (facts.is_only_server or facts.is_cluster_going_down)
    if KUBE_VIP.matches(case.pod) and has_a_successor and not requested_class(case.pod):
        return "kube-vip, which lets go of the API's address before k3s stops"
    return None


def _infrastructure(case: Case) -> str | None:
    return case.infrastructure[1] if case.infrastructure else None


def _terminating(case: Case) -> str | None:
    return "already terminating" if case.pod.terminating else None


def _annotated_to_stay(case: Case) -> str | None:
    if not is_annotated_to_stay(case.pod):
        return None
    return f"annotation {SAFE_TO_EVICT_ANNOTATION if case.pod.safe_to_evict is False else CLASS_ANNOTATION}"


def _nothing_to_evict(case: Case) -> str | None:
    if not case.pod.static and case.pod.object_uid is not None:
        return None
    if case.is_annotated_movable:
        return "annotated as movable, but there is nothing to evict"
    return "static pod" if case.pod.static else "unknown to the API"


def _not_replaced_elsewhere(case: Case) -> str | None:
    pod = case.pod
    causes = (
        (pod.controller is None, "no controller would replace it"),
        (pod.controller == "DaemonSet", "it is owned by a DaemonSet"),
        # An evicted pod that exits with 0 completes its Job, with the work undone.
        (pod.controller == "Job", "it is owned by a Job"),
        (pod.names_node, "its template names this node"),
        (pod.tolerates_cordon, "it tolerates the cordon"),
    )
    return None if case.is_annotated_movable else next((reason for applies, reason in causes if applies), None)


def _configured_to_stay(case: Case) -> str | None:
    return "stopInPlace is set" if case.config.stop_in_place is Switch.ALWAYS else None


def _volume_unknown(case: Case) -> str | None:
    claim = next((claim for claim in case.pod.claims if claim not in case.facts.volumes), None)
    return claim and f"its volume {claim} couldn't be looked up"


def _volume_here(case: Case) -> str | None:
    claim = next(node_bound_claims(case.pod, case.facts), None)
    return None if case.config.stop_in_place is Switch.NEVER else claim and f"its volume {claim} is on this node"


def _data_here(case: Case) -> str | None:
    data = [each.description for each in data_left_behind(case.pod, case.facts)]
    return f"moving it would lose {' and '.join(data)}" if data else None


def _address_here(case: Case) -> str | None:
    if case.is_annotated_movable or not case.pod.uses_node_address:
        return None
    return f"its clients use this node's address ({'hostNetwork' if case.pod.host_network else 'hostPort'})"


def _image_here(case: Case) -> str | None:
    """A hand-over needs no such guess, since it tries the replacement first."""
    is_tried_first = not (case.nowhere or case.alone) and _hand_over(case)
    image = None if is_tried_first else image_out_of_reach(case.pod, case.facts)
    if image is None:
        return None
    cause = "may have been imported" if case.facts.pinned_images is None else "can't be pulled"
    return f"its image {image.name} {cause}, and another node may lack it"


def _idle_and_guarded(case: Case) -> str | None:
    """There is nothing to stop, so nothing would be gained by overriding its PDB."""
    is_refused = case.pod.uid in case.facts.refused_by_budget | case.facts.held_by_budget
    return "nothing runs in it, and its PDB refuses an eviction" if is_refused and not case.pod.containers else None


def _may_be_replaced_at_boot(case: Case) -> bool:
    pod, facts = case.pod, case.facts
    may_have_clients_in_place = not facts.connections.are_known and facts.services_of(pod)
    # A node may come into service while the pod stops, and start its replacement. So may this one, after a Ctrl-C.
    may_get_a_twin = case.alone and not eviction_keeps_it_alone(pod, facts.volumes)
    return bool(case.nowhere) and not (is_cluster_dns(pod) or may_have_clients_in_place or may_get_a_twin)


def _needs_the_api(case: Case) -> str | None:
    if needs_api(case.pod, case.facts) and _may_be_replaced_at_boot(case):
        return "it needs the API, which stops with this node"
    return None


def _holds_up_longhorn(case: Case) -> str | None:
    """Only once the volume is detached can Longhorn's PDB tell whether the node may go."""
    claim = attached_claim(case.pod, case.facts)
    can_yield = claim and case.facts.nodes_in_service and any(map(is_instance_manager, case.neighbours))
    return f"Longhorn has to detach its volume {claim}" if can_yield and _may_be_replaced_at_boot(case) else None


def _no_node_fits(case: Case) -> str | None:
    return case.nowhere


def _alone_when_evicted(case: Case) -> str | None:
    if case.alone and eviction_keeps_it_alone(case.pod, case.facts.volumes):
        return f"{_movable(case)}; its replacement can't start before it has exited"
    return None


def _alone_without_an_api(case: Case) -> str | None:
    if case.alone and case.facts.is_only_server:
        return f"{case.alone}, and the API stops before it has exited"
    return None


def _alone(case: Case) -> str | None:
    return case.alone


def _hand_over(case: Case) -> str | None:
    pod, facts = case.pod, case.facts
    if facts.is_handed_over(pod):
        return _movable(case)
    if not (pod.is_of_a_deployment and pod.ready) or why_no_hand_over(case):
        return None
    can_be_spared = facts.has_a_ready_twin(pod) and pod.uid not in facts.refused_by_budget
    return None if can_be_spared else _movable(case)


def _movable(case: Case) -> str:
    return f"annotation {CLASS_ANNOTATION}" if case.is_annotated_movable else f"owned by a {case.pod.controller}"


RULES = (
    PodRule(
        "the API's address",
        _floats_the_api_s_address,
        Action.STAY,
        "is kube-vip, on one of several servers. It stops just before k3s",
        PodClass.RESIDENT,
        stops_with_the_api=True,
    ),
    PodRule(
        "infrastructure",
        _infrastructure,
        Action.STAY,
        "is [infrastructure](#the-order)",
        PodClass.INFRASTRUCTURE,
    ),
    PodRule("terminating", _terminating, Action.EVICT, "is terminating already"),
    PodRule(
        "annotated to stay",
        _annotated_to_stay,
        Action.STAY,
        "is [annotated](#annotations) to stay",
        PodClass.RESIDENT,
        loss="is annotated to stay",
    ),
    PodRule("nothing to evict", _nothing_to_evict, Action.STAY, "is static, or unknown to the API", PodClass.RESIDENT),
    PodRule(
        "not replaced elsewhere",
        _not_replaced_elsewhere,
        Action.STAY,
        "is bare, a DaemonSet's or a Job's; tolerates the cordon; or has a template that names the node",
        PodClass.RESIDENT,
    ),
    PodRule("configured to stay", _configured_to_stay, Action.STAY, "is on a node with `stopInPlace: always`"),
    PodRule("volume unknown", _volume_unknown, Action.STAY, "has a claim that couldn't be looked up"),
    PodRule(
        "volume here",
        _volume_here,
        Action.STAY,
        "has a volume whose node affinity fits no other node, as with `local-path`",
    ),
    PodRule(
        "data here", _data_here, Action.STAY, "has [data here](#data-here)", loss="would lose data if it were deleted"
    ),
    PodRule(
        "address here",
        _address_here,
        Action.STAY,
        "is reached at this node's address: `hostNetwork` or a `hostPort`",
        loss="would lose its address if it were deleted",
    ),
    PodRule(
        "image here",
        _image_here,
        Action.STAY,
        "has [an image that another node may lack](dev/rules.md#where-a-pod-could-go), and wouldn't be handed over",
        loss="could lose its image if it were deleted",
    ),
    PodRule(
        "idle and guarded",
        _idle_and_guarded,
        Action.STAY,
        "has no running container, and a PDB that refuses its eviction",
    ),
    PodRule(
        "needs the API",
        _needs_the_api,
        Action.REPLACE_AT_BOOT,
        "fits no other node, and [needs the only server's API](dev/rules.md#pods-that-need-the-api)",
        yields_to_priority=True,
    ),
    PodRule(
        "holds up Longhorn",
        _holds_up_longhorn,
        Action.REPLACE_AT_BOOT,
        "fits no other node, and keeps a [Longhorn](#longhorn) volume attached",
    ),
    PodRule("no node fits", _no_node_fits, Action.STAY, "[fits no other node](dev/rules.md#where-a-pod-could-go)"),
    PodRule(
        "alone when evicted",
        _alone_when_evicted,
        Action.EVICT,
        "must [run alone](#running-alone), and is a StatefulSet's or a KubeVirt machine's, or has a claim that "
        "attaches to one node",
    ),
    PodRule("alone without an API", _alone_without_an_api, Action.STAY, "must run alone, on the only server"),
    PodRule("alone", _alone, Action.STOP_THEN_REPLACE, "must run alone"),
    PodRule(
        "hand-over",
        _hand_over,
        Action.HAND_OVER,
        "is a Deployment's and ready, unless another node has a ready pod of it and no PDB refuses its eviction",
    ),
    PodRule("any other", _movable, Action.EVICT, "is any other, or can't be handed over"),
)


def decide(case: Case) -> tuple[Action, Classification]:
    """Decides for the pod on its own. The order of the pods may yet keep it here."""
    rules = (rule for rule in RULES if not (rule.loss and case.facts.is_retiring))
    rule, reason = next((rule, reason) for rule in rules if (reason := rule.test(case)))
    if case.pod.requested_class is not None and requested_class(case.pod) is None:
        reason += f"; {CLASS_ANNOTATION} names no class"
    role = case.infrastructure[0] if case.infrastructure else None
    return rule.action, Classification(rule.pod_class, reason, role, rule.stops_with_the_api, rule.yields_to_priority)


def loss_by_deletion(case: Case) -> str | None:
    """Goes through every rule, whichever has decided, since a pod may have several reasons to stay."""
    return next((rule.loss for rule in RULES if rule.loss and rule.test(case)), None)


def why_no_hand_over(case: Case) -> tuple[str, str] | None:
    """Returns what keeps a Deployment's pod that may run beside its replacement from being handed over, and the fix."""
    facts = case.facts
    if not case.config.hand_over_timeout:
        return "handOverTimeout is 0s", "raise that"
    if not facts.can_orphan:
        return "no server's daemon offers hand-overs", "install or upgrade k3s-shutdownd on a server"
    if not facts.nodes_in_service:
        return "no other node is known to be in service", ""
    if nowhere := why_nowhere_to_go(case.pod, facts):  # `stopInPlace: never` lets such a pod come this far.
        return nowhere, ""
    if any(TEMPLATE_HASH_LABEL in service.selector for service in facts.services_of(case.pod)):
        return f"a Service selects on {TEMPLATE_HASH_LABEL}, which a hand-over removes", "select on other labels"
    return None


def advice_for(case: Case) -> str:
    """Names the one annotation that would let a pod that stays move, with what its owner must know to be true."""
    pod = case.pod
    if data := data_left_behind(pod, case.facts):
        volumes = [*pod.expendable_volumes, *(each.volume for each in data)]
        annotated = replace(pod, expendable_volumes=volumes)
        condition = f"it can start afresh without {'them' if len(data) > 1 else 'that'}"
        annotation = f'{EXPENDABLE_VOLUMES_ANNOTATION}: "{",".join(volumes)}"'
    elif _address_here(case) and not (_annotated_to_stay(case) or _not_replaced_elsewhere(case)):
        annotated = replace(pod, requested_class=PodClass.MOVABLE.value)
        condition, annotation = "its clients can find it on another node", f"{CLASS_ANNOTATION}: movable"
    else:
        return ""
    action, _ = decide(replace(case, pod=annotated))
    return f"if {condition}, annotate it with {annotation}" if action.moves and not case.infrastructure else ""
