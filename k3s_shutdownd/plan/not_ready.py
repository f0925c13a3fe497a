"""The node is marked NotReady at the cordon, unless a pod would suffer from that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from k3s_shutdownd.core.config import Config, Switch
from k3s_shutdownd.core.placement import Taint
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.infrastructure import LONGHORN
from k3s_shutdownd.plan.pod_plan import PodPlan
from k3s_shutdownd.plan.rules import Case, loss_by_deletion, webhook_that_depends_on

_NOT_READY = Taint("node.kubernetes.io/not-ready", "NoExecute")


@dataclass(frozen=True)
class Decision:
    setting: str
    applies: bool
    reason: str


def defer_not_ready(config: Config, pod_plans: Sequence[PodPlan], facts: Facts) -> Decision:
    cause = _harm_of_not_ready(pod_plans, facts, config)
    reason = (
        f"{cause}, so Ready=False waits until the volumes are unmounted" if cause else "no pod would suffer from it"
    )
    return decide_switch("deferNotReady", config.defer_not_ready, bool(cause), reason)


def _harm_of_not_ready(pod_plans: Sequence[PodPlan], facts: Facts, config: Config) -> str | None:
    staying = [planned.pod for planned in pod_plans if not planned.is_evicted and not planned.pod.is_a_remnant]
    # Longhorn takes it for a crash, and may then take volumes from live writers.
    if any(rule.matches(pod) for pod in staying for rule in LONGHORN):
        return "Longhorn runs here"
    # It brings taints, which would get that pod deleted, and which a dead webhook lets nobody remove.
    if webhook := next(filter(None, (webhook_that_depends_on(pod, facts) for pod in staying)), None):
        return f"the last backend of {webhook} stays here"
    for pod in (planned.pod for planned in pod_plans if not (planned.pod.terminating or planned.pod.finished)):
        if (patience := _patience(pod)) < config.total_seconds:
            return f"{pod.workload} tolerates NotReady for only {patience} s"
    # A plain reboot starts that clock only once the node has gone, so ours must not start any sooner.
    for pod in (pod for pod in staying if _patience(pod) < math.inf and not (pod.terminating or pod.finished)):
        if harm := _harm_of_deletion(pod, facts, config):
            return harm
    return None


def _harm_of_deletion(pod: Pod, facts: Facts, config: Config) -> str | None:
    # A deletion is no hand-over, which would try the replacement first.
    facts = replace(facts, can_orphan=False, pinned_images=facts.pinned_images or frozenset())
    if pod.controller is None:
        return f"nothing would replace {pod} if it were deleted"
    loss = loss_by_deletion(Case(pod, facts, config))
    return loss and f"{pod.workload} {loss}"


def _patience(pod: Pod) -> float:
    """Returns for how many seconds of Ready=False Kubernetes leaves the pod alone."""
    limits = (each.seconds for each in pod.tolerations if each.covers(_NOT_READY) and each.seconds is not None)
    return min(limits, default=math.inf)


def decide_switch(setting: str, switch: Switch, detected: bool, reason: str) -> Decision:
    return Decision(setting, switch.resolve(detected), reason if switch is Switch.AUTO else f"set to {switch.value}")
