"""The ingress controller, with the values that k3s gives its chart."""

from __future__ import annotations

import contextlib
import http.client
from typing import TYPE_CHECKING

from ..workloads import Object, mount, rule, service_account
from .parts import NAMESPACE, deployment, probe, program_pod, system_object

if TYPE_CHECKING:
    from ..cluster import Lab
    from ..node import Node

LABELS = {"app.kubernetes.io/name": "traefik", "app.kubernetes.io/instance": "traefik-kube-system"}
ENTRY_POINTS = {"metrics": 9100, "traefik": 8080, "web": 8000, "websecure": 8443}
FLAGS = (
    *(f"--entryPoints.{name}.address=:{port}/tcp" for name, port in ENTRY_POINTS.items()),
    "--entryPoints.websecure.http.tls=true",
    "--ping=true",
    "--metrics.prometheus.entrypoint=metrics",
    "--providers.kubernetesingress.allowEmptyServices=true",
    f"--providers.kubernetesingress.ingressendpoint.publishedservice={NAMESPACE}/traefik",
    "--global.checknewversion=false",
)
RULES = (
    rule("", "configmaps namespaces nodes pods secrets services"),
    rule("discovery.k8s.io", "endpointslices"),
    rule("networking.k8s.io", "ingressclasses ingresses"),
    rule("networking.k8s.io", "ingresses/status", "update"),
)


def install(lab: Lab) -> None:
    pod = program_pod(lab, "traefik", " ".join(FLAGS), grace=60, securityContext={"runAsUser": 65532})
    for path in ("/data", "/tmp"):
        mount(pod, path, {"emptyDir": {}})
    timing = {"initialDelaySeconds": 2, "periodSeconds": 10, "timeoutSeconds": 2}
    pod["containers"][0].update(
        ports=[{"name": name, "containerPort": port} for name, port in ENTRY_POINTS.items()],
        livenessProbe=probe("/ping", ENTRY_POINTS["traefik"], **timing),
        readinessProbe=probe("/ping", ENTRY_POINTS["traefik"], failureThreshold=1, **timing),
    )
    ports = [{"name": name, "port": port, "targetPort": name} for name, port in (("web", 80), ("websecure", 443))]
    service = {"type": "LoadBalancer", "selector": LABELS, "ports": ports}
    default = {"name": "traefik", "annotations": {"ingressclass.kubernetes.io/is-default-class": "true"}}
    controller = {"controller": "traefik.io/ingress-controller"}
    lab.apply(
        *service_account("traefik", *RULES, namespace=NAMESPACE),
        {"apiVersion": "networking.k8s.io/v1", "kind": "IngressClass", "metadata": default, "spec": controller},
        system_object("v1", "Service", "traefik", LABELS, spec=service),
        deployment("traefik", LABELS, pod, maxUnavailable=0, maxSurge=1),
    )


def wait_serving(lab: Lab) -> None:
    def serving() -> bool:
        nodes = [node for node in lab.nodes.values() if node.is_on]
        published = lab.get("service", "traefik", NAMESPACE)["status"]["loadBalancer"].get("ingress", [])
        return len(published) >= len(nodes) and all(request(node, "nobody")[0] == 404 for node in nodes)

    lab.wait(lambda: lab.get("deployment", "traefik", NAMESPACE)["status"].get("readyReplicas"), 90, "ready Traefik")
    lab.wait(serving, 60, "answer from Traefik")


def ingress(name: str, port: int = 80) -> Object:
    """Sends requests for the host `name` to the Service of that name."""
    path = {"path": "/", "pathType": "Prefix", "backend": {"service": {"name": name, "port": {"number": port}}}}
    spec = {"rules": [{"host": name, "http": {"paths": [path]}}]}
    return {"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": {"name": name}, "spec": spec}


def request(node: Node, host: str) -> tuple[int, str]:
    """From outside the cluster to the node's port 80. The status is 0 if nothing answers within a second."""
    connection = http.client.HTTPConnection(node.ip, 80, timeout=1)
    connection._create_connection = node.lab.lan.connect
    with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
        connection.request("GET", "/", headers={"Host": host})
        response = connection.getresponse()
        return response.status, response.read().decode()
    return 0, ""
