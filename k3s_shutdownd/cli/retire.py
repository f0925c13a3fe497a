"""`retire`."""

import argparse
import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from k3s_shutdownd.cli.drain import drain_node, require_nothing_left
from k3s_shutdownd.cli.output import confirm, say
from k3s_shutdownd.cli.progress import LiveProgress
from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiRefusedError, ApiUnavailableError, Error, K3sNotFoundError
from k3s_shutdownd.core.nodes import Node, objection_to_retiring
from k3s_shutdownd.core.report import Trigger
from k3s_shutdownd.host.waiting import in_thread, now, retry_until
from k3s_shutdownd.kube.admin_api import AdminApi
from k3s_shutdownd.node.machine import Machine, this_node
from k3s_shutdownd.plan.data import all_data_here
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.shutdown.run import Request
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.paths import Paths

T = TypeVar("T")


def retire(arguments: argparse.Namespace, paths: Paths) -> int:
    asyncio.run(_retire(arguments, paths))
    return 0


async def _retire(arguments: argparse.Namespace, paths: Paths) -> None:
    async with contextlib.AsyncExitStack() as stack:
        machine = view = None
        try:
            machine, view = await stack.enter_async_context(this_node(paths))
        except (K3sNotFoundError, PermissionError):
            if not arguments.node:  # Another node can be retired from anywhere.
                raise
        own_name = machine.installation.node_name if machine else None
        name = arguments.node or own_name
        if not name:
            raise Error("this node has never joined a cluster")
        admin = AdminApi(_kubeconfig(arguments, machine), machine.api.other_servers if machine else tuple)
        stack.push_async_callback(admin.close)

        runs_server = bool(machine and name == own_name and machine.installation.is_server)
        node = await _retirable(admin, name, runs_server)
        for loss in await _data_to_be_lost(admin, name, machine if name == own_name else None):
            say(loss)
        consequence = "Drain this node and delete it" if name == own_name else f"Delete {name}"
        membership = ", with its etcd membership" if node.is_etcd_member else ""
        await in_thread(lambda: confirm(f"{consequence} from the cluster for good{membership}?", yes=arguments.yes))
        if machine and view and name == own_name:
            if os.geteuid() != 0:
                raise PermissionError
            request = Request(Trigger.DRAIN, "drain", now(), is_retiring=True)
            require_nothing_left(await drain_node(machine, view, LiveProgress(), request))
        else:
            await _confirm_dead(admin, name)
        await _retirable(admin, name, runs_server)  # The cluster may have changed while we waited.
        await _ask(lambda: admin.delete_node(node))
        if machine and name == own_name:
            await machine.systemd.disable(machine.installation.unit)
            Checkpoint(paths).discard()  # Or `resume` would start k3s again.
        await _await_deletion(admin, node, arguments.timeout)
        say(_farewell(replace(node, is_server=node.is_server or runs_server), is_this_node=name == own_name))


def _farewell(node: Node, *, is_this_node: bool) -> str:
    state = "k3s is stopped and disabled; uninstall it" if is_this_node else "Uninstall k3s there before it boots"
    risk = "it may found a new, empty cluster" if node.is_server else "it joins again"
    return f"{node.name} is gone from the cluster. {state}. If it starts, {risk}."


def _kubeconfig(arguments: argparse.Namespace, machine: Machine | None) -> Path:
    given = arguments.kubeconfig or os.environ.get("KUBECONFIG", "").split(os.pathsep)[0]
    found = Path(given) if given else machine and machine.installation.admin_kubeconfig
    if not found:
        raise Error("this needs admin credentials: run it as root on a server, or pass --kubeconfig")
    if not found.is_file():
        raise Error(f"there is no kubeconfig at {found}")
    return found


async def _ask(request: Callable[[], Awaitable[T]]) -> T:
    return await retry_until(now() + timeouts.API_PATIENCE, request, ApiUnavailableError)


async def _retirable(admin: AdminApi, name: str, runs_server: bool) -> Node:
    """A label can be missing, so what we see running here counts too."""
    nodes = await _ask(admin.nodes)
    node = next((node for node in nodes if node.name == name), None)
    if node is None:
        raise Error(f"the cluster has no node named {name}")
    if objection := objection_to_retiring(replace(node, is_server=node.is_server or runs_server), nodes):
        raise Error(f"refusing to retire {name}: {objection}")
    return node


async def _data_to_be_lost(admin: AdminApi, name: str, machine: Machine | None) -> list[str]:
    """A sentence for each pod. Only on the node itself can we see that an emptyDir holds no files."""
    on_node = await _ask(lambda: admin.pods_on(name))
    pods = [pod for pod in on_node if not (pod.finished or pod.static or pod.controller == "DaemonSet")]
    namespaces = {pod.namespace for pod in pods if pod.is_of_a_deployment}
    deployments = [each for namespace in namespaces for each in await _ask(partial(admin.deployments, namespace))]
    volumes = {}
    for claim in {claim for pod in pods for claim in pod.claims}:
        with contextlib.suppress(ApiRefusedError):  # A claim that has been deleted holds nothing.
            volumes[claim] = await _ask(partial(admin.claimed_volume, claim))
    facts = Facts(
        other_nodes=[node for node in await _ask(admin.nodes) if node.name != name],
        volumes=volumes,
        rollouts={str(each): each.rollout for each in deployments},
        empty_dirs_without_files=await machine.volumes.empty_dirs_without_files(pods) if machine else frozenset(),
    )
    losses = {str(pod): all_data_here(pod, facts) for pod in pods}
    return [f"{pod} loses {' and '.join(data)}." for pod, data in sorted(losses.items()) if data]


async def _confirm_dead(admin: AdminApi, name: str) -> None:
    """The lease bears the node's clock, so we watch it stand still: until it expires, and for one renewal at least."""
    lease = await _ask(lambda: admin.lease(name))
    if lease is None:
        return
    seconds = min(lease.seconds, max(lease.seconds - lease.age(), lease.seconds / 4 + 2))
    say(f"Watching the lease of {name} for {seconds:.0f} s")
    end = now() + seconds
    while now() < end:
        await asyncio.sleep(timeouts.PAUSE)
        if await _ask(lambda: admin.lease(name)) not in (lease, None):
            raise Error(f"{name} is alive: it has just renewed its lease. Run `k3s-shutdownd retire` there")


async def _await_deletion(admin: AdminApi, node: Node, timeout: float) -> None:
    deadline = now() + timeout
    while remains := await _ask(lambda: admin.node(node.name)):
        if remains.uid != node.uid:
            raise Error(f"{node.name} has registered again; stop k3s there first")
        if now() >= deadline:
            raise Error(
                f"{node.name} is still there, held by the finalizer {', '.join(remains.finalizers) or '(none)'}"
            )
        await asyncio.sleep(timeouts.PAUSE)
