"""This module stops a pod where it is, as kubelet would."""

import asyncio
import math
import signal

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import CriError, HookError
from k3s_shutdownd.core.pods import Container, Pod
from k3s_shutdownd.core.report import Outcome, Topic
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import all_of, first_of, now, within
from k3s_shutdownd.node.interfaces import Cri, Hooks, Processes
from k3s_shutdownd.plan import timing
from k3s_shutdownd.shutdown.pods.schedule import StopWindow
from k3s_shutdownd.shutdown.pods.tracked_pod import Run, StopMethod, StopRequest
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.pods.watchdog import HUNG, RuntimeWatchdog, runtime_answers
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.store.checkpoint import Attempt, Checkpoint, Step

_OVERSTAYED = "it still ran when the stop signal was due"


class PodStopper:
    def __init__(
        self,
        cri: Cri,
        processes: Processes,
        hooks: Hooks,
        tracker: PodTracker,
        watchdog: RuntimeWatchdog,
        checkpoint: Checkpoint,
        recorder: Recorder,
        deadline: Deadline,
    ) -> None:
        self._cri, self._processes, self._watchdog = cri, processes, watchdog
        self._tracker, self._checkpoint, self._recorder, self._deadline = tracker, checkpoint, recorder, deadline
        self._hooks = PreStopHooks(cri, hooks, watchdog, checkpoint, recorder)
        self._calls = Tasks(recorder.record_failure)

    async def stop(self, window: StopWindow, *, for_good: bool) -> None:
        """`for_good` says that kubelet has gone, so that nothing of the pod can start again."""
        pod, tracker = window.planned.pod, self._tracker
        try:
            unknown = (tracker.is_unknown_to_kubelet(run, pod) for run in tracker[pod].running)
            if tracker.kubelet_began(pod) and any(unknown):
                tracker.note_missed(pod)
            since = tracker.stop_requested_at(pod) or now()
            if began := tracker.kubelet_began(pod):
                stop_request = StopRequest(StopMethod.EVICTED, window.planned, *began)
            else:
                method = StopMethod.BY_SIGNALS if tracker.inventory.cri_problem else StopMethod.IN_PLACE
                stop_request = StopRequest(method, window.planned, since, window.grace())
            hook_end = window.hook_end(tracker.begin(pod, stop_request))
            lag = self._deadline.timetable.kubelet_lag if began else 0  # kubelet counts from when it acts.
            grace = window.end.until(lambda _: since + lag + window.planned.grace)
            await all_of(*(self._stop_container(pod, run, hook_end, grace, window.end) for run in tracker[pod].running))
            tracker.finish(pod, for_good=for_good)
        except Exception as error:  # noqa: BLE001 - one pod's trouble must not upset the order of the others
            tracker.fail(pod, self._recorder.explain(error))

    def close(self) -> None:
        self._calls.cancel()

    async def _stop_container(self, pod: Pod, run: Run, hook_end: Deadline, grace: Deadline, end: Deadline) -> None:
        before_signal = end.portion(end.timetable.before_the_signal).until(lambda _: grace.at)
        await self._see_hook_through(pod, run, before_signal.until(lambda _: hook_end.at))
        if names := pod.stopping_before(run.container.name):
            earlier = (each for each in self._tracker[pod].running if each.container.name in names)
            await before_signal.allows(all_of(*(each.exited() for each in earlier)))
        attempt, extended = self._signal_so_far(pod, run), now() + timeouts.KUBELET_EXTENSION
        limit = end.until(lambda _: grace.at if attempt is Attempt.FINISHED else max(grace.at, extended))
        doubt = limit.portion(timing.for_a_signal_in_doubt).until(lambda _: hook_end.at)
        if attempt is Attempt.IN_DOUBT and not await doubt.allows(run.exited()):
            self._recorder.remark(str(pod), f"{run.container.name} may have missed its signal, and gets one now")
        if attempt is not Attempt.FINISHED and run.is_running:
            self._calls.start(self._signal(run, limit))
        if await limit.first_of(run.exited(), self._watchdog.hangs(run, limit)) == 1:
            self._signal_directly(run, HUNG)
        if not await limit.allows(run.exited()):
            await run.kill(self._deadline)

    async def _see_hook_through(self, pod: Pod, run: Run, deadline: Deadline) -> None:
        problem = self._tracker.inventory.cri_problem
        if self._tracker.kubelet_began(pod):
            await self._hooks.await_rest(pod, run, deadline)
        elif problem and "exec" in (run.container.pre_stop or ()):
            self._record_lack_of_runtime(problem)
        else:
            await self._hooks.run(pod, run, deadline)

    def _signal_so_far(self, pod: Pod, run: Run) -> Attempt:
        container = run.container
        attempt = self._checkpoint.attempt(Step.SIGNAL, container.id)
        if attempt is Attempt.NONE and self._tracker.kubelet_began(pod) and not run.rest_of_hook:
            # It went before we could look. It signals at once, unless a hook or other containers come first.
            return Attempt.IN_DOUBT if container.pre_stop or container.name in pod.sidecars else Attempt.FINISHED
        return attempt

    async def _signal(self, run: Run, limit: Deadline) -> None:
        """Ends once the signal must have gone out. The runtime's call goes on until the container has exited."""
        with self._checkpoint.attempting(Step.SIGNAL, now(), run.container.id):
            await within(timeouts.POLL, asyncio.shield(self._calls.start(self._send_signal(run, limit))))

    async def _send_signal(self, run: Run, limit: Deadline) -> None:
        problem = HUNG if run.is_out_of_reach else self._tracker.inventory.cri_problem
        sent = now()
        if not problem:
            try:
                # The runtime's own KILL comes after ours, so we know who was killed.
                await self._cri.stop_container(run.container.id, math.ceil(limit.left) + 1)
            except CriError as error:
                # A runtime that dies later on has sent the signal first. One that lives has failed to send it.
                if now() - sent < timeouts.POLL or await runtime_answers(self._cri):
                    problem = str(error)
        if problem:
            self._signal_directly(run, problem)

    def _signal_directly(self, run: Run, problem: str) -> None:
        was_signalled = run.was_sent_term or run.was_sent_kill
        if not was_signalled and any(map(self._processes.is_alive, run.container.processes[:1])):
            self._record_lack_of_runtime(problem)
            self._processes.signal(run.container.processes[0], signal.SIGTERM)
            run.was_sent_term = True

    def _record_lack_of_runtime(self, problem: str) -> None:
        detail = f"no CRI ({problem}); containers get TERM, a wait and KILL, and may miss their preStop hook"
        self._recorder.remark("Runtime", detail, Outcome.DEGRADED)


