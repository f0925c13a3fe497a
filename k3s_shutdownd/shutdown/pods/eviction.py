"""Moving one pod away: the API evicts it, kubelet stops it, and we step in where kubelet doesn't."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, DisruptionBudgetError, PodChangedError
from k3s_shutdownd.core.pods import Container, Pod
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.core.report import Outcome
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.node.interfaces import Processes
from k3s_shutdownd.node.machine import Machine
from k3s_shutdownd.plan import timing
from k3s_shutdownd.plan.budgets import budgets_can_be_met
from k3s_shutdownd.plan.pod_plan import Action
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.runtime.volumes import VOLUME
from k3s_shutdownd.shutdown.budgets import Budgets
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.pods.kubelet import Kubelet
from k3s_shutdownd.shutdown.pods.schedule import StopWindow
from k3s_shutdownd.shutdown.pods.stopper import PodStopper
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.traffic.endpoints import Traffic
from k3s_shutdownd.store.checkpoint import Checkpoint, Step

_LOWEST_PRIORITY = 19


class _CalledOffError(Exception):
    """The plan no longer evicts the pod."""


class Eviction:
    def __init__(
        self,
        window: StopWindow,
        cluster: Cluster,
        traffic: Traffic,
        budgets: Budgets,
        recorder: Recorder,
        is_called_off: Callable[[], Awaitable[bool]],
    ) -> None:
        self._is_called_off = is_called_off
        self._window, self._pod, self._cluster, self._recorder = window, window.planned.pod, cluster, recorder
        self._traffic, self._budgets, self._began = traffic, budgets, now()
        self._for_traffic = window.wait_for_traffic().until(Timetable.last_service_exit)
        if window.end.timetable.config.hand_over_timeout:
            self._for_traffic = self._for_traffic.patiently()
        self.sent_at, self.grace = self._began, window.grace()
        """Of the last request."""

    async def request(self, budget_timeout: float) -> bool:
        """Whether the pod is terminating now."""
        try:
            if not await self._evict(budget_timeout):
                await self._leave_services(asking=False)
                await self._cluster.mark_disrupted(self._pod)
                await self._cluster.delete(self._pod, self._grace_from_now)
        except _CalledOffError:
            return False
        except ApiError as error:
            if not self._cluster.view.shows_deletion(self._pod):  # Else only the answer was lost.
                if self._cluster.is_reachable:
                    detail = f"can't be deleted ({error}), so it stops in place"
                    self._recorder.remark(str(self._pod), detail, Outcome.DEGRADED)
                return False
        return True

    async def _evict(self, budget_timeout: float) -> bool:
        """If not, the reason is on the record. That comes first, since a deletion can land unheard."""
        grace = self._window.planned.grace
        budget = self._window.wait(lambda left, window: min(budget_timeout, timing.for_a_budget(left, window, grace)))
        budget = budget.until(Timetable.last_eviction).patiently()
        lag, objection = self._window.end.timetable.kubelet_lag, None
        while True:
            try:
                version = await self._leave_services(asking=True)
                # An answer is worth waiting for even when the budget isn't.
                answer = self._window.wait(lambda left, window: timing.for_an_answer(left, window, lag))
                if await answer.allows(self._cluster.evict(self._pod, self._grace_from_now, version)):
                    return True
                break
            except PodChangedError:
                await asyncio.sleep(timeouts.GLANCE)
            except DisruptionBudgetError as error:
                if self._stops_either_way():
                    self._recorder.remark(str(self._pod), f"deleted, since it would stop either way ({error})")
                    return False
                objection = error
                if error.permanent or budget.has_passed:
                    break
                await self._budgets.pause_after(self._pod, error, budget)
            except ApiError as error:
                if not self._cluster.is_reachable:
                    raise
                if self._budgets.waits_out(error) and not budget.has_passed:
                    await self._budgets.pause_after(self._pod, error, budget)
                    continue
                await self._budgets.bypass(self._pod, f"can't be evicted ({error})")
                return False
        if self._cluster.view.shows_deletion(self._pod):
            return True
        await self._go_on_if_planned()
        if objection:
            await self._budgets.override(self._pod, objection, now() - self._began)
        else:
            await self._budgets.bypass(self._pod, f"its eviction wasn't answered in {now() - self._began:.0f} s")
        return False

    def _stops_either_way(self) -> bool:
        """No wait brings a replacement for a pod with nowhere to go. Only `reboot` has the choice not to stop it."""
        has_choice = self._budgets.are_binding and budgets_can_be_met(self._traffic.facts)
        return self._window.planned.action is Action.EVICT_FOR_API and not has_choice

    async def _leave_services(self, *, asking: bool) -> str:
        """Returns the pod's version if it is out of them, since kubelet may put it back at the last moment."""
        patience = self._for_traffic
        await self._go_on_if_planned()
        if not patience.has_passed and self._window.planned.action.moves:
            await patience.allows(
                self._traffic.leave(self._pod, self._budgets.ask_before_marking_not_ready if asking else None)
            )
            await self._go_on_if_planned()
            latest = self._cluster.view.latest(self._pod)
            if latest and not latest.ready and self._pod.uid in self._cluster.marked_not_ready_at:
                return latest.version
        return ""

    async def _go_on_if_planned(self) -> None:
        if await self._is_called_off():
            raise _CalledOffError

    def _grace_from_now(self) -> int:
        self.sent_at, self.grace = now(), self._window.grace()
        return self.grace


