"""The two ways in which we try again."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_exponential, wait_random
from tenacity.wait import wait_base

from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.model.errors import ApiError, Error

T = TypeVar("T")


class _RetryAfter(wait_base):
    """As long as the server has asked for."""

    def __call__(self, retry_state: RetryCallState) -> float:
        error = retry_state.outcome and retry_state.outcome.exception()
        return error.retry_after if isinstance(error, ApiError) else 0


async def retry_until(deadline: float, call: Callable[[], Awaitable[T]], on: type[Error]) -> T:
    """Quickly, for a shutdown. Raises the last error once the next try would begin after the deadline."""
    retrying = AsyncRetrying(
        retry=retry_if_exception_type(on),
        wait=wait_exponential(multiplier=0.02, max=0.5) + _RetryAfter(),
        stop=lambda state: now() + state.upcoming_sleep >= deadline,
        reraise=True,
    )
    return await retrying(_as_coroutine, call)


async def retry_forever(call: Callable[[], Awaitable[T]], on_failure: Callable[[str], None]) -> T:
    """The pause grows to about a seventh of the time waited. Jitter keeps a fleet from asking in step."""
    retrying = AsyncRetrying(
        retry=retry_if_exception_type(Error),
        wait=wait_exponential(multiplier=0.1, exp_base=1.15, max=5) + wait_random(0, 0.2) + _RetryAfter(),
        before_sleep=lambda state: on_failure(str(state.outcome and state.outcome.exception())),
    )
    return await retrying(_as_coroutine, call)


async def _as_coroutine(call: Callable[[], Awaitable[T]]) -> T:
    """tenacity awaits only what is declared `async`, which a lambda isn't."""
    return await call()
