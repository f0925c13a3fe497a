"""Before a node is removed for good, this module says whether that is allowed and what is lost.

It then sees the removal through.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiRefusedError, ApiUnavailableError, Error
from k3s_shutdownd.core.nodes import Node, objection_to_retiring
from k3s_shutdownd.host.waiting import now, retry_until
from k3s_shutdownd.kube.admin_api import AdminApi
from k3s_shutdownd.node.interfaces import Volumes
from k3s_shutdownd.plan.evidence import all_data_here
from k3s_shutdownd.plan.facts import Facts

T = TypeVar("T")


async def ask(request: Callable[[], Awaitable[T]]) -> T:
    return await retry_until(now() + timeouts.API_PATIENCE, request, ApiUnavailableError)


async def retirable(admin: AdminApi, name: str, runs_server: bool) -> Node:
    """A label can be missing, so what we see running here counts too."""
    nodes = await ask(admin.nodes)
    node = next((node for node in nodes if node.name == name), None)
    if node is None:
        raise Error(f"the cluster has no node named {name}")
    if objection := objection_to_retiring(replace(node, is_server=node.is_server or runs_server), nodes):
        raise Error(f"refusing to retire {name}: {objection}")
    return node


async def data_to_be_lost(admin: AdminApi, name: str, here: Volumes | None) -> list[str]:
    """Returns a sentence for each pod. Only on the node itself can we see that an emptyDir holds no files."""
    on_node = await ask(lambda: admin.pods_on(name))
    pods = [pod for pod in on_node if not (pod.finished or pod.static or pod.controller == "DaemonSet")]
    namespaces = {pod.namespace for pod in pods if pod.is_of_a_deployment}
    deployments = [each for namespace in namespaces for each in await ask(partial(admin.deployments, namespace))]
    volumes = {}
    for claim in {claim for pod in pods for claim in pod.claims}:
        with contextlib.suppress(ApiRefusedError):  # A claim that has been deleted holds nothing.
            volumes[claim] = await ask(partial(admin.claimed_volume, claim))
    facts = Facts(
        other_nodes=[node for node in await ask(admin.nodes) if node.name != name],
        volumes=volumes,
        rollouts={str(each): each.rollout for each in deployments},
        empty_dirs_without_files=await here.empty_dirs_without_files(pods) if here else frozenset(),
    )
    losses = {str(pod): all_data_here(pod, facts) for pod in pods}
    return [f"{pod} loses {' and '.join(data)}." for pod, data in sorted(losses.items()) if data]


async def confirm_dead(admin: AdminApi, name: str, on_wait: Callable[[str], None]) -> None:
    """The lease bears the node's clock, so we watch it stand still: until it expires, and for one renewal at least."""
    lease = await ask(lambda: admin.lease(name))
    if lease is None:
        return
    seconds = min(lease.seconds, max(lease.seconds - lease.age(), lease.seconds / 4 + 2))
    on_wait(f"Watching the lease of {name} for {seconds:.0f} s")
    end = now() + seconds
    while now() < end:
        await asyncio.sleep(timeouts.PAUSE)
        if await ask(lambda: admin.lease(name)) not in (lease, None):
            raise Error(f"{name} is alive: it has just renewed its lease. Run `k3s-shutdownd retire` there")


async def await_deletion(admin: AdminApi, node: Node, timeout: float) -> None:
    deadline = now() + timeout
    while remains := await ask(lambda: admin.node(node.name)):
        if remains.uid != node.uid:
            raise Error(f"{node.name} has registered again; stop k3s there first")
        if now() >= deadline:
            raise Error(
                f"{node.name} is still there, held by the finalizer {', '.join(remains.finalizers) or '(none)'}"
            )
        await asyncio.sleep(timeouts.PAUSE)
