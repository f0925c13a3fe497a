"""This module runs work in the background.

What is meant to go on for good is guarded, so that it can't end in silence.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NoReturn, TypeVar

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import Error
from k3s_shutdownd.host.journal import log
from k3s_shutdownd.host.waiting import now

T = TypeVar("T")


Work = Callable[[], Awaitable[object]]
OnFailure = Callable[[BaseException], None]


def log_failure(error: BaseException) -> None:
    log.error(f"A task has failed, and the rest goes on: {error}", exc_info=error)


async def guarded(work: Work, on_failure: OnFailure = log_failure) -> NoReturn:
    """Runs endless work, and begins it again whenever it ends. The pause grows while it keeps ending at once."""
    pause = timeouts.GLANCE
    while True:
        began = now()
        try:
            await work()
            raise Error(f"{getattr(work, '__qualname__', 'an endless task')} has ended")
        except Exception as error:  # noqa: BLE001 - it is reported, with its traceback
            on_failure(error)
        pause = timeouts.GLANCE if now() > began + timeouts.RECHECK else min(2 * pause, timeouts.RECHECK)
        await asyncio.sleep(pause)


class Tasks:
    """These tasks run in the background, and end when their owner does."""

    def __init__(self, on_failure: OnFailure = log_failure) -> None:
        self._running: set[asyncio.Task[Any]] = set()
        self._on_failure = on_failure

    def start(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.create_task(work, name=getattr(work, "__qualname__", None))
        self._running.add(task)
        task.add_done_callback(self._reap)
        return task

    def keep_running(self, work: Work) -> None:
        """Use it for work that ends only by being cancelled."""
        self.start(guarded(work, self._on_failure))

    async def finish(self) -> None:
        while self._running:
            await asyncio.wait(self._running)

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    def _reap(self, task: "asyncio.Task[Any]") -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_failure(error)