class PreStopHooks:
    def __init__(
        self, cri: Cri, hooks: Hooks, watchdog: RuntimeWatchdog, checkpoint: Checkpoint, recorder: Recorder
    ) -> None:
        self._cri, self._hooks, self._watchdog = cri, hooks, watchdog
        self._checkpoint, self._recorder = checkpoint, recorder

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
            if deadline.has_passed:  # Beginning it would only hold the signal up.
                self._record(pod, container, Outcome.TIMED_OUT, "no time was left for it")
                return
            try:
                hook = self._perform(pod, run, container.pre_stop, deadline)
                if await deadline.first_of(hook, run.exited()) is None:
                    self._record(pod, container, Outcome.TIMED_OUT, _OVERSTAYED)
            except Exception as error:  # noqa: BLE001 - recorded, and with its traceback if it is a bug
                # A hook that ends its container on purpose dies with it.
                if not await deadline.within(timeouts.GLANCE).allows(run.exited()):
                    self._record(pod, container, Outcome.FAILED, self._recorder.explain(error))

    async def await_rest(self, pod: Pod, run: Run, deadline: Deadline) -> None:
        """Waits for a hook that kubelet has begun."""
        if run.rest_of_hook and not await deadline.allows(run.rest_of_hook()) and run.container.pre_stop:
            self._record(pod, run.container, Outcome.TIMED_OUT, _OVERSTAYED)

    async def _perform(self, pod: Pod, run: Run, handler: Json, deadline: Deadline) -> None:
        match handler:
            case {"exec": {"command": list(command)}}:
                await self._execute(run, command, deadline)
            case {"httpGet": dict(request)}:
                headers = [(header["name"], header["value"]) for header in request.get("httpHeaders", ())]
                await self._hooks.http_get(await self._url(pod, run.container, request), headers)
            case {"sleep": dict(pause)}:
                await asyncio.sleep(pause.get("seconds", 0))
            case _:
                raise HookError("kubelet runs no hook of this kind either")

    async def _execute(self, run: Run, command: list[str], deadline: Deadline) -> None:
        execution = asyncio.ensure_future(self._cri.execute(run.container.id, command, deadline.left + 1))
        if await first_of(execution, self._watchdog.hangs(run, deadline)) == 1:
            raise HookError(HUNG)
        if code := execution.result():
            raise HookError(f"exited with {code}")

    async def _url(self, pod: Pod, container: Container, request: Json) -> str:
        try:
            host = request.get("host") or await self._cri.sandbox_address(container.sandbox)
        except CriError:
            if not (host := pod.address):  # Otherwise the request would go to a port of the host's.
                raise
        host = host or pod.address or "127.0.0.1"
        port = container.named_ports.get(request["port"], request["port"])
        authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        return f"{request.get('scheme', 'http').lower()}://{authority}/{request.get('path', '').removeprefix('/')}"

    def _record(self, pod: Pod, container: Container, outcome: Outcome, detail: str) -> None:
        facts = {"namespace": pod.namespace, "pod": pod.name}
        self._recorder.record(Topic.HOOK, f"preStop of {pod}/{container.name}", outcome, detail, None, **facts)
