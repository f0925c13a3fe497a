"""Whether a pod that could be evicted should be. Data comes first, then the order, then the API, then traffic."""

from dataclasses import dataclass
from enum import Enum

from k3s_shutdownd.model.config import Switch
from k3s_shutdownd.model.nodes import Node
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.model.services import Service, looks_like_a_webhooks_pod
from k3s_shutdownd.model.situation import Situation


class Method(str, Enum):
    EVICT = "evict"
    IN_PLACE = "in place"


class Purpose(Enum):
    """Of an eviction."""

    MOVE = "move"
    KEEP_API = "keep the API"
    """The pod has nowhere to go, but kubelet stops it while k3s runs."""


@dataclass(frozen=True)
class Wish:
    purpose: Purpose | None
    """None if the pod stays."""
    reason: str = ""
    """Where the pod's class doesn't say it all."""
    could_move: bool = False


def wish_for(pod: Pod, situation: Situation, stop_in_place: Switch) -> Wish:
    """For a movable pod on its own. The order may yet keep it here."""
    if stop_in_place is Switch.ALWAYS:
        return Wish(None, "stopInPlace is set")
    if pod.uid in situation.kept:
        return Wish(None, situation.kept[pod.uid])
    nowhere = why_nowhere_to_go(pod, situation) if stop_in_place is Switch.AUTO else None
    if situation.is_cluster_going_down:
        nowhere = "the whole cluster is going down"
    if webhook := webhook_that_depends_on(pod, situation, even_if_optional=bool(nowhere)):
        guess = "may be" if situation.webhooks is None or not situation.are_services_known else "is"
        return Wish(None, f"the last backend of {webhook}, which {guess} an admission webhook", could_move=not nowhere)
    if nowhere and not needs_api(pod, situation):
        return Wish(None, nowhere)
    if nowhere and pod.has_scratch_disk:
        return Wish(None, f"{nowhere}, and eviction would delete its emptyDir")
    if nowhere and not situation.connections.are_known and situation.services_of(pod):
        return Wish(None, f"{nowhere}, and it may have clients that stop in place")
    if nowhere:
        return Wish(Purpose.KEEP_API, "it needs the API, which stops with this node")
    return Wish(Purpose.MOVE, could_move=True)


def needs_api(pod: Pod, situation: Situation) -> bool:
    """Elsewhere than on the only server, a pod that stops in place still has it."""
    return situation.is_only_server and (pod.has_own_account or pod.uid in situation.connections.api_clients)


def why_nowhere_to_go(pod: Pod, situation: Situation) -> str | None:
    if situation.other_nodes is None:  # On the only server, evicting in vain is the likelier mistake.
        return "the only server can't list the other nodes" if situation.is_only_server else None
    nodes = list(situation.nodes_in_service.values())
    if not nodes:
        return "no other node is in service"
    if not (nodes := [node for node in nodes if _tolerates(pod, node)]):
        return "it doesn't tolerate the other nodes' taints"
    if not (nodes := [n for n in nodes if all(each.admits(n.name, n.labels) for each in pod.affinities)]):
        return "its node selector or affinity fits no other node"
    for claim in pod.claims:
        affinity = situation.volumes[claim].affinity if claim in situation.volumes else None
        if affinity and not (nodes := [node for node in nodes if affinity.admits(node.name, node.labels)]):
            return f"no other node can use its volume {claim}"
    return None


def webhook_that_depends_on(pod: Pod, situation: Situation, *, even_if_optional: bool = False) -> str | None:
    """Once that pod is gone, the webhook may refuse its replacement, or the lifting of our cordon."""

    def is_webhook(service: Service) -> bool:
        if situation.webhooks is None:
            return service.looks_like_a_webhook
        return str(service) in situation.webhooks and (even_if_optional or situation.webhooks[str(service)])

    if situation.are_services_known:
        own = situation.services_of(pod)
        return next((str(each) for each in own if is_webhook(each) and not situation.is_served_elsewhere(each)), None)
    if situation.webhooks is None:
        return "a Service that can't be listed" if looks_like_a_webhooks_pod(pod) else None
    return next((name for name in situation.webhooks if name.startswith(f"{pod.namespace}/")), None)


def _tolerates(pod: Pod, node: Node) -> bool:
    binding = (taint for taint in node.taints if taint.effect != "PreferNoSchedule")
    return all(any(toleration.covers(taint) for toleration in pod.tolerations) for taint in binding)
