"""This node's place in the queue for reboots."""

import os
from collections.abc import Awaitable, Callable
from dataclasses import replace

from k3s_shutdownd.host.waiting import now, within
from k3s_shutdownd.kube.informer import Informer
from k3s_shutdownd.model.errors import ApiError, Error
from k3s_shutdownd.model.nodes import Node
from k3s_shutdownd.model.reboot_queue import RebootQueue
from k3s_shutdownd.model.reboots import RebootWish, reboot_patch
from k3s_shutdownd.model.timing import LOOKUP
from k3s_shutdownd.shutdown.machine import Machine


class RebootTurn:
    def __init__(self, machine: Machine) -> None:
        name, myself = machine.installation.node_name, machine.processes.find(os.getpid())
        if not (name and machine.proxy and myself):
            raise Error("the other nodes can't be asked, since k3s hasn't joined a cluster")
        self.is_taken = False
        self._machine, self._proxy, self._queue = machine, machine.proxy, RebootQueue(name)
        self._wish, self._is_written, self._claims = RebootWish(machine.boot_id, myself), False, 0
        self._nodes = Informer[Node](machine.proxy.follow_nodes, {})
        self._nodes.restart()

    async def obstacle(self, why_unsafe: Callable[[], Awaitable[str | None]]) -> str | None:
        """Takes the next step. None means that the turn is ours."""
        nodes = self._nodes
        if not await within(LOOKUP, nodes.until(lambda: nodes.fresh)):
            return f"the API doesn't answer ({nodes.problem or 'no answer'})"
        try:
            obstacle = await self._queue_up(why_unsafe) or await self._confirm_claim()
        except ApiError as error:
            return f"the API doesn't answer ({error})"
        self.is_taken = obstacle is None
        return obstacle

    async def withdraw(self) -> None:
        if self._is_written:
            await self._machine.api.patch_node(reboot_patch(None))

    def close(self) -> None:
        self._nodes.stop()

    async def _queue_up(self, why_unsafe: Callable[[], Awaitable[str | None]]) -> str | None:
        nodes = list(self._nodes.items.values())
        own = next((node for node in nodes if node.name == self._queue.name), None)
        if own is None or own.marks:
            return "this node isn't back in service; see `k3s-shutdownd status`"
        if not self._is_written:
            self._refuse_second_waiter(own)
            await self._write(claim=0)
        if self._wish.claim:  # It has had to wait, so what was safe then may be so no longer.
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
        self._wish, self._is_written = replace(self._wish, claim=0), False
        await self._machine.api.patch_node(reboot_patch(replace(self._wish, claim=claim)))
        self._wish, self._is_written = replace(self._wish, claim=claim), True

    def _refuse_second_waiter(self, own: Node) -> None:
        other = own.reboot.waiter if own.reboot and own.reboot.boot_id == self._machine.boot_id else None
        if other and other.pid != self._wish.waiter.pid and self._machine.processes.is_alive(other):
            raise Error(f"another `k3s-shutdownd reboot` is waiting here already (pid {other.pid})")
