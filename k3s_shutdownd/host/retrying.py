"""The two ways in which we try again."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from tenacity import AsyncRetrying, retry_if_exception_type, wait_exponential, wait_random

from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.model.errors import Error

T = TypeVar("T")


async def retry_until(
    deadline: float, call: Callable[[], Awaitable[T]], on: type[Error], longest_pause: float = 0.5
) -> T:
    """Quickly, for a shutdown. Raises the last error once the next try would begin after the deadline."""
    retrying = AsyncRetrying(
        retry=retry_if_exception_type(on),
        wait=wait_exponential(multiplier=0.02, max=longest_pause),
        stop=lambda state: now() + state.upcoming_sleep >= deadline,
        reraise=True,
    )
    return await retrying(_as_coroutine, call)


async def retry_forever(call: Callable[[], Awaitable[T]], on_failure: Callable[[str], None]) -> T:
    """The pause grows to about a seventh of the time waited. Jitter keeps a fleet from asking in step."""
    retrying = AsyncRetrying(
        retry=retry_if_exception_type(Error),
        wait=wait_exponential(multiplier=0.1, exp_base=1.15, max=5) + wait_random(0, 0.2),
        before_sleep=lambda state: on_failure(str(state.outcome and state.outcome.exception())),
    )
    return await retrying(_as_coroutine, call)


async def _as_coroutine(call: Callable[[], Awaitable[T]]) -> T:
    """tenacity awaits only what is declared `async`, which a lambda isn't."""
    return await call()
