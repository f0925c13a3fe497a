"""The two exceptions to the usual sequence. `plan` and the shutdown decide them alike."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from k3s_shutdownd.host.retrying import retry_until
from k3s_shutdownd.host.waiting import now, result_within
from k3s_shutdownd.model.config import Config, Switch
from k3s_shutdownd.model.errors import ApiError, ApiUnavailableError
from k3s_shutdownd.model.infrastructure import LONGHORN
from k3s_shutdownd.model.nodes import Node
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.shutdown.machine import Machine

_LOOKUP_TIMEOUT = 3.0


@dataclass(frozen=True)
class Decision:
    setting: str
    applies: bool
    reason: str


def defer_not_ready(config: Config, pods: Iterable[Pod]) -> Decision:
    """Longhorn takes Ready=False for a crash, and may then take volumes from live writers."""
    found = any(rule.matches(pod) for pod in pods for rule in LONGHORN)
    reason = "Longhorn runs here, so Ready=False waits until the volumes are unmounted" if found else "no Longhorn here"
    return _decide("deferNotReady", config.defer_not_ready, found, reason)


async def stop_in_place(config: Config, machine: Machine) -> Decision:
    alone, reason = False, "another node may take the pods"
    if config.stop_in_place is Switch.AUTO:
        others = await other_nodes(machine)
        if others is None and machine.is_only_server:  # Evicting in vain would cost the pods their emptyDirs.
            alone, reason = True, "the only server can't list the other nodes, so no pod is evicted"
        elif others is not None and not any(node.ready and not node.cordoned for node in others):
            alone, reason = True, "no other node could take a pod, so none is evicted"
    return _decide("stopInPlace", config.stop_in_place, alone, reason)


async def other_nodes(machine: Machine) -> list[Node] | None:
    """None if we can't see them, as an agent never can."""
    if machine.admin:
        with contextlib.suppress(ApiError):
            lookup = retry_until(now() + _LOOKUP_TIMEOUT, machine.admin.nodes, ApiUnavailableError)
            nodes = await result_within(_LOOKUP_TIMEOUT, lookup, ApiUnavailableError())
            return [node for node in nodes if node.name != machine.installation.node_name]
    return None


def _decide(setting: str, switch: Switch, detected: bool, reason: str) -> Decision:
    return Decision(setting, switch.resolve(detected), reason if switch is Switch.AUTO else f"set to {switch.value}")
