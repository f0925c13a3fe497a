"""To move one pod away, the API evicts it, kubelet stops it, and we step in where kubelet doesn't."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Protocol

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, DisruptionBudgetError, PodChangedError
from k3s_shutdownd.core.pods import Container, Pod
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.core.report import Outcome
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.node.interfaces import Containerd, Processes, Volumes
from k3s_shutdownd.plan.pod_plan import BudgetCheck, ServiceExit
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


class EvictionPhase(Protocol):
    """An eviction asks this of its phase, since the plan may change while it waits."""

    @property
    def resumed_at(self) -> float:
        """Returns when the API and kubelet were last back after an outage."""

    async def may_go(self, window: StopWindow) -> bool:
        """Says whether the pod is still to be evicted, once all that must come first is over."""

    def note_refusal(self, pod: Pod) -> None: ...


class Eviction:
    def __init__(
        self,
        window: StopWindow,
        phase: EvictionPhase,
        cluster: Cluster,
        traffic: Traffic,
        budgets: Budgets,
        recorder: Recorder,
    ) -> None:
        self._window, self._pod, self._phase, self._cluster = window, window.planned.pod, phase, cluster
        self._traffic, self._budgets, self._recorder = traffic, budgets, recorder
        self.sent_at, self.grace = now(), window.grace()
        """The last request was sent at this time, and with this grace."""

    async def request(self) -> bool:
        """Returns whether the pod is terminating now."""
        try:
            if not await self._evict():
                await self._leave_services(asking=False)
                await self._cluster.mark_disrupted(self._pod)
                await self._cluster.delete(self._pod, self._grace_from_now)
        except _CalledOffError:
            return False
        except ApiError as error:
            if not self._cluster.view.shows_deletion(self._pod):  # Otherwise only the answer was lost.
                if self._cluster.is_reachable:
                    detail = f"can't be deleted ({error}), so it stops in place"
                    self._recorder.remark(str(self._pod), detail, Outcome.DEGRADED)
                return False
        finally:
            self._recorder.stop_waiting(self._pod)
        return True

    async def _evict(self) -> bool:
        """Returns whether the pod was evicted.

        If not, the reason is put on the record first, since a deletion can land unheard.
        """
        await self._go_on_if_planned()
        began, patience, objection = now(), self._wait_for_budget(), None
        while True:
            try:
                await self._budgets.refuse_in_a_switchover(self._pod)
                version = await self._leave_services(asking=True)
                answer = self._window.wait(lambda allowance: allowance.answer_wait)
                if await answer.allows(self._cluster.evict(self._pod, self._grace_from_now, version)):
                    return True
                break
            except PodChangedError:
                await asyncio.sleep(timeouts.GLANCE)
            except DisruptionBudgetError as error:
                if self._window.planned.budget is BudgetCheck.NONE:
                    self._recorder.remark(str(self._pod), f"deleted, since it would stop either way ({error})")
                    return False
                objection = error
                self._phase.note_refusal(self._pod)
                if self._phase.resumed_at > began:  # No replacement could get ready during the outage.
                    began, patience = now(), self._wait_for_budget()
                if error.permanent or patience.has_passed:
                    break
                await self._budgets.pause_after(self._pod, error, patience)
            except ApiError as error:
                if self._cluster.view.shows_deletion(self._pod):  # Only the answer was lost.
                    return True
                if not self._cluster.is_reachable:
                    continue
                if not self._budgets.may_pass(error) or patience.has_passed:
                    await self._bypass_budget(f"can't be evicted ({error})")
                    return False
                await self._budgets.pause_after(self._pod, error, patience)
        await self._go_on_if_planned()
        if self._cluster.view.shows_deletion(self._pod):
            return True
        if objection:
            await self._budgets.override(self._pod, objection, now() - began)
        else:
            await self._bypass_budget(f"its eviction wasn't answered in {now() - began:.0f} s")
        return False

    def _wait_for_budget(self) -> Deadline:
        planned = self._window.wait(lambda allowance: allowance.budget_wait).until(Timetable.last_service_exit)
        return self._budgets.patience(planned)

    async def _bypass_budget(self, problem: str) -> None:
        await self._budgets.go_on_unasked(f"{self._pod}: {problem}")
        self._recorder.remark(str(self._pod), f"{problem}, so it is deleted", Outcome.DEGRADED)

    async def _leave_services(self, *, asking: bool) -> str:
        """Returns the pod's version if it is out of them, since kubelet may put it back at the last moment."""
        await self._go_on_if_planned()
        patience = self._window.wait_for_traffic().until(Timetable.last_service_exit)
        if patience.has_passed or ServiceExit.BEFORE_ITS_EVICTION not in self._window.planned.leaves_services:
            return ""
        ask_budget = self._budgets.ask_before_marking_not_ready if asking else None
        await patience.allows(self._traffic.leave(self._pod, ask_budget))
        await self._go_on_if_planned()
        latest = self._cluster.view.latest(self._pod)
        is_out = latest and not latest.ready and self._pod.uid in self._cluster.marked_not_ready_at
        return latest.version if latest and is_out else ""

    async def _go_on_if_planned(self) -> None:
        if not await self._phase.may_go(self._window):
            raise _CalledOffError

    def _grace_from_now(self) -> int:
        self.sent_at, self.grace = now(), self._window.grace()
        return self.grace


