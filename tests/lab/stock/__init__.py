"""What a fresh k3s runs: CoreDNS, Traefik behind ServiceLB, and the local-path StorageClass.

A test asks for them, and `Lab.clear` removes them. Their pods are in kube-system, and record `start`, `signal` and
`clean` like any other.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..workloads import scheduling_on
from . import coredns, local_path, servicelb, traefik
from .local_path import local_claim
from .parts import NAMESPACE
from .traefik import ingress

if TYPE_CHECKING:
    from ..node import Node

__all__ = ["NAMESPACE", "deploy", "ingress", "local_claim"]


def deploy(node: Node, with_traefik: bool = True) -> None:
    """CoreDNS and Traefik start on this node, and aren't pinned to it. Returns when they answer on every node."""
    lab = node.lab
    with scheduling_on(node):
        local_path.install(lab)
        coredns.install(lab)
        if with_traefik:
            traefik.install(lab)
            servicelb.install(lab, "traefik", NAMESPACE)
        coredns.wait_serving(lab)
        if with_traefik:
            traefik.wait_serving(lab)
