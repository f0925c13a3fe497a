"""Whether the replacements of a pod that has no probe listen yet. Kubernetes calls them ready as soon as they run."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from ipaddress import ip_address

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.processes import Address
from k3s_shutdownd.core.services import Endpoint
from k3s_shutdownd.node.interfaces import Processes, Proxy
from k3s_shutdownd.plan.facts import Facts


class Listeners:
    def __init__(self, processes: Processes, facts: Callable[[], Facts], pod: Pod) -> None:
        self._processes, self._facts, self._pod = processes, facts, pod
        self._at_first = self._endpoints()
        self._ports: set[tuple[int, int]] | None = None
        """Those on which the old pod listens, each with its IP version."""
        self._accepted: set[Address] = set()

    @property
    def all_listen(self) -> bool:
        return self._ports is not None and not self._silent()

    async def watch(self) -> None:
        """Each address gets one connection at most, since some servers ban a client that keeps hanging up."""
        # A Service may name ports that are UDP, or on which nothing ever listens. The old pod shows which count.
        own = {address for each in self._at_first if each.pod == self._pod.object_uid for address in each.addresses}
        self._ports = set(map(_port_and_version, await _accepting(self._processes, own)))
        while True:
            self._accepted |= await _accepting(self._processes, self._silent())
            await asyncio.sleep(timeouts.POLL)

    def _silent(self) -> set[Address]:
        older = {each.pod for each in self._at_first}
        new = (each for each in self._endpoints() if each.pod not in older)
        addresses = {
            address for each in new if each.name.startswith(self._pod.name_prefix) for address in each.addresses
        }
        return {address for address in addresses - self._accepted if _port_and_version(address) in (self._ports or ())}

    def _endpoints(self) -> list[Endpoint]:
        services = self._facts().services_of(self._pod)
        return [each for service in services for each in service.endpoints if each.ready]


async def replacements_listen(proxy: Proxy | None, processes: Processes, orphan: Pod) -> bool:
    """As a server sees it, once the old pod has stopped and shows no ports. So any one port of each will do."""
    if orphan.has_probe or proxy is None:
        return True
    services = [each for each in await proxy.services([orphan]) if each.selects(orphan) and each.has_tcp_port]
    by_pod: dict[str, set[Address]] = defaultdict(set)
    for endpoint in (each for service in services for each in service.endpoints if each.ready):
        if endpoint.pod != orphan.object_uid and endpoint.name.startswith(orphan.name_prefix):
            by_pod[endpoint.pod] |= endpoint.addresses
    accepting = [await _accepting(processes, addresses) for addresses in by_pod.values()]
    return all(accepting) if accepting else not services


async def _accepting(processes: Processes, addresses: set[Address]) -> set[Address]:
    asked = sorted(addresses)
    answers = await asyncio.gather(*(processes.accepts(*address) for address in asked))
    return {address for address, accepts in zip(asked, answers, strict=True) if accepts}


def _port_and_version(address: Address) -> tuple[int, int]:
    return address[1], ip_address(address[0]).version
