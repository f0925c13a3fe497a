"""What really runs on the node: the runtime's list, the processes in /proc, and what the API adds to them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from k3s_shutdownd.model.errors import CriError
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.model.processes import leaders
from k3s_shutdownd.shutdown.machine import Machine


@dataclass(frozen=True)
class Stock:
    pods: dict[str, Pod]
    cri_problem: str | None = None
    is_complete: bool = False
    """Whether every container that runs is accounted for."""

    @property
    def running(self) -> list[Pod]:
        return [pod for pod in self.pods.values() if pod.containers]


async def take_stock(machine: Machine, known: Iterable[Pod]) -> Stock:
    pods = {pod.uid: pod for pod in known}
    try:
        found, problem = await machine.cri.pods(pods), None
    except CriError as error:
        found, problem = await machine.containerd.pods_on_file(), str(error)
    members = defaultdict(list)
    for process in await machine.processes.scan():
        for owner in process.owners:
            members[owner].append(process)
    for pod in found:
        containers = [replace(container, processes=leaders(members[container.id])) for container in pod.containers]
        if problem:  # A bundle outlasts its container.
            containers = [container for container in containers if container.processes]
        pods[pod.uid] = replace(pods.get(pod.uid, pod), containers=containers, sandboxes=pod.sandboxes)
    return Stock(pods, problem, is_complete=not problem or machine.installation.has_embedded_containerd)


def identifiers(pods: Iterable[Pod]) -> set[str]:
    """What the cgroup of one of their processes can be recognised by."""
    return {id_ for pod in pods for id_ in (pod.uid, *pod.sandboxes, *(container.id for container in pod.containers))}
