"""The owner of the disruption budgets: it asks them, and no pod stops against one without its say."""

import asyncio

from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.model import timing
from k3s_shutdownd.model.errors import ApiError, DisruptionBudgetError
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.model.report import Outcome, Topic
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.deadline import Deadline
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.veto import Veto

_PAUSE = 0.5


class Budgets:
    def __init__(self, cluster: Cluster, veto: Veto, recorder: Recorder) -> None:
        self._cluster, self._veto, self._recorder = cluster, veto, recorder

    @property
    def are_binding(self) -> bool:
        return self._veto.is_held

    async def ask_before_withdrawal(self, pod: Pod) -> None:
        """A webhook hears the real eviction in any case, since only that makes KubeVirt's move a machine."""
        try:
            await self._cluster.rehearse_eviction(pod)
        except DisruptionBudgetError as refusal:
            if refusal.is_by_webhook:
                await self._cluster.evict(pod, lambda: pod.grace, "")
            raise

    async def await_consent(self, pod: Pod, patience: Deadline, answers_by: Deadline) -> None:
        """For a pod that stops in place."""
        began = now()
        while True:
            try:
                answer = asyncio.ensure_future(self._cluster.rehearse_eviction(pod))
                if not await answers_by.within(timing.REQUEST_PATIENCE).allows(answer):
                    raise ApiError("no answer in time")
                return None
            except DisruptionBudgetError as refusal:
                if refusal.permanent or patience.has_passed:
                    return await self.override(pod, refusal, now() - began)
                await self.pause_after(pod, refusal, patience)
            except ApiError as error:
                if self.waits_out(error) and not patience.has_passed:
                    await self.pause_after(pod, error, patience)
                    continue
                await self._veto.cast(f"the budget of {pod} can't be asked ({error})")
                if self._cluster.is_reachable:  # Else its loss is on the record already.
                    self._recorder.remark(str(pod), f"its budget can't be asked ({error})", Outcome.DEGRADED)
                return None

    def waits_out(self, refusal: ApiError) -> bool:
        """Some webhooks, such as Strimzi's, answer with an error while their operator moves the pod."""
        return self.are_binding and refusal.is_by_webhook

    async def pause_after(self, pod: Pod, refusal: ApiError, patience: Deadline) -> None:
        self._recorder.say_waiting(f"{pod} may not stop yet ({refusal})", patience)
        await patience.within(max(_PAUSE, refusal.retry_after)).reached()

    async def override(self, pod: Pod, refusal: DisruptionBudgetError, waited: float) -> None:
        await self._veto.cast(f"the budget of {pod} didn't yield in {waited:.0f} s: {refusal}")
        if not self._recorder.has(Topic.OVERRIDE, str(pod)):
            self._recorder.record(Topic.OVERRIDE, str(pod), Outcome.OVERRIDDEN, str(refusal), waited)
            message = f"Stopping {pod} against its disruption budget after {waited:.0f} s: {refusal}"
            self._cluster.post_event("DisruptionBudgetOverridden", message, warning=True)

    async def bypass(self, pod: Pod, problem: str) -> None:
        """Before a pod is deleted whose budget has said neither yes nor no."""
        await self._veto.cast(f"{pod}: {problem}")
        self._recorder.remark(str(pod), f"{problem}, so it is deleted", Outcome.DEGRADED)
