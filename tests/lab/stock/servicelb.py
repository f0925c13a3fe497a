"""k3s's ServiceLB: a pod on each node that passes a Service's ports on to it, and the Service's list of addresses."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..api import is_ready, url
from ..workloads import Object, container, host_path, pod_spec, service_account
from .parts import NAMESPACE, TOLERATIONS, system_object

if TYPE_CHECKING:
    from ..cluster import Lab

SERVICE_NAME, SERVICE_NAMESPACE = "svccontroller.k3s.cattle.io/svcname", "svccontroller.k3s.cattle.io/svcnamespace"


def install(lab: Lab, name: str, namespace: str = "default") -> None:
    """For a LoadBalancer Service that exists, and whose externalTrafficPolicy is Cluster."""
    service = lab.get("service", name, namespace)
    app = f"svclb-{name}-{service['metadata']['uid'][:8]}"
    labels = {SERVICE_NAME: name, SERVICE_NAMESPACE: namespace}
    pod = pod_spec(
        containers=[_forwarder(service["spec"]["clusterIP"], port) for port in service["spec"]["ports"]],
        volumes=[{"name": "usr", **host_path("/usr")}],
        priorityClassName="system-node-critical",
        serviceAccountName="svclb",
        automountServiceAccountToken=False,
        securityContext={"sysctls": [{"name": "net.ipv4.ip_forward", "value": "1"}]},
        tolerations=TOLERATIONS,
    )
    template = {"metadata": {"labels": {"app": app, **labels}}, "spec": pod}
    spec = {"selector": {"matchLabels": {"app": app}}, "template": template}
    lab.apply(
        *service_account("svclb", namespace=NAMESPACE), system_object("apps/v1", "DaemonSet", app, labels, spec=spec)
    )
    lab.controllers.start(_publish_addresses)


def _forwarder(address: str, port: Object) -> Object:
    """Its rules are in the pod's network namespace, so they work until the sandbox goes."""
    number, protocol = port["port"], port["protocol"].lower()
    name = f"lb-{protocol}-{number}"
    rules = (
        "add table ip lb",
        "add chain ip lb arriving { type nat hook prerouting priority -100; }",
        "add chain ip lb leaving { type nat hook postrouting priority 100; }",
        f"add rule ip lb arriving {protocol} dport {number} dnat to {address}:{number}",
        f"add rule ip lb leaving ip daddr {address} masquerade",
    )
    forwarder = container(
        name,
        prestop=False,
        setup=f"/usr/sbin/nft '{'; '.join(rules)}' || exit",
        ports=[{"name": name, "containerPort": number, "hostPort": number, "protocol": port["protocol"]}],
        securityContext={"capabilities": {"add": ["NET_ADMIN"]}},
    )
    forwarder["volumeMounts"].append({"name": "usr", "mountPath": "/usr", "readOnly": True})
    return forwarder


def _publish_addresses(lab: Lab) -> None:
    """By the pods' readiness alone, as k3s does. kube-proxy then takes these addresses before the host port can."""
    services = [service for service in lab.get("services")["items"] if service["spec"]["type"] == "LoadBalancer"]
    for service in services:
        name, namespace = service["metadata"]["name"], service["metadata"]["namespace"]
        selector = f"labelSelector={SERVICE_NAME}={name},{SERVICE_NAMESPACE}={namespace}"
        pods = lab.api("GET", f"{url('pods', namespace=NAMESPACE)}?{selector}")["items"]
        addresses = sorted({pod["status"]["hostIP"] for pod in pods if is_ready(pod)})
        if addresses != [entry["ip"] for entry in service["status"]["loadBalancer"].get("ingress", [])]:
            status = {"loadBalancer": {"ingress": [{"ip": address} for address in addresses]}}
            lab.api("PATCH", f"{url('service', name, namespace)}/status", {"status": status})
