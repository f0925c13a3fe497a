"""A Service, and where its traffic goes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from k3s_shutdownd.model.pods import Json, Pod

Address = tuple[str, int]

API_SERVICE = "default/kubernetes"
SERVICE_LABEL = "kubernetes.io/service-name"
_WEBHOOK_PORT = 443
_WEBHOOK_WORDS = ("webhook", "admission")


@dataclass(frozen=True)
class Endpoint:
    pod: str
    """Its object's uid."""
    node: str
    ready: bool = True
    addresses: frozenset[Address] = frozenset()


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

    def selects(self, pod: Pod) -> bool:
        return bool(self.selector) and pod.namespace == self.namespace and self.selector.items() <= pod.labels.items()

    @property
    def looks_like_a_webhook(self) -> bool:
        has_the_port = not self.is_exposed and any(port == _WEBHOOK_PORT for _, port in self.addresses)
        return has_the_port or any(word in self.name for word in _WEBHOOK_WORDS)

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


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
    )


def endpoints_from_api(slices: Iterable[Json]) -> list[Endpoint]:
    return [
        Endpoint(
            pod=each.get("targetRef", {}).get("uid", ""),
            node=each.get("nodeName", ""),
            ready=each.get("conditions", {}).get("ready", True),
            addresses=frozenset((host, port.get("port", 0)) for host in each["addresses"] for port in ports),
        )
        for part in slices
        for ports in [part.get("ports") or ()]
        for each in part.get("endpoints") or ()
    ]
