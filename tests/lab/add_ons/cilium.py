"""A proxy for Services that runs in a pod, and so outlives k3s: real kube-proxy, labelled as Cilium's agent."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .. import pod_network
from ..workloads import Object, host_path, mount, on_node, pod_spec, workload

if TYPE_CHECKING:
    from ..node import Node


def agent_on(node: Node) -> Object:
    """k3s must run with --disable-kube-proxy there."""
    proxy = " ".join([*pod_network.kube_proxy(node), f"--master=https://{node.lab.servers[0].ip}:6443"])
    setup = f"chroot /node /usr/bin/env PATH=/usr/local/bin:/usr/sbin:/usr/bin {proxy} & proxy=$!"
    spec = pod_spec(setup=setup, teardown="kill -KILL $proxy", hostNetwork=True, nodeSelector=on_node(node.name))
    spec["containers"][0]["securityContext"] = {"privileged": True}
    mount(spec, "/node", host_path("/"), mountPropagation="HostToContainer")
    return workload("DaemonSet", "cilium", spec, labels={"k8s-app": "cilium"})
