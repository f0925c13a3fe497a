"""`retire` removes a node from the cluster for good."""

import argparse
import asyncio
import contextlib
import os
from dataclasses import replace
from pathlib import Path

from k3s_shutdownd.cli.drain import drain_node, require_nothing_left
from k3s_shutdownd.cli.output import confirm, say
from k3s_shutdownd.cli.progress import Progress
from k3s_shutdownd.core.errors import Error, K3sNotFoundError
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.report import Trigger
from k3s_shutdownd.host.waiting import in_thread, now
from k3s_shutdownd.kube.admin_api import AdminApi
from k3s_shutdownd.node.machine import Machine, this_node
from k3s_shutdownd.node.retire import ask, await_deletion, confirm_dead, data_to_be_lost, retirable
from k3s_shutdownd.shutdown.run import Request
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.paths import Paths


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
        node = await retirable(admin, name, runs_server)
        for loss in await data_to_be_lost(admin, name, machine.volumes if machine and name == own_name else None):
            say(loss)
        consequence = "Drain this node and delete it" if name == own_name else f"Delete {name}"
        membership = ", with its etcd membership" if node.is_etcd_member else ""
        await in_thread(lambda: confirm(f"{consequence} from the cluster for good{membership}?", yes=arguments.yes))
        if machine and view and name == own_name:
            if os.geteuid() != 0:
                raise PermissionError
            request = Request(Trigger.DRAIN, "drain", now(), is_retiring=True)
            require_nothing_left(await drain_node(machine, view, Progress(), request))
        else:
            await confirm_dead(admin, name, say)
        await retirable(admin, name, runs_server)  # The cluster may have changed while we waited.
        await ask(lambda: admin.delete_node(node))
        if machine and name == own_name:
            await machine.systemd.disable(machine.installation.unit)
            Checkpoint(paths).discard()  # Otherwise `resume` would start k3s again.
        await await_deletion(admin, node, arguments.timeout)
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
