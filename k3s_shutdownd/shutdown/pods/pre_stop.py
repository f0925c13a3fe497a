"""Running a container's preStop hook, once."""

import asyncio

from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.model.errors import CriError, HookError
from k3s_shutdownd.model.pods import Container, Json, Pod
from k3s_shutdownd.model.report import Outcome, Topic
from k3s_shutdownd.shutdown.deadline import Deadline
from k3s_shutdownd.shutdown.pods.runs import Run
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.seams import Cri, Hooks
from k3s_shutdownd.store.checkpoint import Attempt, Checkpoint, Step

_TIME_TO_DIE = 0.1


class PreStopHooks:
    def __init__(self, cri: Cri, hooks: Hooks, checkpoint: Checkpoint, recorder: Recorder) -> None:
        self._cri, self._hooks, self._checkpoint, self._recorder = cri, hooks, checkpoint, recorder

    async def run(self, pod: Pod, run: Run, deadline: Deadline) -> None:
        """Whatever befalls the hook, this returns, since the signal must follow."""
        container, checkpoint = run.container, self._checkpoint
        if not container.pre_stop or checkpoint.has(Step.SIGNAL, container.id):
            return
        attempt = checkpoint.attempt(Step.PRE_STOP, container.id)
        if attempt is Attempt.IN_DOUBT:
            self._record(pod, container, Outcome.FAILED, "it was cut off when the process that ran it died")
        if attempt is not Attempt.NONE:
            return
        with checkpoint.attempting(Step.PRE_STOP, now(), container.id):
            try:
                hook = self._perform(pod, container, container.pre_stop, deadline)
                if await deadline.first_of(hook, run.exited()) is None:
                    self._record(pod, container, Outcome.TIMED_OUT, "it used up the pod's grace")
            except Exception as error:  # noqa: BLE001 - recorded, and with its traceback if it is a bug
                # A hook that ends its container on purpose dies with it.
                if not await deadline.within(_TIME_TO_DIE).allows(run.exited()):
                    self._record(pod, container, Outcome.FAILED, self._recorder.explain(error))

    async def _perform(self, pod: Pod, container: Container, handler: Json, deadline: Deadline) -> None:
        match handler:
            case {"exec": {"command": list(command)}}:
                if code := await self._cri.execute(container.id, command, deadline.left + 1):
                    raise HookError(f"exited with {code}")
            case {"httpGet": dict(request)}:
                headers = [(header["name"], header["value"]) for header in request.get("httpHeaders", ())]
                await self._hooks.http_get(await self._url(pod, container, request), headers)
            case {"sleep": dict(pause)}:
                await asyncio.sleep(pause.get("seconds", 0))
            case _:
                raise HookError("kubelet runs no hook of this kind either")

    async def _url(self, pod: Pod, container: Container, request: Json) -> str:
        try:
            host = request.get("host") or await self._cri.sandbox_address(container.sandbox)
        except CriError:
            if not (host := pod.address):  # Or the request would go to a port of the host's.
                raise
        host = host or pod.address or "127.0.0.1"
        port = container.named_ports.get(request["port"], request["port"])
        authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        return f"{request.get('scheme', 'http').lower()}://{authority}/{request.get('path', '').removeprefix('/')}"

    def _record(self, pod: Pod, container: Container, outcome: Outcome, detail: str) -> None:
        facts = {"namespace": pod.namespace, "pod": pod.name}
        self._recorder.record(Topic.HOOK, f"preStop of {pod}/{container.name}", outcome, detail, None, **facts)
