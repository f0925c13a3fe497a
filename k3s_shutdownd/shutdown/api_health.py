"""Whether the API can be reached. One request's trouble never decides that."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

from k3s_shutdownd.host.retrying import retry_until
from k3s_shutdownd.host.waiting import first_of, now, within
from k3s_shutdownd.model.errors import ApiError, ApiUnavailableError
from k3s_shutdownd.model.timing import API_PATIENCE, API_SILENCE, REQUEST_PATIENCE
from k3s_shutdownd.shutdown.seams import Api

T = TypeVar("T")

_PROBE_INTERVAL = 1.0


class ApiHealth:
    """A dead API is given up soon and a slow one later. Either is taken up again when it answers."""

    def __init__(self, api: Api, on_loss: Callable[[str], None]) -> None:
        self.lost, self.reachable = asyncio.Event(), asyncio.Event()
        self.reachable.set()
        self._patience, self._impatient = API_PATIENCE, asyncio.Event()
        self._api, self._on_loss = api, on_loss
        self._served_at = now()
        self._problem: str | None = None

    async def call(self, request: Callable[[], Awaitable[T]], patience: float = REQUEST_PATIENCE) -> T:
        """Tries again until it is served or refused, or the API is lost."""
        if self.lost.is_set():
            raise ApiUnavailableError("the API is out of reach")
        answer = asyncio.ensure_future(retry_until(math.inf, lambda: self._try(request), ApiUnavailableError))
        if await first_of(answer, self.lost.wait(), timeout=patience) != 0:
            raise ApiUnavailableError(f"the API didn't serve a request in time ({self._problem or 'no answer'})")
        return answer.result()

    async def monitor(self) -> None:
        """Lets a silence run out while we are waiting for pods anyway."""
        await asyncio.gather(self._keep_probing(), self._keep_judging())

    async def probe(self) -> float:
        """Returns for how long the server wants to be left alone."""
        try:
            await self._try(self._api.node)
        except ApiError as error:
            return error.retry_after
        return 0

    def limit_patience(self, seconds: float) -> None:
        self._patience = min(self._patience, seconds)
        self._impatient.set()

    def give_up(self, problem: str) -> None:
        if self.reachable.is_set():
            self.mark_lost()
            self._on_loss(self._problem or problem)

    def mark_lost(self) -> None:
        self.reachable.clear()
        self.lost.set()

    async def _try(self, request: Callable[[], Awaitable[T]]) -> T:
        try:
            answer = await request()
        except ApiUnavailableError as error:
            self._problem = str(error)
            raise
        except ApiError:  # A server that says no has answered.
            self._note_service()
            raise
        self._note_service()
        return answer

    def _note_service(self) -> None:
        self._served_at, self._problem = now(), None
        self.lost.clear()
        self.reachable.set()

    async def _keep_probing(self) -> None:
        while True:
            await asyncio.sleep(_PROBE_INTERVAL)
            if now() >= self._served_at + _PROBE_INTERVAL:
                await asyncio.sleep(await self.probe())

    async def _keep_judging(self) -> None:
        def verdict() -> float:
            return min(max(self._api.heard_at, self._served_at) + API_SILENCE, self._served_at + self._patience)

        while await self.reachable.wait():
            due = verdict()
            self._impatient.clear()
            if not await within(due - now(), self._impatient.wait()) and verdict() <= due:
                self.give_up(f"no answer for {now() - self._served_at:.0f} s")
