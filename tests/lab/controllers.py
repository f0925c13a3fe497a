"""Stand-ins for controllers, which run in the tests' own process."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from .api import ApiError

if TYPE_CHECKING:
    from .cluster import Lab


class Controllers:
    def __init__(self, lab: Lab) -> None:
        self._lab, self._stopped = lab, threading.Event()
        self._threads: dict[Callable[[Lab], None], threading.Thread] = {}

    def start(self, reconcile: Callable[[Lab], None]) -> None:
        """Calls it five times a second until `stop`, however often it is started."""
        if reconcile not in self._threads:
            self._threads[reconcile] = threading.Thread(target=self._run, args=(reconcile, self._stopped), daemon=True)
            self._threads[reconcile].start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads.values():
            thread.join(60)
        self._threads, self._stopped = {}, threading.Event()

    def _run(self, reconcile: Callable[[Lab], None], stopped: threading.Event) -> None:
        while not stopped.wait(0.2):
            with contextlib.suppress(ApiError):
                reconcile(self._lab)
