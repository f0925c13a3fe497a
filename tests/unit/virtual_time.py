"""Running a coroutine in virtual time, although the code under test saves its reports from threads."""

import asyncio
import functools
import random
import selectors
import threading
from collections.abc import Callable, Coroutine
from typing import Any

import looptime

_START = 1000.0
_stalled: dict[threading.Thread, threading.Event] = {}


def stall_this_thread() -> None:
    """Blocks until the test ends, as a dead disk would, and lets the clock go on meanwhile."""
    _stalled.setdefault(threading.current_thread(), threading.Event()).wait()


class _PatientSelector(selectors.DefaultSelector):
    """Work in a thread takes no virtual time: the loop stands still until it is done."""

    def __init__(self) -> None:
        super().__init__()
        self._unrelated = set(threading.enumerate())

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        for thread in set(threading.enumerate()) - self._unrelated:
            while thread.is_alive() and thread not in _stalled:
                thread.join(0.001)
        return super().select(timeout)


def in_virtual_time(test: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    @functools.wraps(test)
    def run(*arguments: Any, **fixtures: Any) -> None:
        random.seed(0)  # For the jitter of retries.
        loop_class = looptime.make_event_loop_class(asyncio.SelectorEventLoop)
        loop = loop_class(_PatientSelector(), start=_START, noop_cycles=0, idle_timeout=1)
        loop._clock_resolution = 1e-6  # The virtual clock's. A timer between two of its ticks would never be due.
        try:
            loop.run_until_complete(asyncio.wait_for(test(*arguments, **fixtures), 3600))
        finally:
            while _stalled:
                thread, release = _stalled.popitem()
                release.set()
                thread.join()
            while tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(tasks, timeout=100))
            loop.run_until_complete(loop.shutdown_asyncgens())
            loop.close()

    return run
