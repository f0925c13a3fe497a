"""When a pod may leave its Services, and when a node may leave the load balancers."""

from k3s_shutdownd.model.infrastructure import Layer
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.model.services import Service
from k3s_shutdownd.model.situation import Situation
from k3s_shutdownd.model.stops import Stop


def may_withdraw_early(stop: Stop, situation: Situation) -> bool:
    """While this node's kube-proxy still listens, that cuts it off from the pods here too."""
    services, up = situation.services_of(stop.pod), situation.nodes_up
    if stop.layer not in (Layer.WORKLOAD, Layer.DNS) or (situation.other_nodes is not None and not up):
        return False
    standbys = [service.is_served_on(up) and not service.is_node_local for service in services]
    if stop.has_clients and any(service.is_headless for service in services):
        return False
    if stop.layer is Layer.DNS or stop.has_clients:
        return bool(standbys) and all(standbys)
    return any(standbys) or not standbys


def has_a_stand_in(pod: Pod, situation: Situation) -> bool:
    """Whether some request that it would get could go to another pod."""
    return any(service.ready_pods - {pod.object_uid} for service in situation.services_of(pod))


def announced_only_here(situation: Situation) -> list[Service]:
    """The exclusion label would leave these with no node to announce their address."""
    local = (each for each in situation.services if each.is_announced_locally and each.ready_pods)
    return [service for service in local if not situation.is_served_elsewhere(service)]
