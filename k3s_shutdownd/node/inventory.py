"""The inventory says what really runs on the node: by the runtime's list, by /proc, and by what the API adds."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import CriError
from k3s_shutdownd.core.pods import Container, Pod
from k3s_shutdownd.core.processes import leaders
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.node.interfaces import Containerd, Cri, Processes


@dataclass(frozen=True)
class Inventory:
    pods: Sequence[Pod] = ()
    cri_problem: str | None = None
    is_complete: bool = False
    """Every container that runs is accounted for."""
    under_runc: Collection[str] = ()
    """These are the ids of the sandboxes and containers whose processes are children of runc's shim."""
    took: float = 0
    scan_took: float = 0

    @property
    def shows_starvation(self) -> bool:
        """The scan of /proc waits for nothing but the processor."""
        return self.took >= timeouts.SETTLE and self.scan_took >= timeouts.STARVED_SCAN

    @property
    def running(self) -> list[Pod]:
        return [pod for pod in self.pods if pod.containers]


@dataclass(frozen=True)
class PodFinder:
    cri: Cri
    containerd: Containerd
    processes: Processes
    has_embedded_containerd: bool
    """Only then do the runtime's files show every container."""

    async def take_inventory(self, known: Iterable[Pod], cri_problem: str | None = None) -> Inventory:
        """With a `cri_problem`, the runtime is known to be gone, and isn't waited for."""
        pods, began = {pod.uid: pod for pod in known}, now()
        found, problem = await self._list(pods, cri_problem)
        scan_began, processes = now(), await self.processes.scan()
        scan_took, members = now() - scan_began, defaultdict(list)
        for process in processes:
            for owner in process.owners:
                members[owner].append(process)
        shims = {process.pid: process for process in processes if self.processes.runs_runc(process)}
        under_runc = {owner for process in processes if process.parent in shims for owner in process.owners}

        def with_processes(container: Container) -> Container:
            own = leaders(members[container.id])
            return replace(container, processes=own, shim=shims.get(own[0].parent) if own else None)

        def runs(container: Container) -> bool:
            """A bundle outlasts its container, and so does a busy runtime's list. Only a virtual machine hides one."""
            return bool(container.processes) or not (problem or container.sandbox in under_runc)

        for pod in found:
            containers = list(filter(runs, map(with_processes, pod.containers)))
            pods[pod.uid] = replace(
                pods.get(pod.uid, pod),
                containers=containers,
                sandboxes=pod.sandboxes,
                dead_sandboxes=pod.dead_sandboxes,
            )
        is_complete = not problem or self.has_embedded_containerd
        return Inventory(list(pods.values()), problem, is_complete, under_runc, now() - began, scan_took)

    async def _list(self, known: dict[str, Pod], problem: str | None) -> tuple[list[Pod], str | None]:
        if problem is None:
            try:
                return await self.cri.pods(known), None
            except CriError as error:
                problem = str(error)
        return await self.containerd.pods_on_file(), problem


def identifiers(pods: Iterable[Pod]) -> set[str]:
    """Returns the ids by which the cgroup of one of their processes can be recognised."""
    return {id_ for pod in pods for id_ in (pod.uid, *pod.sandboxes, *(container.id for container in pod.containers))}