class PodMover:
    def __init__(
        self,
        volumes: Volumes,
        containerd: Containerd,
        processes: Processes,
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
        self._volumes, self._checkpoint, self._recorder = volumes, checkpoint, recorder
        self._containerd = containerd
        self._noted: set[str] = set()
        self._shims, self._tasks = ShimPriority(processes), Tasks(recorder.record_failure)

    async def note_volumes(self, pods: Sequence[Pod]) -> None:
        """Notes them beforehand, because kubelet removes its notes on a volume as it lets go of it."""
        for pod in (pod for pod in pods if pod.uid not in self._noted):
            self._noted.add(pod.uid)
            for volume in await self._volumes.of_pods([pod.uid]) if pod.has_external_volumes else ():
                self._checkpoint.note(Step.VOLUME, now(), f"{pod.uid} {volume.name}", VOLUME.dump(volume))

    async def move(self, window: StopWindow, phase: EvictionPhase) -> None:
        """A pod that this leaves running is stopped in place later."""
        pod = window.planned.pod
        if not self._tracker.was_evicted(pod) and not await self._evict(window, phase):
            return
        self._note_lost_hooks(pod)
        if await self._kubelet.stops(window):
            self._tasks.start(self._lower_shim_priority(pod))
        elif self._cluster.view.shows_deletion(pod):  # Otherwise kubelet would restart it.
            await self._stopper.stop(window, for_good=False)

    def close(self) -> None:
        self._tasks.cancel()
        self._shims.restore()

    async def _evict(self, window: StopWindow, phase: EvictionPhase) -> bool:
        pod = window.planned.pod
        self.last_request = now()
        if pod.terminating:
            self._tracker.note_evicted(pod, now(), pod.grace)
            return True
        eviction = Eviction(window, phase, self._cluster, self._traffic, self._budgets, self._recorder)
        if is_terminating := await eviction.request():
            self.last_request = now()
            self._tracker.note_evicted(pod, eviction.sent_at, eviction.grace)
        return is_terminating

    def _note_lost_hooks(self, pod: Pod) -> None:
        """kubelet tells us nothing of a hook that fails."""
        if any("exec" in (each.pre_stop or ()) for each in pod.containers) and not self._containerd.has_room():
            self._recorder.remark(str(pod), "/run is full, so its preStop hook can't run", Outcome.DEGRADED)

    async def _lower_shim_priority(self, pod: Pod) -> None:
        """Waits until the exit codes are known, since an old kernel leaves it to the shim to tell them."""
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
