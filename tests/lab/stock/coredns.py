"""Cluster DNS with k3s's settings: one replica, which exits at its signal."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..network import GATEWAY
from ..pod_network import API_SERVICE, CLUSTER_DNS
from ..workloads import mount, rule, service_account
from .parts import NAMESPACE, deployment, probe, program_pod, system_object

if TYPE_CHECKING:
    from ..cluster import Lab
    from ..node import Node

LABELS = {"k8s-app": "kube-dns"}
PORTS = (("dns", 53, "UDP"), ("dns-tcp", 53, "TCP"), ("metrics", 9153, "TCP"))
# The nodes have no resolver to forward to, so other names go to the lab's switch, which refuses them.
COREFILE = f""".:53 {{
    errors
    health
    ready
    kubernetes cluster.local in-addr.arpa ip6.arpa {{
        pods insecure
        fallthrough in-addr.arpa ip6.arpa
    }}
    hosts /etc/coredns/NodeHosts {{
        ttl 60
        reload 15s
        fallthrough
    }}
    prometheus :9153
    forward . {GATEWAY}
    cache 30
    loop
    reload
    loadbalance
}}
"""


def install(lab: Lab) -> None:
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule"}
    pod = program_pod(
        lab,
        "coredns",
        "-conf /etc/coredns/Corefile",
        dnsPolicy="Default",
        nodeSelector={"kubernetes.io/os": "linux"},
        topologySpreadConstraints=[{**spread, "labelSelector": {"matchLabels": LABELS}}],
    )
    mount(pod, "/etc/coredns", {"configMap": {"name": "coredns"}}, readOnly=True)
    pod["containers"][0].update(
        ports=[{"name": name, "containerPort": port, "protocol": protocol} for name, port, protocol in PORTS],
        resources={"requests": {"cpu": "100m", "memory": "70Mi"}, "limits": {"memory": "170Mi"}},
        livenessProbe=probe("/health", 8080, initialDelaySeconds=60),
        readinessProbe=probe("/ready", 8181, periodSeconds=2),
    )
    files = {"Corefile": COREFILE, "NodeHosts": "".join(f"{node.ip} {name}\n" for name, node in lab.nodes.items())}
    ports = [{"name": name, "port": port, "protocol": protocol} for name, port, protocol in PORTS]
    service = {"selector": LABELS, "clusterIP": CLUSTER_DNS, "ports": ports}
    reads = (rule("", "endpoints services pods namespaces"), rule("discovery.k8s.io", "endpointslices"))
    lab.apply(
        *service_account("coredns", *reads, namespace=NAMESPACE),
        system_object("v1", "ConfigMap", "coredns", {}, data=files),
        system_object("v1", "Service", "kube-dns", LABELS, spec=service),
        deployment("coredns", LABELS, pod, maxUnavailable=1),
    )


def wait_serving(lab: Lab) -> None:
    def answers(node: Node) -> bool:
        lookup = f"timeout 1 busybox nslookup -type=a kubernetes.default.svc.cluster.local {CLUSTER_DNS}"
        return f"Address: {API_SERVICE}\n" in node.sh(lookup, check=False)

    lab.wait(lambda: lab.get("deployment", "coredns", NAMESPACE)["status"].get("readyReplicas"), 90, "ready CoreDNS")
    lab.wait(lambda: all(answers(node) for node in lab.nodes.values() if node.is_on), 30, "answer from CoreDNS")
