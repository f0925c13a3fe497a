"""A Service, and where its traffic goes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from k3s_shutdownd.model.pods import Json, Pod

Address = tuple[str, int]

API_SERVICE = "default/kubernetes"
SERVICE_LABEL = "kubernetes.io/service-name"
_WEBHOOK_PORT = 443
_WEBHOOK_POD_PORTS = frozenset({443, 8443, 9443})
_WEBHOOK_WORDS = ("webhook", "admission")
_METRICS_WORDS = ("metric", "prom", "exporter", "telemetry", "monitoring")


@dataclass(frozen=True)
class Endpoint:
    pod: str
    """Its object's uid."""
    node: str
    ready: bool = True
    addresses: frozenset[Address] = frozenset()
    name: str = ""
    """Its pod's."""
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
    """What its clients connect to."""
    endpoints: Sequence[Endpoint] = ()
    is_exposed: bool = False
    """To clients outside the cluster."""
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
        """Whether a client that connects to the pod's own address may have been led there by this Service."""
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


def service_from_api(thing: Json) -> Service:
    metadata, spec = thing["metadata"], thing["spec"]
    balanced = [
        each["ip"] for each in thing.get("status", {}).get("loadBalancer", {}).get("ingress", ()) if "ip" in each
    ]
    hosts = [*spec.get("clusterIPs", ()), *spec.get("externalIPs", ()), *balanced]
    return Service(
        namespace=metadata["namespace"],
        name=metadata["name"],
        selector=spec.get("selector") or {},
        addresses=frozenset((host, port["port"]) for host in hosts for port in spec.get("ports", ())),
        is_exposed=spec.get("type") in ("LoadBalancer", "NodePort"),
        is_headless=spec.get("clusterIP") == "None",
        is_node_local=spec.get("internalTrafficPolicy") == "Local",
        is_announced_locally=spec.get("type") == "LoadBalancer" and spec.get("externalTrafficPolicy") == "Local",
        has_tcp_port=any(port.get("protocol", "TCP") == "TCP" for port in spec.get("ports", ())),
    )


def slice_from_api(thing: Json) -> Slice:
    metadata, ports = thing["metadata"], thing.get("ports") or ()
    for_metrics = [port for port in ports if any(word in port.get("name", "") for word in _METRICS_WORDS)]
    endpoints = [
        Endpoint(
            pod=each.get("targetRef", {}).get("uid", ""),
            node=each.get("nodeName", ""),
            ready=all(each.get("conditions", {}).get(key, True) for key in ("ready", "serving")),
            addresses=frozenset((host, port.get("port", 0)) for host in each["addresses"] for port in ports),
            name=each.get("targetRef", {}).get("name", ""),
            metrics_ports=frozenset(port.get("port", 0) for port in for_metrics),
        )
        for each in thing.get("endpoints") or ()
    ]
    return Slice(f"{metadata['namespace']}/{metadata['labels'][SERVICE_LABEL]}", endpoints)


def with_endpoints(services: Iterable[Service], slices: Iterable[Slice]) -> list[Service]:
    endpoints: dict[str, list[Endpoint]] = defaultdict(list)
    for each in slices:
        endpoints[each.service] += each.endpoints
    return [replace(service, endpoints=endpoints[str(service)]) for service in services]
