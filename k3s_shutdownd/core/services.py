"""These values describe a Service, and where its traffic goes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.processes import Address

API_SERVICE = "default/kubernetes"
SERVICE_LABEL = "kubernetes.io/service-name"
_WEBHOOK_PORT = 443
_WEBHOOK_POD_PORTS = frozenset({443, 8443, 9443})
_WEBHOOK_WORDS = ("webhook", "admission")

Webhooks = Mapping[str, bool]
"""This maps each Service that the API server calls to whether a request fails when it doesn't answer."""

WEBHOOK_KINDS = ("mutatingwebhookconfigurations", "validatingwebhookconfigurations")


@dataclass(frozen=True)
class Endpoint:
    pod: str
    """This is the uid of the pod's object."""
    node: str
    ready: bool = True
    addresses: frozenset[Address] = frozenset()
    name: str = ""
    """This is the pod's name."""
    metrics_ports: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Slice:
    service: str
    endpoints: Sequence[Endpoint]


@dataclass(frozen=True)
class Service:
    namespace: str
    name: str
    selector: Mapping[str, str] = field(default_factory=dict)
    addresses: frozenset[Address] = frozenset()
    """Its clients connect to these."""
    endpoints: Sequence[Endpoint] = ()
    is_exposed: bool = False
    """Clients outside the cluster can reach it."""
    is_headless: bool = False
    """Its pods have names of their own, which resolve only while they are ready."""
    is_node_local: bool = False
    """A client in the cluster reaches only the endpoints on its own node."""
    is_announced_locally: bool = False
    """A load balancer uses only the nodes that have an endpoint."""
    has_tcp_port: bool = True

    @property
    def ready_pods(self) -> set[str]:
        return {each.pod for each in self.endpoints if each.ready}

    def is_served_on(self, nodes: Collection[str]) -> bool:
        return any(each.ready and each.node in nodes for each in self.endpoints)

    def names_port(self, pod: Pod, port: int) -> bool:
        """Says whether a client that connects to the pod's own address may have been led there by this Service."""
        if not (self.is_headless and self.selects(pod)):
            return False
        ports = {number for each in self.endpoints for _, number in each.addresses}
        is_for_metrics = any(port in each.metrics_ports for each in self.endpoints)
        return (port in ports or not ports) and not is_for_metrics

    def selects(self, pod: Pod) -> bool:
        return bool(self.selector) and pod.namespace == self.namespace and self.selector.items() <= pod.labels.items()

    @property
    def looks_like_a_webhook(self) -> bool:
        has_the_port = not self.is_exposed and any(port == _WEBHOOK_PORT for _, port in self.addresses)
        return has_the_port or any(word in self.name for word in _WEBHOOK_WORDS)

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


def looks_like_a_webhooks_pod(pod: Pod) -> bool:
    return not _WEBHOOK_POD_PORTS.isdisjoint(pod.ports) or any(word in pod.name for word in _WEBHOOK_WORDS)


def with_endpoints(services: Iterable[Service], slices: Iterable[Slice]) -> list[Service]:
    endpoints: dict[str, list[Endpoint]] = defaultdict(list)
    for each in slices:
        endpoints[each.service] += each.endpoints
    return [replace(service, endpoints=endpoints[str(service)]) for service in services]


def merged(parts: Iterable[Webhooks]) -> Webhooks:
    whole: dict[str, bool] = {}
    for part in parts:
        whole |= {service: fails_closed or whole.get(service, False) for service, fails_closed in part.items()}
    return whole
