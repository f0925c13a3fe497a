"""This module waits, and tries again.

Every wait ends on time, even if what it waits for ignores cancellation or blocks.
"""

import asyncio
import concurrent.futures
import math
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_exponential, wait_random
from tenacity.wait import wait_base

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, Error

T = TypeVar("T")


def now() -> float:
    """Reads the monotonic clock, which every process of one boot shares. Tests replace it by replacing the loop."""
    return asyncio.get_running_loop().time()


async def first_of(*awaitables: Awaitable[object], timeout: float = math.inf) -> int | None:
    """Returns the index of the one that ends first, or None when time is up.

    It cancels the others without waiting for them.
    """
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        limit = None if timeout == math.inf else max(0.0, timeout)
        await asyncio.wait(tasks, timeout=limit, return_when=asyncio.FIRST_COMPLETED)
        for index, task in enumerate(tasks):
            if task.cancelled():  # Passing that on would look as if the caller had been cancelled.
                raise Error("the work was cancelled from outside")
            if task.done():
                task.result()
                return index
        return None
    finally:
        for task in tasks:
            task.cancel()
            task.add_done_callback(_forget)


async def within(timeout: float, awaitable: Awaitable[object]) -> bool:
    """Returns whether the work ended in time."""
    return await first_of(awaitable, timeout=timeout) is not None


async def result_within(timeout: float, awaitable: Awaitable[T], otherwise: Error) -> T:
    task = asyncio.ensure_future(awaitable)
    if not await within(timeout, task):
        raise otherwise
    return task.result()


async def forever() -> None:
    await asyncio.Event().wait()


async def pause_while_busy(seconds: float) -> None:
    """Pauses a chore, and goes on pausing for a few seconds more while this process is behind with its work.

    On a node that is starved of processor time, chores at their usual rate would leave none for stopping the pods.
    """
    latest = now() + seconds + timeouts.LOOKUP
    due = now() + seconds
    await asyncio.sleep(seconds)
    while due + timeouts.GLANCE < now() < latest:
        due = min(now() + seconds, latest)
        await asyncio.sleep(due - now())


async def all_of(*awaitables: Awaitable[object]) -> None:
    """Lets every one end before it raises the first failure, so that one pod's trouble doesn't strand the rest."""
    for result in await asyncio.gather(*awaitables, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


async def in_thread(function: Callable[[], T]) -> T:
    """This is like asyncio.to_thread(), but a call that never returns uses up no pool, and isn't joined at exit."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except Exception as error:  # noqa: BLE001 - raised again in the caller
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


def _forget(task: "asyncio.Future[Any]") -> None:
    if not task.cancelled():
        task.exception()


class _RetryAfter(wait_base):
    """It pauses for as long as the server has asked for."""

    def __call__(self, retry_state: RetryCallState) -> float:
        error = retry_state.outcome and retry_state.outcome.exception()
        return error.retry_after if isinstance(error, ApiError) else 0


async def retry_until(deadline: float, call: Callable[[], Awaitable[T]], on: type[Error]) -> T:
    """Tries again quickly, as a shutdown must.

    Raises the last error once the next try would begin after the deadline.
    """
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


async def wait_until_clear(
    obstacle: Callable[[], Awaitable[str | None]], until: float, pause: float, on_wait: Callable[[str], None]
) -> str | None:
    """Returns the obstacle that is left when time is up. Each is told once, though its brackets may keep changing."""
    said = None
    while (cause := await obstacle()) and now() < until:
        if cause.partition(" (")[0] != said:
            said = cause.partition(" (")[0]
            on_wait(cause)
        await asyncio.sleep(min(pause, until - now()))
    return cause
