"""Evicting one pod, and seeing it gone."""

import asyncio
from dataclasses import replace

from k3s_shutdownd.host.waiting import first_of, now, result_within, within
from k3s_shutdownd.model.errors import ApiError, DisruptionBudgetError
from k3s_shutdownd.model.plan import Stop
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.model.report import Outcome, Topic
from k3s_shutdownd.shutdown.back_seat import BackSeat
from k3s_shutdownd.shutdown.containers import exited, kill, record_end
from k3s_shutdownd.shutdown.context import Shutdown
from k3s_shutdownd.store.checkpoint import Step

_BUDGET_PAUSE = 0.5
_KUBELET_EXTENSION = 2.0
"""What kubelet adds to a grace that a hook has used up."""
_KUBELET_LAG = 5.0


class Eviction:
    def __init__(self, shutdown: Shutdown, stop: Stop, back_seat: BackSeat) -> None:
        self._shutdown, self._stop, self._back_seat = shutdown, stop, back_seat
        self._checkpoint, self._api = shutdown.checkpoint, shutdown.machine.api

    @property
    def _pod(self) -> Pod:
        return self._stop.pod

    async def run(self, budget_patience: float) -> None:
        """A pod that this leaves running is stopped in place later."""
        pod = self._pod
        if not self._checkpoint.has(Step.LEFT_TO_KUBELET, pod.uid):
            try:
                if not pod.terminating:
                    await self._request(budget_patience)
            except ApiError as error:
                if not self._deletion_is_known():  # Else only the answer was lost.
                    if self._shutdown.api.is_open:
                        self._shutdown.remark(str(pod), f"can't be evicted ({error})", Outcome.DEGRADED)
                    return
            grace = pod.grace if pod.terminating else self._stop.grace
            self._checkpoint.note(Step.LEFT_TO_KUBELET, now(), pod.uid, {"name": str(pod), "grace": grace})
        containers = await self._shutdown.census.containers_of(pod)
        self._stop = replace(self._stop, pod=replace(pod, containers=containers))
        await self._await_exit()

    async def _request(self, patience: float) -> None:
        session, pod, grace = self._shutdown.api, self._pod, self._stop.grace
        began = now()
        while True:
            # An answer is worth waiting for even when the budget isn't. Silence is the probe's to find.
            timeout = max(began + patience - now(), session.patience + 2)
            undecided = DisruptionBudgetError("the server didn't decide on the eviction in time", permanent=True)
            try:
                eviction = session.call_for_pod(lambda: self._api.evict(pod, grace), slow=True)
                return await result_within(timeout, eviction, undecided)
            except DisruptionBudgetError as error:
                if error.permanent or now() + _BUDGET_PAUSE > began + patience:
                    return await self._override(str(error), now() - began)
            await asyncio.sleep(_BUDGET_PAUSE)

    async def _override(self, objection: str, waited: float) -> None:
        shutdown, pod = self._shutdown, self._pod
        # First, since a deletion can land without our hearing of it. If it fails, the pod stops in place all the same.
        if all(entry.subject != str(pod) for entry in shutdown.report.about(Topic.OVERRIDE)):
            shutdown.record(Topic.OVERRIDE, str(pod), Outcome.OVERRIDDEN, objection, waited)
            message = f"Stopping {pod} against its disruption budget after {waited:.0f} s: {objection}"
            shutdown.post_event("DisruptionBudgetOverridden", message, warning=True)
        await shutdown.api.call_for_pod(lambda: self._api.mark_disrupted(pod))
        await shutdown.api.call_for_pod(lambda: self._api.delete(pod, self._stop.grace))

    async def _await_exit(self) -> None:
        shutdown, pod, grace = self._shutdown, self._pod, self._stop.grace
        since = self._checkpoint.time_of(Step.LEFT_TO_KUBELET, pod.uid) or 0
        kubelets_end = since + self._checkpoint.value(Step.LEFT_TO_KUBELET, pod.uid)["grace"]
        # Shortening a terminating pod's grace through the API wouldn't interrupt kubelet.
        cut_short = kubelets_end > now() + grace + 1
        slack = _KUBELET_EXTENSION + min(_KUBELET_LAG, shutdown.budget.total / 10)
        wait = grace if cut_short else kubelets_end + slack - now()
        if await first_of(exited(shutdown, pod.containers), self._never_delivered(), timeout=wait) == 0:
            recorded = record_end(shutdown, self._stop, "evicted", since)
            # No sooner, since an old kernel leaves it to the shim to tell the exit codes.
            recorded.add_done_callback(lambda _: self._back_seat.take(pod))
        elif cut_short and self._deletion_is_known():
            killed = [container.name for container in pod.containers if await kill(shutdown, container)]
            record_end(shutdown, self._stop, "evicted", since, killed)
        elif not await within(0.01, exited(shutdown, pod.containers)):
            # Had kubelet begun, it would have killed the pod by now. So its hook and signal are still due.
            self._checkpoint.note(Step.MISSED_BY_KUBELET, now(), pod.uid)
            shutdown.remark(str(pod), "kubelet didn't act on the eviction")

    async def _never_delivered(self) -> None:
        """kubelet hears from the API the way we do. What didn't reach us before the silence didn't reach it."""
        await self._shutdown.api.ended.wait()
        if self._deletion_is_known():
            await asyncio.Event().wait()

    def _deletion_is_known(self) -> bool:
        latest = self._shutdown.mirror.latest(self._pod)
        return latest is None or latest.terminating
