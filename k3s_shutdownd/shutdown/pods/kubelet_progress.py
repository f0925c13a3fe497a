"""Whether kubelet has signalled a container. It tells nobody, so this goes by the traces of the hook."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.model.errors import Error
from k3s_shutdownd.model.pods import Container, Json, Pod
from k3s_shutdownd.model.processes import Process, leaders
from k3s_shutdownd.shutdown.seams import Processes
from k3s_shutdownd.store.checkpoint import Attempt

Wait = Callable[[], Awaitable[object]]

_LONGER_THAN_A_PROBE = 1.0
_TICK = 0.02


@dataclass(frozen=True)
class KubeletProgress:
    pod: Pod
    evicted_at: float
    lag: float
    table: Sequence[Process]
    processes: Processes

    def of(self, container: Container) -> tuple[Attempt, Wait | None]:
        """Where the signal is certainly still due, also what is left of the hook."""
        if rest := self._rest_of_hook(container):
            return Attempt.NONE, rest
        if self.pod.stopping_before(container.name):
            return Attempt.NONE, lambda: asyncio.sleep(0)
        is_sent = now() >= self.evicted_at + self.lag and self._hook_is_over(container)
        return Attempt.FINISHED if is_sent else Attempt.IN_DOUBT, None

    def _rest_of_hook(self, container: Container) -> Wait | None:
        match container.pre_stop:
            case {"exec": _}:
                if hook := list(filter(self._is_hook, self._execs(container))):
                    return lambda: self.processes.exited(hook)
            case {"sleep": {"seconds": seconds}} if now() < self.evicted_at + seconds:
                return lambda: asyncio.sleep(self.evicted_at + seconds - now())
        return None

    def _hook_is_over(self, container: Container) -> bool:
        match container.pre_stop:
            case {"exec": _}:  # Other runtimes than runc hide the hook's process.
                return container.shim is not None and not self._execs(container)
            case {"sleep": {"seconds": seconds}}:
                return bool(now() >= self.evicted_at + self.lag + seconds)
            case {"httpGet": dict(request)}:
                return not self._may_await_answer(container, request)
        return True

    def _execs(self, container: Container) -> Sequence[Process]:
        return leaders(process for process in self.table if container.id in process.owners)[1:]

    def _is_hook(self, process: Process) -> bool:
        """It began when the hook must have, and has lasted longer than a probe."""
        age = self.processes.age(process)
        return age > _LONGER_THAN_A_PROBE and -_TICK <= now() - age - self.evicted_at <= self.lag

    def _may_await_answer(self, container: Container, request: Json) -> bool:
        port = container.named_ports.get(request["port"], request["port"])
        try:
            return self.processes.is_connected(request.get("host") or self.pod.address, int(port))
        except (ValueError, Error):  # A name, which only kubelet has resolved; or the kernel doesn't tell.
            return True
