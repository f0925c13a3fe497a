"""`status --all` shows what each node's daemon has published on its Node."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import replace

from k3s_shutdownd.cli.output import (
    Cell,
    Style,
    Styled,
    local_time,
    print_json,
    say,
    styled_result,
    table,
    warn,
)
from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, Error
from k3s_shutdownd.core.messages import LastShutdown, RebootWait
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.schema import Json, Schema
from k3s_shutdownd.core.text import a_few, counted
from k3s_shutdownd.host.waiting import now, retry_until
from k3s_shutdownd.node.machine import this_node
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.run_files import read_status

_NODES_NAMED = 5


def show_all(paths: Paths, *, as_json: bool) -> bool:
    """Returns whether every node is protected."""
    nodes = sorted(asyncio.run(_list_nodes(paths)), key=lambda node: node.name)
    for complaint in filter(None, (node.complaint for node in nodes)):
        warn(complaint)
    if as_json:
        print_json("ClusterStatus", {"nodes": list(map(_as_json, nodes))})
    else:
        say(_headline(nodes))
        say()
        table(("NODE", "STATE", "VERSION", "PROTECTION", "REBOOT", "LAST SHUTDOWN"), map(_cells, nodes))
        if remarks := [(f"{node.name}:", remark) for node in nodes for remark in _remarks(node)]:
            say()
            table((), remarks)
    return not _unprotected(nodes)


def _unprotected(nodes: Sequence[Node]) -> list[str]:
    return [node.name for node in nodes if _protection(node) not in ("protected", "observing")]


def _headline(nodes: Sequence[Node]) -> str:
    in_service = sum(_node_state(node) in ("in-service", "waiting-to-reboot") for node in nodes)
    due = [node.name for node in nodes if _reboot_settings(node)[0]]
    reboots = f" A reboot is required on {a_few(due, _NODES_NAMED)}." if due else ""
    at_risk = f" Not protected: {a_few(names, _NODES_NAMED)}." if (names := _unprotected(nodes)) else ""
    return f"{in_service} of {counted(len(nodes), 'node')} in service.{at_risk}{reboots}"


async def _list_nodes(paths: Paths) -> list[Node]:
    async with this_node(paths) as (machine, _):
        if machine.proxy is None:
            raise Error("the nodes can't be listed, since k3s hasn't joined a cluster")
        try:
            # An API server that has just started refuses everybody, until it has loaded its roles.
            nodes = await retry_until(now() + timeouts.LOOKUP, machine.proxy.nodes, ApiError)
        except ApiError as error:
            raise Error(f"the nodes can't be listed; the API may be down or still starting ({error})") from error
    return [_as_it_is_here(node, paths) if node.name == machine.installation.node_name else node for node in nodes]


def _as_it_is_here(node: Node, paths: Paths) -> Node:
    """A daemon that was killed has had no chance to take its word back."""
    if node.daemon_status and read_status(paths) is None:
        return replace(node, daemon_status=replace(node.daemon_status, protection="unprotected"))
    return node


def _node_state(node: Node) -> str:
    for applies, state in (
        (node.maintenance, "maintenance"),
        (node.is_unreachable, "down"),
        (node.is_going_down, "going-down"),
        (node.cordon_record, "returning"),
        (not node.ready, "down"),
        (node.is_returning, "returning"),
        (node.cordoned, "cordoned"),
        (node.reboot, "waiting-to-reboot"),
    ):
        if applies:
            return state
    return "in-service"


def _protection(node: Node) -> str:
    if node.daemon_status is None:
        return "unknown"
    return node.daemon_status.protection if node.daemon_status.boot_id == node.boot_id else "unprotected"


def _reboot_settings(node: Node) -> tuple[bool | None, bool | None]:
    """Returns whether one is required, and whether the timer is on.

    What a daemon said in an earlier boot no longer holds.
    """
    status = node.daemon_status
    return (status.reboot_required, status.reboot_timer) if status and status.boot_id == node.boot_id else (None, None)


def _remarks(node: Node) -> Iterator[str]:
    if node.maintenance:
        yield f"under maintenance: {node.maintenance}"
    if node.hold:
        yield f"held: {node.hold}"
    waiting = node.reboot.waiting if node.reboot else None
    if node.holds_reboot_lock:
        yield "has the reboot lock" + (f"; {waiting.detail}" if waiting else "")
    elif waiting:
        yield f"its reboot waits: {waiting.detail}"


def _is_result_pending(node: Node) -> bool:
    """The API went before its shutdown had ended, so we hear of that only after its boot."""
    last = node.daemon_status.last if node.daemon_status else None
    shutdown_id = node.cordon_record.shutdown_id if node.cordon_record else ""
    return bool(node.daemon_status and shutdown_id and (last is None or last.id != shutdown_id))


def _as_json(node: Node) -> Json:
    last = node.daemon_status.last if node.daemon_status else None
    (required, timer), waiting = _reboot_settings(node), node.reboot.waiting if node.reboot else None
    return {
        "node": node.name,
        "state": _node_state(node),
        "stage": node.stage,
        "version": node.daemon_status and node.daemon_status.version,
        "protection": _protection(node),
        "lastShutdown": last and Schema[LastShutdown](LastShutdown).dump(last),
        "resultPending": _is_result_pending(node),
        "hold": node.hold,
        "maintenance": node.maintenance,
        "reboot": {
            "required": required,
            "timer": timer,
            "hasLock": node.holds_reboot_lock,
            "waiting": waiting and Schema[RebootWait](RebootWait).dump(waiting),
        },
    }


def _reboot_in_words(node: Node) -> Cell:
    required, timer = _reboot_settings(node)
    if node.reboot:
        return "under way" if node.holds_reboot_lock else "queued"
    if required:
        return Styled("required" + {True: ", timer on", False: ", timer off", None: ""}[timer], Style.DOUBTFUL)
    return "-" if required is None else "not required"


def _cells(node: Node) -> tuple[Cell, ...]:
    last, protection = node.daemon_status.last if node.daemon_status else None, _protection(node)
    shutdown: Cell = "-"
    if _is_result_pending(node):
        shutdown = "under way" if node.stage == "draining" else "not heard yet"
    elif last:
        shutdown = styled_result(last.result, f", {local_time(last.started_at)}")
    version = node.daemon_status.version if node.daemon_status else "-"
    style = Style.GOOD if protection == "protected" else Style.DOUBTFUL
    state = node.stage if node.stage and not node.maintenance else _node_state(node).replace("-", " ")
    return node.name, state, version, Styled(protection, style), _reboot_in_words(node), shutdown
