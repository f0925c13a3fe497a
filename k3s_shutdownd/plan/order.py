"""The order of the pods: what a pod needs in order to stop outlives it, even if that keeps it from moving."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

from k3s_shutdownd.core.config import Role
from k3s_shutdownd.core.pods import Pod, VolumeKind
from k3s_shutdownd.plan.dependencies import Graph, without_cycles
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.infrastructure import Layer, is_cluster_dns, layer_of
from k3s_shutdownd.plan.pod_plan import Action, Classification, PodClass, PodPlan


def keep_for_clients(pod_plans: Mapping[str, PodPlan], dependants: Graph) -> dict[str, PodPlan]:
    """A pod stays if its eviction would put it ahead of one that stops in place, and that has to stop before it."""
    found = dict(pod_plans)
    while kept := _kept_by_the_order(found, dependants):
        found |= kept
    return found


def put_last(pod_plans: Mapping[str, PodPlan], clients: Graph, dependants: Graph, facts: Facts) -> dict[str, PodPlan]:
    """Cluster DNS that stays joins the infrastructure, and so does whatever the infrastructure is connected to."""
    found = {uid: _dns_last(planned) for uid, planned in pod_plans.items()}
    ordinary = {uid for uid, each in found.items() if each.layer is Layer.WORKLOAD and not each.pod.terminating}
    links = [(client, uid) for uid in sorted(ordinary) for client in sorted(clients.get(uid, ()))]
    has_changed = True
    while has_changed:
        has_changed = False
        for client, uid in links:
            # A network's proxy, like a scraper, goes to every pod, so only storage needs all that it is connected to.
            is_storage = client not in ordinary and found[client].classification.role not in (Role.DNS, Role.NETWORK)
            is_needed = is_storage or client in dependants.get(uid, ())
            if is_needed and (later := _outliving(found[uid], found[client], facts)):
                found[uid], has_changed = later, True
    return found


def order_peers(pod_plans: Mapping[str, PodPlan], clients: Graph, facts: Facts) -> tuple[dict[str, PodPlan], Graph]:
    """Within a rank, clients stop first. Also returns, for each pod, those of its clients that do stop before it."""
    found = dict(pod_plans)
    peers = {uid: [each for each in own if found[each].rank == found[uid].rank] for uid, own in clients.items()}
    for uid, earlier in without_cycles(peers).items():
        why_after = _why_after(found[uid].pod, [found[each].pod for each in earlier], peers, facts)
        found[uid] = replace(found[uid], earlier=earlier, why_after=why_after)
    return found, {uid: _clients_before(uid, found, clients) for uid in clients}


def _kept_by_the_order(pod_plans: Mapping[str, PodPlan], dependants: Graph) -> dict[str, PodPlan]:
    workloads = [planned for planned in pod_plans.values() if planned.layer is Layer.WORKLOAD]
    staying = [
        planned
        for planned in workloads
        if planned.pod.containers and not (planned.is_evicted or is_cluster_dns(planned.pod))
    ]
    kept = {}
    for planned in (planned for planned in workloads if planned.is_evicted and not planned.pod.terminating):
        own = dependants.get(planned.pod.uid, ())
        for other in staying:
            if other.priority <= planned.priority and other.pod.uid in own:
                reason = f"its client {other.pod.workload} stops in place"
            elif other.priority < planned.priority and planned.action is Action.EVICT_FOR_API:
                reason = f"{other.pod.workload} has a lower priority, and stops in place"
            else:
                continue
            kept[planned.pod.uid] = planned.staying(reason)
            break
    return kept


def _dns_last(planned: PodPlan) -> PodPlan:
    if planned.is_evicted or planned.layer is not Layer.WORKLOAD or not is_cluster_dns(planned.pod):
        return planned
    classification = Classification(PodClass.INFRASTRUCTURE, "cluster DNS that can't move", Role.DNS)
    return replace(planned, classification=classification, layer=layer_of(planned.pod, Role.DNS))


def _outliving(planned: PodPlan, client: PodPlan, facts: Facts) -> PodPlan | None:
    """None unless that client is infrastructure, and the pod has to stop later for its sake."""
    if client.layer is Layer.WORKLOAD or not client.pod.containers or is_cluster_dns(planned.pod):
        return None
    layer, reason = client.layer, f"{client.pod.workload}, which is infrastructure, is connected to it"
    # Its own data comes first. It still outlives every workload, and the unmounting of their volumes.
    if layer > Layer.ON_OTHER_STORAGE and _may_need_storage(planned.pod, facts):
        layer, reason = Layer.ON_OTHER_STORAGE, f"{reason}, but may in turn serve its volumes"
    last = max(planned, client, key=attrgetter("priority")) if layer is client.layer else planned
    if (layer, last.priority) <= (planned.layer, planned.priority):
        return None
    role = client.classification.role if client.classification.role in (Role.DNS, Role.NETWORK) else Role.STORAGE
    return replace(
        planned,
        action=Action.STAY if planned.is_evicted else planned.action,
        classification=Classification(PodClass.INFRASTRUCTURE, reason, role),
        layer=layer,
        priority=last.priority,
        group=last.group,
    )


def _may_need_storage(pod: Pod, facts: Facts) -> bool:
    """A directory on this node needs no other pod, even behind a claim."""
    on_this_node = {claim for claim, volume in facts.volumes.items() if volume.host_path}
    external = [each for each in pod.volumes if each.kind not in (VolumeKind.HOST_PATH, VolumeKind.EMPTY_DIR)]
    return pod.has_external_volumes and not (external and all(each.source in on_this_node for each in external))


def _why_after(server: Pod, earlier: Sequence[Pod], peers: Graph, facts: Facts) -> str:
    direct = [pod for pod in earlier if pod.uid in peers[server.uid]]
    connected = {pod.workload for pod in direct if (pod.uid, server.uid) in facts.connections.pairs}
    stated = {pod.workload for pod in direct} - connected
    reasons = [
        (connected, "which is connected to it", "which are connected to it"),
        (stated, "whose annotation says so", "whose annotations say so"),
        (set() if direct else {pod.workload for pod in earlier}, *["like the rest of its cycle"] * 2),
    ]
    return "; ".join(
        f"after {', '.join(sorted(names))}, {one if len(names) == 1 else several}"
        for names, one, several in reasons
        if names
    )


def _clients_before(server: str, pod_plans: Mapping[str, PodPlan], clients: Graph) -> list[str]:
    own = pod_plans[server]
    return [uid for uid in clients[server] if uid in own.earlier or pod_plans[uid].rank < own.rank]
