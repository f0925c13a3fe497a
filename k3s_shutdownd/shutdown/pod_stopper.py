"""Stopping one pod where it is, as kubelet would."""

import asyncio
import math
import signal

from k3s_shutdownd.host.waiting import all_of, first_of, now, within
from k3s_shutdownd.model.errors import CriError, HookError
from k3s_shutdownd.model.plan import Stop
from k3s_shutdownd.model.pods import Container, Json
from k3s_shutdownd.model.report import Outcome, Topic
from k3s_shutdownd.shutdown.containers import exited, kill, record_end
from k3s_shutdownd.shutdown.context import Shutdown
from k3s_shutdownd.store.checkpoint import Step

_SIGNAL_DELIVERY = 0.25
_LEAST_TIME_AFTER_SIGNAL = 2.0
"""What kubelet gives a container whose hook has used up the grace."""


class PodStopper:
    def __init__(self, shutdown: Shutdown, stop: Stop) -> None:
        self._shutdown, self._stop, self._pod = shutdown, stop, stop.pod
        self._machine, self._checkpoint = shutdown.machine, shutdown.checkpoint
        self._killed: set[str] = set()
        uid = stop.pod.uid
        self._begun_by_kubelet = self._checkpoint.has(Step.LEFT_TO_KUBELET, uid) and not self._checkpoint.has(
            Step.MISSED_BY_KUBELET, uid
        )
        if not self._checkpoint.has(Step.STOPPING, uid):
            self._checkpoint.note(Step.STOPPING, now(), uid, {"name": str(stop.pod)})
        began = self._checkpoint.time_of(Step.LEFT_TO_KUBELET if self._begun_by_kubelet else Step.STOPPING, uid)
        self._since = now() if began is None else began
        self._grace_end = min(self._since + max(stop.pod.grace, stop.grace), now() + stop.grace)

    async def run(self) -> None:
        await all_of(*map(self._stop_container, self._pod.containers))
        method = "by signals" if self._shutdown.stock.cri_problem else "in place"
        record_end(self._shutdown, self._stop, method, self._since, self._killed)

    async def _stop_container(self, container: Container) -> None:
        shutdown = self._shutdown
        if container.pre_stop and not self._begun_by_kubelet:
            await self._await_hook(container, container.pre_stop)
        if predecessors := self._predecessors(container):
            await within(self._grace_end - now(), exited(shutdown, predecessors))
        wait = max(self._grace_end - now(), min(_LEAST_TIME_AFTER_SIGNAL, shutdown.phase_time_left / 2))
        end = now() + wait
        if self._signal_is_due(container):
            shutdown.once(Step.SIGNAL, container.id, lambda: self._signal(container, end))
        elif self._signal_is_in_doubt(container) and not await within(wait / 2, exited(shutdown, [container])):
            # By now a second signal is a lesser evil than none.
            shutdown.duties.start(self._signal(container, end))
        if not await within(end - now(), exited(shutdown, [container])) and await kill(shutdown, container):
            self._killed.add(container.name)

    def _signal_is_due(self, container: Container) -> bool:
        return not self._begun_by_kubelet and not self._checkpoint.has(Step.SIGNAL, container.id)

    def _signal_is_in_doubt(self, container: Container) -> bool:
        """Whether kubelet, or a process of ours, may have died just before the signal went out."""
        if self._checkpoint.has(Step.SIGNAL, container.id):
            return self._shutdown.was_cut_off(Step.SIGNAL, container.id)
        # kubelet signals at once, unless a hook or other containers come first.
        return bool(container.pre_stop) or container.name in self._pod.sidecars

    def _predecessors(self, container: Container) -> list[Container]:
        """A sidecar outlives the main containers, and the sidecars that started after it."""
        sidecars = list(self._pod.sidecars)
        if container.name not in sidecars:
            return []
        outliving = sidecars[: sidecars.index(container.name) + 1]
        return [other for other in self._pod.containers if other.name not in outliving]

    async def _signal(self, container: Container, end: float) -> None:
        """Ends once the signal must have gone out. The runtime's call goes on until the container has exited."""
        await within(_SIGNAL_DELIVERY, asyncio.shield(self._shutdown.duties.start(self._send_signal(container, end))))

    async def _send_signal(self, container: Container, end: float) -> None:
        problem, sent = self._shutdown.stock.cri_problem, now()
        if not problem:
            try:
                # The runtime's own KILL comes after ours, so we know who was killed.
                await self._machine.cri.stop_container(container.id, math.ceil(end - now()) + 1)
            except CriError as error:
                # A runtime that fails later on has sent the signal first.
                problem = str(error) if now() - sent < _SIGNAL_DELIVERY else None
        if problem and not await within(0.01, exited(self._shutdown, [container])):
            detail = f"no CRI ({problem}); containers get TERM, a wait and KILL, with no preStop hook"
            self._shutdown.remark("Runtime", detail, Outcome.DEGRADED)
            for main in container.processes[:1]:
                self._machine.processes.signal(main, signal.SIGTERM)

    async def _await_hook(self, container: Container, handler: Json) -> None:
        hook = self._shutdown.once(Step.PRE_STOP, container.id, lambda: self._run_hook(container, handler))
        if hook and not hook.done():
            gone = exited(self._shutdown, [container])
            if await first_of(asyncio.shield(hook), gone, timeout=self._grace_end - now()) is None:
                self._record_hook(container, Outcome.TIMED_OUT, "it used up the pod's grace")
            hook.cancel()
        elif self._shutdown.was_cut_off(Step.PRE_STOP, container.id) and not self._checkpoint.has(
            Step.SIGNAL, container.id
        ):
            self._record_hook(container, Outcome.FAILED, "it was cut off when the process that ran it died")

    async def _run_hook(self, container: Container, handler: Json) -> None:
        try:
            match handler:
                case {"exec": {"command": list(command)}}:
                    if code := await self._machine.cri.execute(container.id, command, self._grace_end - now() + 1):
                        raise HookError(f"exited with {code}")
                case {"httpGet": dict(request)}:
                    headers = [(header["name"], header["value"]) for header in request.get("httpHeaders", ())]
                    await self._machine.hooks.http_get(await self._url(container, request), headers)
                case {"sleep": dict(pause)}:
                    await asyncio.sleep(pause.get("seconds", 0))
                case _:
                    raise HookError("kubelet runs no hook of this kind either")
        except Exception as error:  # noqa: BLE001 - whatever befalls the hook, the signal must follow
            # A hook that ends its container on purpose dies with it.
            if not await within(0.1, exited(self._shutdown, [container])):
                self._record_hook(container, Outcome.FAILED, self._shutdown.explain(error))

    async def _url(self, container: Container, request: Json) -> str:
        host = request.get("host") or await self._machine.cri.sandbox_address(container.sandbox)
        host = host or self._pod.address or "127.0.0.1"
        port = container.named_ports.get(request["port"], request["port"])
        authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        return f"{request.get('scheme', 'http').lower()}://{authority}/{request.get('path', '').removeprefix('/')}"

    def _record_hook(self, container: Container, outcome: Outcome, detail: str) -> None:
        facts = {"namespace": self._pod.namespace, "pod": self._pod.name}
        self._shutdown.record(Topic.HOOK, f"preStop of {self._pod}/{container.name}", outcome, detail, None, **facts)
