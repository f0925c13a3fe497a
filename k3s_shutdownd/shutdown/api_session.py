"""The API's part in a shutdown, which ends once the API has been silent for too long."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

from k3s_shutdownd.host.retrying import retry_until
from k3s_shutdownd.host.waiting import first_of, now
from k3s_shutdownd.model.errors import ApiError, ApiUnavailableError

T = TypeVar("T")

SILENCE = 7.0
"""Longer than most etcd elections, which under k3s begin after 5 to 10 s. The seal tries once more."""
_PROBE_INTERVAL = 1.0
_POD_REQUESTS_AT_ONCE = 32


class ApiSession:
    def __init__(self, patience: float, on_silence: Callable[[str], None]) -> None:
        self.patience = patience
        self.ended = asyncio.Event()
        self._on_silence = on_silence
        self._pod_requests = asyncio.Semaphore(_POD_REQUESTS_AT_ONCE)

    @property
    def is_open(self) -> bool:
        return not self.ended.is_set()

    async def call(self, request: Callable[[], Awaitable[T]], *, slow: bool = False) -> T:
        """A `slow` request may rightly take longer than our patience. Then it is up to `probe` to notice silence."""
        problem = f"no answer for {self.patience:.0f} s"
        if self.is_open:
            answer = asyncio.ensure_future(retry_until(now() + self.patience, request, ApiUnavailableError))
            try:
                if await first_of(answer, self.ended.wait(), timeout=math.inf if slow else self.patience) == 0:
                    return answer.result()
            except ApiUnavailableError as error:
                problem = str(error)
            self.give_up(problem)
        raise ApiUnavailableError("the API is out of reach")

    async def call_for_pod(self, request: Callable[[], Awaitable[T]], *, slow: bool = False) -> T:
        """A connection for every pod would cost more in handshakes than it saves."""
        async with self._pod_requests:
            return await self.call(request, slow=slow)

    async def probe(self, request: Callable[[], Awaitable[object]]) -> None:
        """Lets the silence run out while we are waiting for pods anyway."""
        while self.is_open:
            await asyncio.sleep(_PROBE_INTERVAL)
            with contextlib.suppress(ApiError):
                await self.call(request)

    def give_up(self, problem: str) -> None:
        if self.is_open:
            self.ended.set()
            self._on_silence(problem)

    def reopen(self) -> None:
        self.ended.clear()
