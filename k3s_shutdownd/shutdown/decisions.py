"""The two exceptions to the usual sequence. `plan` and the shutdown decide them alike."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from k3s_shutdownd.adapters.waiting import result_within
from k3s_shutdownd.model.config import Config, Switch
from k3s_shutdownd.model.errors import ApiError, ApiUnavailableError
from k3s_shutdownd.model.infrastructure import LONGHORN
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.shutdown.machine import Machine

_LOOKUP_TIMEOUT = 1.0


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
    """Only a server can see the other nodes. An agent has at least its server for company."""
    alone = False
    if config.stop_in_place is Switch.AUTO and machine.admin:
        with contextlib.suppress(ApiError):
            nodes = await result_within(_LOOKUP_TIMEOUT, machine.admin.nodes(), ApiUnavailableError())
            alone = not any(n.ready and not n.cordoned and n.name != machine.installation.node_name for n in nodes)
    reason = "no other node could take a pod, so none is evicted" if alone else "another node may take the pods"
    return _decide("stopInPlace", config.stop_in_place, alone, reason)


def _decide(setting: str, switch: Switch, detected: bool, reason: str) -> Decision:
    return Decision(setting, switch.resolve(detected), reason if switch is Switch.AUTO else f"set to {switch.value}")
