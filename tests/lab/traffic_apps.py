"""The apps that `traffic` sends requests to, and where their pods run."""

from __future__ import annotations

import contextlib
import shlex
from datetime import datetime
from typing import TYPE_CHECKING, Any

from . import stock
from .api import ApiError, is_ready, url
from .stock import coredns, traefik
from .system import GUEST, from_wall_clock, now
from .workloads import Object, pod_spec, scheduling_on, service, with_node_programs, workload

if TYPE_CHECKING:
    from .cluster import Lab
    from .node import Node

SOLO, PAIR, DAEMON = "solo", "pair", "daemon"
SINGLES = ({"app": SOLO}, coredns.LABELS, traefik.LABELS)
SERVICELB = {stock.servicelb.SERVICE_NAME: "traefik"}


def server_spec(startup: float | str = 2, teardown: str = ":", **spec: Any) -> Object:
    """Serves its name on port 80 from `startup` seconds after its `start` until its `signal`. It has no preStop hook.

    The other arguments are those of `pod_spec`.
    """
    program = shlex.quote((GUEST / "web.py").read_text())
    setup = f"(sleep {startup}; exec /usr/bin/python3 -IBSc {program}) & server=$!"
    pod = with_node_programs(pod_spec(prestop=False, setup=setup, teardown=f"kill -KILL $server; {teardown}", **spec))
    pod["containers"][0]["readinessProbe"] = {"httpGet": {"path": "/", "port": 80}, "periodSeconds": 1}
    return pod


def install(victim: Node) -> None:
    lab = victim.lab
    with scheduling_on(victim):
        lab.apply(
            workload("Deployment", SOLO, server_spec()),
            workload("Deployment", PAIR, server_spec(), 2),
            workload("DaemonSet", DAEMON, server_spec()),
            *map(service, (SOLO, PAIR, DAEMON)),
            stock.ingress(SOLO),
        )
        stock.deploy(victim)
    place(victim)


def place(victim: Node) -> None:
    """Moves the one-replica app, CoreDNS, Traefik and just one of the pair to this node, and waits until all are ready.

    None is pinned there. The other nodes that are on must be schedulable.
    """
    lab = victim.lab
    _delete(lab, [pod for pod in lab.pods() if _has_ended(pod)])
    strays = [pod for labels in SINGLES for pod in _scheduled(lab, labels, 1) if _node(pod) != victim.name]
    pair = _scheduled(lab, {"app": PAIR}, 2)
    here = [pod for pod in pair if _node(pod) == victim.name]
    if strays := strays + ([] if here else pair[:1]):
        with scheduling_on(victim):
            _replace(lab, strays)
    if len(here) == 2:
        lab.cordon(victim.name)
        _replace(lab, here[:1])
        lab.cordon(victim.name, False)

    def settled() -> bool:
        pods = lab.pods()
        # A change to a pod makes kubelet probe it at once, which saves most of Traefik's period of 10 s.
        for pod in _matching(pods, traefik.LABELS):
            if not is_ready(pod):
                lab.api("PATCH", _url(pod), {"metadata": {"annotations": {"lab.test/probe": str(now())}}})
        return in_service(lab) and not any("deletionTimestamp" in pod["metadata"] for pod in pods)

    lab.wait(settled, 120, f"ready pods on {victim.name}", 0.4)


def in_service(lab: Lab, rebooted: Node | None = None, since: float = 0) -> bool:
    """Whether each workload has just its replicas, all ready.

    The status of a pod on a node that has been off is stale, until it shows containers that started `since` the boot.
    """

    def serves(pod: Object) -> bool:
        if not is_ready(pod) or not rebooted or _node(pod) != rebooted.name:
            return is_ready(pod)
        starts = [status["state"].get("running", {}).get("startedAt") for status in pod["status"]["containerStatuses"]]
        # The timestamps are rounded down to seconds.
        return all(start and _time(start) > since - 1 for start in starts)

    pods, nodes = lab.pods(), sum(node.is_on for node in lab.nodes.values())
    wanted = [*((labels, 1) for labels in SINGLES), ({"app": PAIR}, 2), ({"app": DAEMON}, nodes), (SERVICELB, nodes)]
    return all(list(map(serves, _matching(pods, labels))) == [True] * count for labels, count in wanted)


def _replace(lab: Lab, pods: list[Object]) -> None:
    _delete(lab, pods)
    for labels in SINGLES:
        _scheduled(lab, labels, 1)
    _scheduled(lab, {"app": PAIR}, 2)


def _scheduled(lab: Lab, labels: Object, count: int) -> list[Object]:
    def bound() -> list[Object] | None:
        pods = _matching(lab.pods(), labels)
        return pods if len(pods) == count and all(map(_node, pods)) else None

    return lab.wait(bound, 60, f"{count} scheduled pods with {labels}")


def _delete(lab: Lab, pods: list[Object]) -> None:
    for pod in pods:
        with contextlib.suppress(ApiError):  # its controller may be quicker
            lab.api("DELETE", _url(pod), {"gracePeriodSeconds": 1})


def _matching(pods: list[Object], labels: Object) -> list[Object]:
    live = [pod for pod in pods if not _has_ended(pod) and "deletionTimestamp" not in pod["metadata"]]
    return [pod for pod in live if labels.items() <= pod["metadata"].get("labels", {}).items()]


def _has_ended(pod: Object) -> bool:
    return pod["status"]["phase"] in ("Failed", "Succeeded")


def _node(pod: Object) -> str:
    return pod["spec"].get("nodeName", "")


def _url(pod: Object) -> str:
    return url("pod", pod["metadata"]["name"], pod["metadata"]["namespace"])


def _time(stamp: str) -> float:
    return from_wall_clock(datetime.fromisoformat(stamp.replace("Z", "+00:00")).timestamp())
