"""A live copy of what the API says of this node and its pods. It keeps the last word when the API goes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Generic, TypeVar

from k3s_shutdownd.host.retrying import retry_forever
from k3s_shutdownd.model.errors import ApiError
from k3s_shutdownd.model.nodes import Node
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.shutdown.machine import Machine
from k3s_shutdownd.store.last_known import load_last_known

T = TypeVar("T")

_SHORTEST_WATCH = 0.2


class Followed(Generic[T]):
    def __init__(self, follow: Callable[[], AsyncIterator[dict[str, T]]], items: dict[str, T]) -> None:
        self.items = items
        self.fresh = False
        self.problem: str | None = None
        self._follow = follow
        self._change = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def restart(self) -> None:
        """Lists again: a watch may have died without a sign."""
        self.stop()
        self._task = asyncio.create_task(self._run())

    def stop(self) -> None:
        self.fresh = False
        if self._task:
            self._task.cancel()

    def changed(self) -> "asyncio.Event":
        """Set at the next change. Take it before looking, and no change can slip by."""
        return self._change

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._change.wait()

    async def _run(self) -> None:
        while True:
            await retry_forever(self._follow_until_broken, self._fail)
            await asyncio.sleep(_SHORTEST_WATCH)

    async def _follow_until_broken(self) -> None:
        try:
            async for items in self._follow():
                self.items, self.fresh, self.problem = items, True, None
                self._announce()
        except ApiError:
            if not self.fresh:
                raise
            self.fresh = False  # It had worked, so the backoff begins anew.

    def _fail(self, problem: str) -> None:
        self.problem = problem
        self._announce()

    def _announce(self) -> None:
        self._change.set()
        self._change = asyncio.Event()


class Mirror:
    def __init__(self, machine: Machine) -> None:
        pods, machine.api.servers = load_last_known(machine.paths)
        self.pods = Followed[Pod](machine.api.follow_pods, {pod.object_uid or "": pod for pod in pods})
        self.nodes = Followed[Node](machine.api.follow_node, {})

    @property
    def node(self) -> Node | None:
        return next(iter(self.nodes.items.values()), None)

    def latest(self, pod: Pod) -> Pod | None:
        return self.pods.items.get(pod.object_uid or "")

    def restart(self) -> None:
        self.pods.restart()
        self.nodes.restart()

    def stop(self) -> None:
        self.pods.stop()
        self.nodes.stop()