class PodMover:
    def __init__(
        self,
        machine: Machine,
        cluster: Cluster,
        traffic: Traffic,
        budgets: Budgets,
        tracker: PodTracker,
        kubelet: Kubelet,
        stopper: PodStopper,
        checkpoint: Checkpoint,
        recorder: Recorder,
    ) -> None:
        self.last_request, self._traffic, self._budgets = 0.0, traffic, budgets
        self._cluster, self._tracker, self._kubelet, self._stopper = cluster, tracker, kubelet, stopper
        self._volumes, self._checkpoint, self._recorder = machine.volumes, checkpoint, recorder
        self._containerd = machine.containerd
        self._shims, self._tasks = ShimPriority(machine.processes), Tasks(recorder.record_failure)

    async def note_volumes(self, pods: Sequence[Pod]) -> None:
        """Beforehand, because kubelet removes its notes on a volume as it lets go of it."""
        for pod in pods:
            for volume in await self._volumes.of_pods([pod.uid]) if pod.has_external_volumes else ():
                self._checkpoint.note(Step.VOLUME, now(), f"{pod.uid} {volume.name}", VOLUME.dump(volume))

    async def move(
        self, window: StopWindow, budget_timeout: float, is_called_off: Callable[[], Awaitable[bool]]
    ) -> None:
        """A pod that this leaves running is stopped in place later."""
        pod = window.planned.pod
        if not self._tracker.was_evicted(pod) and not await self._evict(window, budget_timeout, is_called_off):
            return
        self._note_lost_hooks(pod)
        if await self._kubelet.stops(window):
            self._tasks.start(self._lower_shim_priority(pod))
        elif self._cluster.view.shows_deletion(pod):  # Or kubelet would restart it.
            await self._stopper.stop(window, for_good=False)

    def close(self) -> None:
        self._tasks.cancel()
        self._shims.restore()

    async def _evict(
        self, window: StopWindow, budget_timeout: float, is_called_off: Callable[[], Awaitable[bool]]
    ) -> bool:
        pod = window.planned.pod
        self.last_request = now()
        if pod.terminating:
            self._tracker.note_evicted(pod, now(), pod.grace)
            return True
        eviction = Eviction(window, self._cluster, self._traffic, self._budgets, self._recorder, is_called_off)
        if is_terminating := await eviction.request(budget_timeout):
            self.last_request = now()
            self._tracker.note_evicted(pod, eviction.sent_at, eviction.grace)
        return is_terminating

    def _note_lost_hooks(self, pod: Pod) -> None:
        """kubelet tells us nothing of a hook that fails."""
        if any("exec" in (each.pre_stop or ()) for each in pod.containers) and not self._containerd.has_room():
            self._recorder.remark(str(pod), "/run is full, so its preStop hook can't run", Outcome.DEGRADED)

    async def _lower_shim_priority(self, pod: Pod) -> None:
        """Only once the exit codes are known, since an old kernel leaves it to the shim to tell them."""
        if runs := self._tracker[pod].stopped_runs:
            await asyncio.wait([run.watcher for run in runs])
            self._shims.lower(run.container for run in runs)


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
