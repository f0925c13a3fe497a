"""Whose turn it is to reboot. There is no leader, and no node compares its clock with another's.

A node writes its claim and then lists the nodes, so of two that claim at once, one at least sees the other. Should a
claim be taken for lapsed while its holder lives, the cordon does the same job once more: see `absences`.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, Error
from k3s_shutdownd.core.messages import RebootRequest
from k3s_shutdownd.core.nodes import Node, absences
from k3s_shutdownd.host.waiting import now, within
from k3s_shutdownd.kube.nodes import REBOOT_REQUEST
from k3s_shutdownd.node.interfaces import OwnNode, Processes, Proxy
from k3s_shutdownd.node.view import LiveView


@dataclass
class RebootQueue:
    """As one node sees it. Times are by that node's own monotonic clock."""

    name: str
    _claims_seen: dict[str, tuple[RebootRequest, float]] = field(default_factory=dict)
    _free_since: float | None = None

    def obstacle_to_claiming(self, nodes: Sequence[Node], now: float) -> str | None:
        if obstacle := self.obstacle_to_going(nodes, now):
            self._free_since = None
            return obstacle
        self._free_since = now if self._free_since is None else self._free_since
        ahead = [node.name for node in nodes if node.reboot and node.name < self.name]
        # Each waiter has a head start on the next, which then passes it: it may be dead, or wait for a budget.
        is_due = now >= self._free_since + timeouts.CALL * len(ahead)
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
        return [name for name, (_, since) in claims.items() if now < since + timeouts.CLAIM_LIFE]


class RebootLock:
    """This node's place in the queue. It follows the other nodes in the view."""

    def __init__(
        self, name: str, request: RebootRequest, api: OwnNode, proxy: Proxy, view: LiveView, processes: Processes
    ) -> None:
        self.is_taken = False
        self._api, self._proxy, self._processes, self._queue = api, proxy, processes, RebootQueue(name)
        self._request, self._is_written, self._claims = request, False, 0
        self._nodes = view.nodes
        view.follow_cluster()

    async def obstacle(self, why_unsafe: Callable[[], Awaitable[str | None]]) -> str | None:
        """Takes the next step. None means that the turn is ours."""
        nodes = self._nodes
        if not await within(timeouts.LOOKUP, nodes.until(lambda: nodes.fresh)):
            return f"the API doesn't answer ({nodes.problem or 'no answer'})"
        try:
            obstacle = await self._queue_up(why_unsafe) or await self._confirm_claim()
        except ApiError as error:
            return f"the API doesn't answer ({error})"
        self.is_taken = obstacle is None
        return obstacle

    async def release(self) -> None:
        if self._is_written:
            await self._api.patch_node(REBOOT_REQUEST.patch(None))

    async def _queue_up(self, why_unsafe: Callable[[], Awaitable[str | None]]) -> str | None:
        nodes = list(self._nodes.items.values())
        own = next((node for node in nodes if node.name == self._queue.name), None)
        if own is None or own.cordon_record:
            return "this node isn't back in service; see `k3s-shutdownd status`"
        if not self._is_written:
            self._refuse_second_waiter(own)
            await self._write(claim=0)
        if self._request.claim:  # It has had to wait, so what was safe then may be so no longer.
            if obstacle := await why_unsafe():
                await self._write(claim=0)
            return obstacle
        if obstacle := self._queue.obstacle_to_claiming(nodes, now()) or await why_unsafe():
            return obstacle
        self._claims += 1
        await self._write(claim=self._claims)
        return None

    async def _confirm_claim(self) -> str | None:
        nodes = await self._proxy.nodes()
        obstacle = self._queue.obstacle_to_going(nodes, now())
        if obstacle and self._queue.must_give_way(nodes, now()):
            await self._write(claim=0)
        return obstacle

    async def _write(self, claim: int) -> None:
        """If the answer is lost, the Node may say either, so the next step begins by writing again."""
        self._request, self._is_written = replace(self._request, claim=0), False
        await self._api.patch_node(REBOOT_REQUEST.patch(replace(self._request, claim=claim)))
        self._request, self._is_written = replace(self._request, claim=claim), True

    def _refuse_second_waiter(self, own: Node) -> None:
        other = own.reboot.waiter if own.reboot and own.reboot.boot_id == self._request.boot_id else None
        if other and other.pid != self._request.pid and self._processes.is_alive(other):
            raise Error(f"another `k3s-shutdownd reboot` is waiting here already (pid {other.pid})")
