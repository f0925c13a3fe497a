"""Which pods may leave their Services while this node's kube-proxy still listens."""

from k3s_shutdownd.model.infrastructure import Layer
from k3s_shutdownd.model.plan import Stop
from k3s_shutdownd.model.services import Service
from k3s_shutdownd.model.situation import Situation


def may_withdraw_early(stop: Stop, situation: Situation) -> bool:
    """That cuts it off from the pods here too, so it must be of use to another node, and cost no last write."""
    up = {node.name for node in situation.other_nodes or () if node.ready}
    if stop.layer not in (Layer.WORKLOAD, Layer.DNS) or (situation.other_nodes is not None and not up):
        return False

    def has_a_standby(service: Service) -> bool:
        return any(each.ready and each.node in up for each in service.endpoints)

    standbys = [has_a_standby(service) for service in situation.services_of(stop.pod)]
    if stop.layer is Layer.DNS or stop.has_clients:
        return bool(standbys) and all(standbys)
    return any(standbys) or not standbys
