"""Whose turn it is to reboot. There is no leader, and no node compares its clock with another's.

A node writes its claim and then lists the nodes, so of two that claim at once, one at least sees the other. Should a
claim be taken for lapsed while its holder lives, the cordon does the same job once more: see `model/absences.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from k3s_shutdownd.model.absences import absences
from k3s_shutdownd.model.nodes import Node
from k3s_shutdownd.model.reboots import RebootWish

CLAIM_LIFE = 60.0
"""For one whose node stays in service. Its process has died, or it has come back and its daemon doesn't run."""
HEAD_START = 5.0
"""Of each waiter on the next, which then passes it: it may be dead, or have to wait for a budget."""


@dataclass
class RebootQueue:
    """As one node sees it. Times are by that node's own monotonic clock."""

    name: str
    _claims_seen: dict[str, tuple[RebootWish, float]] = field(default_factory=dict)
    _free_since: float | None = None

    def obstacle_to_claiming(self, nodes: Sequence[Node], now: float) -> str | None:
        if obstacle := self.obstacle_to_going(nodes, now):
            self._free_since = None
            return obstacle
        self._free_since = now if self._free_since is None else self._free_since
        ahead = [node.name for node in nodes if node.reboot and node.name < self.name]
        is_due = now >= self._free_since + HEAD_START * len(ahead)
        return None if is_due else f"{min(ahead)} is ahead in the queue"

    def obstacle_to_going(self, nodes: Sequence[Node], now: float) -> str | None:
        """For a list that was asked for after our claim had been written."""
        rivals = self._rivals(nodes, now)
        if absent := absences([node for node in nodes if node.name != self.name]):
            return absent[0]
        return f"{min(rivals)} has the turn" if rivals else None

    def must_give_way(self, nodes: Sequence[Node], now: float) -> bool:
        """Of several who claim at once, the first by name keeps its claim and waits for the others to give way."""
        others = [node for node in nodes if node.name != self.name]
        return bool(absences(others)) or any(rival < self.name for rival in self._rivals(nodes, now))

    def _rivals(self, nodes: Sequence[Node], now: float) -> list[str]:
        claims = {}
        for node in nodes:
            if node.reboot and node.reboot.claim and node.name != self.name:
                wish, since = self._claims_seen.get(node.name, (None, now))
                claims[node.name] = node.reboot, since if wish == node.reboot and not absences([node]) else now
        self._claims_seen = claims
        return [name for name, (_, since) in claims.items() if now < since + CLAIM_LIFE]
