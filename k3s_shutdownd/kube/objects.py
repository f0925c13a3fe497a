"""Reading Services, their endpoints, webhooks and claims from their API objects."""

import hashlib
from collections.abc import Mapping
from typing import Any

from k3s_shutdownd.core.placement import ClaimedVolume
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.core.services import SERVICE_LABEL, Endpoint, Service, Slice, Webhooks, merged
from k3s_shutdownd.kube.informer import get_if_present
from k3s_shutdownd.kube.pods import affinity_from_api
from k3s_shutdownd.kube.transport import Transport

_METRICS_WORDS = ("metric", "prom", "exporter", "telemetry", "monitoring")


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


def webhooks_from_api(configuration: Json) -> Webhooks:
    return merged(
        {f"{service['namespace']}/{service['name']}": webhook.get("failurePolicy") != "Ignore"}
        for webhook in configuration.get("webhooks") or ()
        if (service := webhook["clientConfig"].get("service"))
    )


def volume_from_api(claim: Mapping[str, Any], volume: Mapping[str, Any], *, driver_attaches: bool) -> ClaimedVolume:
    """`driver_attaches` is the `attachRequired` of its CSI driver, if it has one."""
    spec, names = volume["spec"], {claim["spec"]["volumeName"]}
    if csi := spec.get("csi"):
        handle = csi["volumeHandle"]
        names |= {f"kubernetes.io/csi/{csi['driver']}^{handle}", hashlib.sha256(handle.encode()).hexdigest()}
    # The attach controller goes by the volume's modes, and the scheduler by the claim's.
    is_attached = driver_attaches or "iscsi" in spec or "fc" in spec
    is_for_many = not {"ReadWriteMany", "ReadOnlyMany"}.isdisjoint(spec.get("accessModes", ()))
    is_for_one_pod = "ReadWriteOncePod" in claim["spec"].get("accessModes", ())
    required = spec.get("nodeAffinity", {}).get("required")
    return ClaimedVolume(
        affinity=affinity_from_api(required) if required else None,
        attaches_to_one_node=is_for_one_pod or (is_attached and not is_for_many),
        host_path=(spec.get("hostPath") or spec.get("local") or {}).get("path"),
        names=frozenset(names),
    )


async def claimed_volume(transport: Transport, claim: str) -> ClaimedVolume:
    namespace, name = claim.split("/")
    found = await transport.request("GET", f"/api/v1/namespaces/{namespace}/persistentvolumeclaims/{name}")
    if not (volume_name := found["spec"].get("volumeName")):
        return ClaimedVolume()
    volume = await transport.request("GET", f"/api/v1/persistentvolumes/{volume_name}")
    csi = volume["spec"].get("csi")
    return volume_from_api(found, volume, driver_attaches=bool(csi) and await _attaches(transport, csi["driver"]))


async def _attaches(transport: Transport, driver: str) -> bool:
    """Kubernetes takes it that a driver does, unless its CSIDriver object says otherwise."""
    found = await get_if_present(transport, f"/apis/storage.k8s.io/v1/csidrivers/{driver}")
    return found is None or found["spec"].get("attachRequired") is not False
