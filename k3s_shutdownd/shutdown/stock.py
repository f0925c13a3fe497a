"""What really runs on the node: the runtime's list, the processes in /proc, and what the API adds to them."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.model.errors import CriError
from k3s_shutdownd.model.pods import Container, Pod
from k3s_shutdownd.model.processes import leaders
from k3s_shutdownd.shutdown.machine import Machine

_CENSUS_LIFETIME = 0.25


@dataclass(frozen=True)
class Stock:
    pods: dict[str, Pod]
    cri_problem: str | None = None
    is_complete: bool = False
    """Whether every container that runs is accounted for."""
    under_runc: Collection[str] = ()
    """The ids of the sandboxes and containers whose processes are children of runc's shim."""

    @property
    def running(self) -> list[Pod]:
        return [pod for pod in self.pods.values() if pod.containers]


async def take_stock(machine: Machine, known: Iterable[Pod], ended: Collection[str] = ()) -> Stock:
    """A busy runtime goes on listing containers for seconds after they have `ended`."""
    pods = {pod.uid: pod for pod in known}
    try:
        found, problem = await machine.cri.pods(pods), None
    except CriError as error:
        found, problem = await machine.containerd.pods_on_file(), str(error)
    processes, members = await machine.processes.scan(), defaultdict(list)
    for process in processes:
        for owner in process.owners:
            members[owner].append(process)
    shims = {process.pid: process for process in processes if machine.processes.runs_runc(process)}
    under_runc = {owner for process in processes if process.parent in shims for owner in process.owners}

    def with_processes(container: Container) -> Container:
        own = leaders(members[container.id])
        return replace(container, processes=own, shim=shims.get(own[0].parent) if own else None)

    for pod in found:
        containers = [with_processes(container) for container in pod.containers if container.id not in ended]
        if problem:  # A bundle outlasts its container.
            containers = [container for container in containers if container.processes]
        pods[pod.uid] = replace(
            pods.get(pod.uid, pod), containers=containers, sandboxes=pod.sandboxes, dead_sandboxes=pod.dead_sandboxes
        )
    return Stock(pods, problem, not problem or machine.installation.has_embedded_containerd, under_runc)


class Census:
    """Keeps up with kubelet, which restarts containers for as long as it runs."""

    def __init__(self, machine: Machine, known: Callable[[], Iterable[Pod]]) -> None:
        self._machine, self._known = machine, known
        self._latest: asyncio.Future[Stock] | None = None
        self._taken = 0.0

    async def containers_of(self, pod: Pod) -> Sequence[Container]:
        """Asks the runtime only if some container isn't known to be running, and once for many pods."""
        alive = {c.name for c in pod.containers if any(map(self._machine.processes.is_alive, c.processes))}
        if len(alive) == len(pod.containers) and alive >= set(pod.container_names):
            return pod.containers
        if self._latest is None or (self._latest.done() and now() > self._taken + _CENSUS_LIFETIME):
            self._latest, self._taken = asyncio.ensure_future(take_stock(self._machine, self._known())), now()
        found = (await asyncio.shield(self._latest)).pods.get(pod.uid)
        return list({c.name: c for c in (*pod.containers, *(found.containers if found else ()))}.values())


def identifiers(pods: Iterable[Pod]) -> set[str]:
    """What the cgroup of one of their processes can be recognised by."""
    return {id_ for pod in pods for id_ in (pod.uid, *pod.sandboxes, *(container.id for container in pod.containers))}
