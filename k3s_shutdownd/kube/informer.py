"""A live copy of some objects. It keeps the last word when the API goes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Generic, TypeVar

from k3s_shutdownd.host.retrying import retry_forever
from k3s_shutdownd.model.errors import ApiError

T = TypeVar("T")

_SHORTEST_WATCH = 0.2


class Informer(Generic[T]):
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
