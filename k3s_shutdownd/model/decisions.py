"""The two exceptions to the usual sequence. `plan` and the shutdown decide them alike."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from k3s_shutdownd.model.config import Config, Switch
from k3s_shutdownd.model.infrastructure import LONGHORN
from k3s_shutdownd.model.nodes import Node
from k3s_shutdownd.model.pods import Pod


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


def stop_in_place(config: Config, other_nodes: Sequence[Node] | None, *, is_only_server: bool) -> Decision:
    """`other_nodes` is None if we can't see them, as an agent never can."""
    alone, reason = False, "another node may take the pods"
    if other_nodes is None and is_only_server:  # Evicting in vain would cost the pods their emptyDirs.
        alone, reason = True, "the only server can't list the other nodes, so no pod is evicted"
    elif other_nodes is not None and not any(node.ready and not node.cordoned for node in other_nodes):
        alone, reason = True, "no other node could take a pod, so none is evicted"
    return _decide("stopInPlace", config.stop_in_place, alone, reason)


def _decide(setting: str, switch: Switch, detected: bool, reason: str) -> Decision:
    return Decision(setting, switch.resolve(detected), reason if switch is Switch.AUTO else f"set to {switch.value}")
