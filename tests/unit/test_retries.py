import asyncio
import itertools
from collections.abc import Awaitable, Callable

import pytest

from k3s_shutdownd.host.retrying import retry_forever, retry_until
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.model.errors import (
    ApiRefusedError,
    ApiUnavailableError,
)
from k3s_shutdownd.shutdown.api_session import SILENCE, ApiSession
from tests.unit.fakes import fail, hang
from tests.unit.simulation import NEVER
from tests.unit.virtual_time import in_virtual_time


class Flaky:
    def __init__(self, failures: float, error: Exception | None = None) -> None:
        self.calls: list[float] = []
        self._failures, self._error = failures, error or ApiUnavailableError("refused")

    async def __call__(self) -> str:
        self.calls.append(now())
        if len(self.calls) <= self._failures:
            raise self._error
        return "answer"

    @property
    def pauses(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.calls)]


@in_virtual_time
async def test_retry_until_succeeds() -> None:
    """A short outage costs a fraction of a second."""
    call = Flaky(3)
    assert await retry_until(now() + 5, call, ApiUnavailableError) == "answer"
    assert sum(call.pauses) < 0.5


@in_virtual_time
async def test_retry_until_gives_up() -> None:
    """It tries until just before the deadline, and then raises the last error."""
    deadline = now() + 5
    with pytest.raises(ApiUnavailableError, match="refused"):
        await retry_until(deadline, Flaky(NEVER), ApiUnavailableError)
    assert deadline - 1 < now() < deadline


@in_virtual_time
async def test_retry_until_passes_other_errors_on() -> None:
    """An error of another kind is not tried again."""
    call = Flaky(1, ApiRefusedError(403, "no"))
    with pytest.raises(ApiRefusedError):
        await retry_until(now() + 5, call, ApiUnavailableError)


@in_virtual_time
async def test_retry_forever_backs_off() -> None:
    """Pauses grow from a fraction of a second to about five, and each failure is told."""
    call, told = Flaky(100), []
    assert await retry_forever(call, told.append) == "answer"
    assert told == ["refused"] * 100
    assert 0 < call.pauses[0] < 0.5
    assert all(4 < pause < 6 for pause in call.pauses[-20:])


@in_virtual_time
async def test_retry_forever_has_jitter() -> None:
    """Two nodes that fail together don't ask in step."""
    calls = Flaky(20), Flaky(20)
    await asyncio.gather(*(retry_forever(call, str) for call in calls))
    assert calls[0].calls != calls[1].calls


@in_virtual_time
async def test_retry_forever_does_not_hide_bugs() -> None:
    """Only our own errors are tried again."""
    with pytest.raises(KeyError):
        await retry_forever(Flaky(1, KeyError()), str)


@pytest.mark.parametrize("request_", [hang, fail(ApiUnavailableError("refused"))], ids=["drops", "refuses"])
@in_virtual_time
async def test_silence_is_paid_for_once(request_: Callable[[], Awaitable[None]]) -> None:
    """However many calls meet a silent API, together they cost under 10 s, and it is reported once."""
    told, began = [], now()
    session = ApiSession(SILENCE, told.append)
    for _ in range(3):
        with pytest.raises(ApiUnavailableError):
            await session.call(request_)
    assert 5 < now() - began < 10
    assert len(told) == 1 and not session.is_open


@in_virtual_time
async def test_refusal_is_not_silence() -> None:
    """A server that says no has answered, so the session stays open."""
    session = ApiSession(SILENCE, str)
    with pytest.raises(ApiRefusedError):
        await session.call(fail(ApiRefusedError(403, "no")))
    assert session.is_open


@in_virtual_time
async def test_slow_request_outlasts_patience() -> None:
    """An eviction may take 10 s while the API answers the probe."""
    session = ApiSession(SILENCE, str)
    probe = asyncio.ensure_future(session.probe(Flaky(0)))
    assert await session.call(lambda: asyncio.sleep(10, "evicted"), slow=True) == "evicted"
    probe.cancel()


@in_virtual_time
async def test_probe_ends_a_slow_request() -> None:
    """A slow request to a silent API ends within 10 s as well."""
    session, began = ApiSession(SILENCE, str), now()
    outcomes = await asyncio.gather(session.call(hang, slow=True), session.probe(hang), return_exceptions=True)
    assert isinstance(outcomes[0], ApiUnavailableError) and now() - began < 10
