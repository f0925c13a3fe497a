"""Letting the pods that have yet to stop go ahead of the cleanup after those that have."""

from collections.abc import Iterable

from k3s_shutdownd.model.pods import Container
from k3s_shutdownd.model.processes import Process
from k3s_shutdownd.shutdown.seams import Processes

_LOWEST_PRIORITY = 19


class ShimPriority:
    """Tearing a pod down costs more processor time than its hook and its signal, and its shim does most of that."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._before: dict[Process, int] = {}
        self._is_open = True

    def lower(self, exited: Iterable[Container]) -> None:
        for shim in {container.shim for container in exited} - self._before.keys():
            if shim and self._is_open and (before := self._processes.set_niceness(shim, _LOWEST_PRIORITY)) is not None:
                self._before[shim] = before

    def restore(self) -> None:
        """From here on we wait for those shims ourselves, so nothing may starve them."""
        self._is_open = False
        for shim, niceness in self._before.items():
            self._processes.set_niceness(shim, niceness)
