"""The reboot lock decides whose turn it is. There is no leader, and no node compares its clock with another's.

A node writes its claim and then lists the nodes, so of two that claim at once, one at least sees the other. Should a
claim be taken for lapsed while its holder lives, the cordon does the same job once more: see `absences`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError
from k3s_shutdownd.core.messages import RebootRequest, RebootWait, WaitReason
from k3s_shutdownd.core.nodes import Node, absences
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.core.schema import LARGEST_COUNTER
from k3s_shutdownd.host.waiting import now, within
from k3s_shutdownd.kube.nodes import reboot_request_patch
from k3s_shutdownd.node.interfaces import OwnNode, Proxy
from k3s_shutdownd.node.view import LiveView

_ITS_TURN = RebootWait.of(WaitReason.QUEUE, "another node goes first")
"""A waiter tells the others no more of the queue than this, or every turn would make every waiter write to its Node."""


@dataclass
class RebootQueue:
    """This is the queue as one node sees it. Times are by that node's own monotonic clock."""

    name: str
    _claims_seen: dict[str, tuple[RebootRequest, float]] = field(default_factory=dict)
    _free_since: float | None = None
    _asked_since: float = math.inf

    def next_ticket(self, nodes: Sequence[Node]) -> int:
        return min(1 + max((node.reboot.ticket for node in nodes if node.reboot), default=0), LARGEST_COUNTER)

    def step_aside(self) -> None:
        self._free_since = None

    def obstacle_to_claiming(self, nodes: Sequence[Node], now: float) -> str | None:
        self._asked_since = min(self._asked_since, now)
        if obstacle := self.obstacle_to_going(nodes, now):
            self._free_since = None
            return obstacle
        self._free_since = now if self._free_since is None else self._free_since
        own = next(node for node in nodes if node.name == self.name)
        # One that is held up on its own node says so, and is passed at once. One that says nothing may be dead.
        waiters = [node for node in self._others(nodes) if node.reboot and node.reboot.awaits_only_its_turn]
        ahead = sorted((node for node in waiters if _place(node) < _place(own)), key=_place)
        if now < self._free_since + timeouts.CLAIM_LIFE * len(ahead):
            return f"{ahead[0].name} is ahead in the queue"
        # One timer starts all nodes at once, and a slow one needs a moment to join.
        is_early = now < self._asked_since + timeouts.CALL
        may_join = any(not node.reboot and _rank(node) < _rank(own) for node in self._others(nodes))
        return "other nodes may join the queue, and would go first" if is_early and may_join else None

    def obstacle_to_going(self, nodes: Sequence[Node], now: float) -> str | None:
        """`nodes` must have been listed after our claim was written."""
        rivals = self._rivals(nodes, now)
        if absent := absences(self._others(nodes)):
            return absent[0]
        return f"{min(rivals)} has the reboot lock" if rivals else None

    def must_give_way(self, nodes: Sequence[Node], now: float) -> bool:
        """Of several who claim at once, the first by name keeps its claim and waits for the others to give way."""
        return bool(absences(self._others(nodes))) or any(rival < self.name for rival in self._rivals(nodes, now))

    def _others(self, nodes: Sequence[Node]) -> list[Node]:
        """Whatever a node has left on its Node counts for nothing while it is away for maintenance."""
        return [node for node in nodes if node.name != self.name and not (node.maintenance and _is_away(node))]

    def _rivals(self, nodes: Sequence[Node], now: float) -> list[str]:
        claims = {}
        for node in self._others(nodes):
            if node.reboot and node.reboot.claim:
                wish, since = self._claims_seen.get(node.name, (None, now))
                claims[node.name] = node.reboot, since if wish == node.reboot and not node.absence else now
        self._claims_seen = claims
        return [name for name, (_, since) in claims.items() if now < since + timeouts.CLAIM_LIFE]


def _rank(node: Node) -> tuple[bool, bool]:
    """A node that has asked to go last does. Otherwise agents go before servers."""
    return bool(node.reboot and node.reboot.goes_last), node.is_server


def _place(node: Node) -> tuple[tuple[bool, bool], int, str]:
    """Within a rank, the longest waiter goes first."""
    return _rank(node), node.reboot.ticket if node.reboot else LARGEST_COUNTER, node.name


def _is_away(node: Node) -> bool:
    return not node.ready or node.is_going_down or node.is_returning


