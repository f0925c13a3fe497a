"""The other nodes, which only a server can see."""

import contextlib

from k3s_shutdownd.host.retrying import retry_until
from k3s_shutdownd.host.waiting import now, result_within
from k3s_shutdownd.model.config import Config, Switch
from k3s_shutdownd.model.decisions import Decision, stop_in_place
from k3s_shutdownd.model.errors import ApiError, ApiUnavailableError
from k3s_shutdownd.model.nodes import Node
from k3s_shutdownd.model.timing import API_PATIENCE, LOOKUP
from k3s_shutdownd.shutdown.machine import Machine


async def other_nodes(machine: Machine, spare: float = LOOKUP) -> list[Node] | None:
    """None if we can't see them. Only on the only server is that worth a long wait."""
    if machine.admin:
        timeout = min(spare, API_PATIENCE if machine.is_only_server else LOOKUP)
        with contextlib.suppress(ApiError):
            lookup = retry_until(now() + timeout, machine.admin.nodes, ApiUnavailableError)
            nodes = await result_within(timeout, lookup, ApiUnavailableError())
            return [node for node in nodes if node.name != machine.installation.node_name]
    return None


async def decide_on_eviction(config: Config, machine: Machine, spare: float = LOOKUP) -> Decision:
    others = await other_nodes(machine, spare) if config.stop_in_place is Switch.AUTO else None
    return stop_in_place(config, others, is_only_server=machine.is_only_server)
