"""Letting the pods that have yet to stop go ahead of the cleanup after those that have."""

from k3s_shutdownd.host.processes import Processes
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.model.processes import Process

_LOWEST_PRIORITY = 19


class BackSeat:
    """Tearing a pod down costs more processor time than its hook and its signal, and its shim does most of that."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._before: dict[Process, int] = {}
        self._is_open = True

    def take(self, stopped: Pod) -> None:
        for shim in {container.shim for container in stopped.containers} - self._before.keys():
            if shim and self._is_open and (before := self._processes.set_niceness(shim, _LOWEST_PRIORITY)) is not None:
                self._before[shim] = before

    def close(self) -> None:
        """From here on we wait for those shims ourselves, so nothing may starve them."""
        self._is_open = False
        for shim, niceness in self._before.items():
            self._processes.set_niceness(shim, niceness)