class Conditions(Protocol):
    """These things must hold on this node before it may go."""

    goes_last: bool
    """`why_unsafe` has found that this node had better go after the others."""

    def why_held(self) -> RebootWait | None:
        """It costs nothing, so it is asked all the time."""

    async def why_unsafe(self) -> RebootWait | None:
        """It is asked only when the turn could be ours."""


class RebootLock:
    """This is this node's place in the queue. It follows the other nodes in the view."""

    def __init__(self, name: str, request: RebootRequest, api: OwnNode, proxy: Proxy, view: LiveView) -> None:
        self.is_taken = False
        self._api, self._proxy, self._queue = api, proxy, RebootQueue(name)
        self._request, self._is_written, self._may_be_written, self._claims = request, False, False, 0
        self._view = view

    @property
    def waiter(self) -> Process:
        return self._request.waiter

    async def obstacle(self, conditions: Conditions) -> RebootWait | None:
        """Takes the next step. None means that the turn is ours."""
        view = self._view
        if not view.nodes.is_running:
            view.follow_this_node()
            view.follow_cluster()
        if not await within(timeouts.LOOKUP, view.until_fresh()):
            return RebootWait.of(WaitReason.API, f"the API doesn't answer ({view.nodes.problem or 'no answer'})")
        try:
            obstacle = await self._queue_up(conditions) or await self._confirm_claim()
            if obstacle:
                await self.tell(_ITS_TURN if obstacle.reason == WaitReason.QUEUE else obstacle)
        except ApiError as error:
            return RebootWait.of(WaitReason.API, f"the API doesn't answer ({error})")
        self.is_taken = obstacle is None
        return obstacle

    async def tell(self, waiting: RebootWait) -> None:
        """Publishes the wait for `status --all`, and so that the others needn't wait for a node that can't go."""
        if self._is_written and waiting != self._request.waiting:
            await self._api.patch_node(reboot_request_patch(request := replace(self._request, waiting=waiting)))
            self._request = request

    async def release(self) -> None:
        """Whoever asks again afterwards does so at the back of the queue."""
        self._request = replace(self._request, claim=0, ticket=0, waiting=None)
        self.is_taken = self._is_written = False
        self._queue.step_aside()
        if self._may_be_written:
            await self._api.patch_node(reboot_request_patch(None))
            self._may_be_written = False

    async def _queue_up(self, conditions: Conditions) -> RebootWait | None:
        nodes = list(self._view.nodes.items.values())
        own = next((node for node in nodes if node.name == self._queue.name), None)
        if own is None or ((own.cordon_record or own.is_returning) and not own.maintenance):
            if self._request.claim:
                await self._write(claim=0)
            return RebootWait.of(WaitReason.RETURN, "this node isn't back in service; see `k3s-shutdownd status`")
        if not self._is_written or conditions.goes_last != self._request.goes_last:
            ticket = self._request.ticket or self._queue.next_ticket(nodes)
            self._request = replace(self._request, ticket=ticket, goes_last=conditions.goes_last)
            await self._write(claim=0)
        if self._request.claim:  # It has had to wait, so what was safe then may be so no longer.
            if obstacle := await conditions.why_unsafe():
                await self._write(claim=0)
            return obstacle
        if obstacle := conditions.why_held():
            self._queue.step_aside()
            return obstacle
        # The view may not show our own request yet.
        nodes = [replace(own, reboot=self._request) if node is own else node for node in nodes]
        if cause := self._queue.obstacle_to_claiming(nodes, now()):
            return RebootWait.of(WaitReason.QUEUE, cause)
        if obstacle := await conditions.why_unsafe():
            return obstacle
        self._claims += 1
        await self._write(claim=self._claims)
        return None

    async def _confirm_claim(self) -> RebootWait | None:
        nodes = await self._proxy.nodes()
        cause = self._queue.obstacle_to_going(nodes, now())
        if cause and self._queue.must_give_way(nodes, now()):
            await self._write(claim=0)
        return RebootWait.of(WaitReason.QUEUE, cause) if cause else None

    async def _write(self, claim: int) -> None:
        """If the answer is lost, the Node may say either, so the next step begins by writing again."""
        self._request = replace(self._request, claim=0, waiting=None)
        self._is_written, self._may_be_written = False, True
        await self._api.patch_node(reboot_request_patch(replace(self._request, claim=claim)))
        self._request, self._is_written = replace(self._request, claim=claim), True
