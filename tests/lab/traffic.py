"""What the clients of Services see: steady requests from one node, and the apps that answer them."""

from __future__ import annotations

import contextlib
import json
import shlex
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from .pod_network import CLUSTER_DNS, forget_unanswered
from .system import GUEST, now, wait
from .traffic_apps import DAEMON, PAIR, SOLO, install, server_spec

if TYPE_CHECKING:
    from .node import Node

__all__ = ["DAEMON", "PAIR", "ROWS", "SOLO", "deploy", "dns", "http", "ingress", "sending", "server_spec"]

RATE = 50
TIMEOUT = 0.9  # A lost SYN is sent again after 1 s, which would hide the loss.
CLIENT = "/run/lab-client.py"


class Target(NamedTuple):
    kind: str
    name: str
    port: int
    namespace: str = "default"


def http(service: str, port: int = 80, namespace: str = "default") -> Target:
    """Through the Service's cluster IP."""
    return Target("http", service, port, namespace)


def ingress(host: str) -> Target:
    """Through Traefik, at the sending node's own address."""
    return Target("ingress", host, 80)


def postgres(service: str) -> Target:
    return Target("postgres", service, 5432)


def dns(name: str = "kubernetes.default.svc.cluster.local") -> Target:
    """Over UDP, from a new port each time, as resolvers ask."""
    return Target("dns", name, 53)


ROWS = {
    "one replica": http(SOLO),
    "through Traefik": ingress(SOLO),
    "DNS": dns(),
    "two replicas": http(PAIR),
    "DaemonSet": http(DAEMON),
}


def deploy(victim: Node) -> dict[str, Target]:
    """The stock workloads and the apps of `ROWS`, placed as by `traffic_apps.place`."""
    install(victim)
    return dict(ROWS)


class Traffic:
    """Requests count by when they were sent, on the clock of `now`, from `began` on."""

    def __init__(self, names: Iterable[str], rate: float) -> None:
        self.rate = rate
        self.began, self.ended = 0.0, float("inf")
        self._results: dict[str, list[tuple[float, str]]] = {name: [] for name in names}
        self._complaints: list[str] = []

    def sent(self, name: str) -> int:
        return len(self._counted(name))

    def failures(self, name: str) -> list[float]:
        return sorted(at for at, error in self._counted(name) if error)

    def errors(self, name: str) -> dict[str, int]:
        """How often each of "timeout", "ECONNREFUSED", "502" and the like came up."""
        return dict(Counter(error for _, error in self._counted(name) if error))

    def outages(self) -> dict[str, float]:
        """Seconds' worth of failed requests."""
        return {name: len(self.failures(name)) / self.rate for name in self._results}

    def wait_working(self, timeout: float = 60, steady: float = 0.5) -> None:
        """Until every target has answered all requests for `steady` seconds."""

        def works(name: str, since: float) -> bool:
            outcomes = [error for at, error in self._results[name][-round(10 * self.rate) :] if at >= since]
            return len(outcomes) >= int(steady * self.rate) and not any(outcomes)

        def working() -> bool:
            self._check()
            since = now() - TIMEOUT - steady  # Later requests may yet time out.
            return since >= called and all(works(name, since) for name in self._results)

        called = now()
        try:
            wait(working, timeout, "steady answers")
        except TimeoutError as error:
            raise TimeoutError(f"{error}: { {name: self.errors(name) for name in self._results} }") from None

    def _counted(self, name: str) -> list[tuple[float, str]]:
        return [result for result in self._results[name] if self.began <= result[0] <= self.ended]

    def _record(self, lines: Iterable[str]) -> None:
        results = list(self._results.values())
        for line in lines:
            try:
                index, at, error = line.split()
                results[int(index)].append((float(at), "" if error == "-" else error))
            except ValueError:
                self._complaints.append(line)
        self._complaints.append("The client has exited.")

    def _check(self) -> None:
        if self._complaints:
            raise RuntimeError("".join(self._complaints))

    def _finish(self) -> None:
        def complete() -> bool:
            self._check()
            return all(results[-1][0] > self.ended + TIMEOUT for results in self._results.values())

        self.ended = now()
        wait(complete, 30, "end of the last requests")


@contextlib.contextmanager
def sending(node: Node, targets: dict[str, Target], rate: float = RATE) -> Iterator[Traffic]:
    """From a node that stays up. The block starts once all targets work, and after it every request has its outcome."""
    node.put(CLIENT, (GUEST / "client.py").read_bytes())
    resolved = [_resolve(node, target) for target in targets.values()]
    _wait_for_rules(node, {address for _, address, _, _ in resolved} - {node.ip})
    client = node.spawn(f"exec nice -n -20 python3 {CLIENT} {rate} {TIMEOUT} {shlex.quote(json.dumps(resolved))}")
    traffic = Traffic(targets, rate)
    reader = threading.Thread(target=traffic._record, args=(client.stdout,), daemon=True)
    reader.start()
    try:
        traffic.wait_working()
        forget_unanswered(node.netns)
        traffic.began = now()
        yield traffic
        traffic._finish()
    finally:
        client.kill()
        client.wait(30)
        reader.join(30)
        client.stdout.close()


def _wait_for_rules(node: Node, cluster_ips: set[str]) -> None:
    """conntrack remembers a request that precedes kube-proxy's rule, and then loses others from the same port."""

    def all_are_translated() -> bool:
        rules = node.sh("iptables-save -t nat")
        return all(f"-d {address}/32 " in rules for address in cluster_ips)

    wait(all_are_translated, 60, "kube-proxy's rules")


def _resolve(node: Node, target: Target) -> tuple[str, str, int, str]:
    if target.kind == "dns":
        return "dns", CLUSTER_DNS, target.port, target.name
    if target.kind == "ingress":
        return "http", node.ip, target.port, target.name
    address = node.lab.get("service", target.name, target.namespace)["spec"]["clusterIP"]
    return target.kind, address, target.port, "postgres" if target.kind == "postgres" else target.name
