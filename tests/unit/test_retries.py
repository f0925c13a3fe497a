import asyncio
import itertools
import math
from functools import partial

import pytest

from k3s_shutdownd.core.errors import ApiError, ApiRefusedError, ApiUnavailableError
from k3s_shutdownd.host.waiting import now, retry_forever, retry_until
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


@pytest.mark.parametrize(
    "retry", [partial(retry_forever, on_failure=str), lambda call: retry_until(math.inf, call, ApiError)]
)
@in_virtual_time
async def test_retry_after(retry):
    error = ApiUnavailableError("429")
    error.retry_after = 3
    await retry(call := Flaky(2, error))
    assert all(3 <= pause < 4 for pause in call.pauses) and len(call.pauses) == 2
