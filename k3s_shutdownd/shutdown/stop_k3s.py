"""This module stops k3s so that nothing is restarted, and then has containerd run alone."""

import asyncio
import contextlib
import math
import signal
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import CriError, Error, SystemdError
from k3s_shutdownd.core.installation import Installation
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.processes import K3S_NAMES, Process, k3s_and_runtimes
from k3s_shutdownd.core.report import Outcome
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.systemd import UnitState
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import all_of, first_of, now
from k3s_shutdownd.node.facts import state_of_k3s
from k3s_shutdownd.node.interfaces import Containerd, Cri, Mounts, Processes, Systemd
from k3s_shutdownd.node.recovery import our_containerd
from k3s_shutdownd.plan import timing
from k3s_shutdownd.plan.infrastructure import Layer
from k3s_shutdownd.plan.pod_plan import PodPlan, ServiceExit
from k3s_shutdownd.plan.tiers import order
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.deletions import Deletions
from k3s_shutdownd.shutdown.pods.kubelet import Kubelet
from k3s_shutdownd.shutdown.pods.schedule import Schedule
from k3s_shutdownd.shutdown.pods.stopper import PodStopper
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.pods.watchdog import runtime_answers
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.traffic.endpoints import Traffic
from k3s_shutdownd.shutdown.traffic.hand_overs import HandOvers
from k3s_shutdownd.store.checkpoint import Checkpoint, Step


@dataclass(frozen=True)
class K3sProcess:
    installation: Installation
    systemd: Systemd
    processes: Processes
    cri: Cri
    containerd: Containerd
    has_wireguard: Callable[[], bool]
    checkpoint: Checkpoint
    recorder: Recorder
    tasks: Tasks
    has_paused_runtime: asyncio.Event = field(default_factory=asyncio.Event)
    """From then on kubelet can restart no container."""

    async def state(self) -> UnitState:
        return await state_of_k3s(self.installation, self.systemd, self.processes)

    async def with_kubelet(self) -> Process | None:
        """Returns k3s's main process, if that has come as far as running kubelet."""
        unit = await self.state()
        return self.processes.find(unit.main_pid) if unit.active else None

    async def stop(
        self, deadline: Deadline, while_kubelet_runs: Callable[[list[Process]], None], *, runs_on: bool
    ) -> None:
        """`while_kubelet_runs` gets a last look at the processes, unless kubelet has gone already."""
        if not await self._is_safe_to_stop():
            return
        # These run side by side, since PID 1 is at its busiest now.
        stopping = self.tasks.start(self._system_is_stopping())
        unit, processes = await asyncio.gather(self.state(), self.processes.scan())
        if unit.wanted:
            self.checkpoint.note(Step.K3S_STOPPED, now(), value=self.installation.unit)
        main = self.processes.find(unit.main_pid) if unit.main_pid else None
        k3s, runtimes = k3s_and_runtimes(main, processes) if main else ([], [])
        if main and unit.active:
            while_kubelet_runs(processes)

        def kill(reason: str) -> None:
            self.recorder.remark("k3s", f"killed, because {reason}")
            for process in k3s:
                self.processes.signal(process, signal.SIGKILL)

        def patience() -> Deadline:
            return deadline.portion(timing.for_others).within(timeouts.CALL)

        has_wireguard = main is not None and self.has_wireguard()
        if has_wireguard and not runs_on:
            kill("a clean exit would take down flannel's WireGuard device")
        with self._paused(runtimes):
            await patience().allows(asyncio.wait([self.tasks.start(self._ask_to_exit(main, stopping))]))
            time_to_exit = patience().within(timeouts.FLANNEL_RUNS_ON if has_wireguard else math.inf)
            if k3s and not await time_to_exit.allows(self._exit_of(k3s)):
                kill("it didn't exit in time")
            await patience().allows(self.processes.exited(runtimes))

    async def start_runtime_alone(self) -> None:
        """Hooks and stop signals need it, and so does a container that logs: without a reader, its output blocks.

        Returns when it answers, however long that takes.
        """
        if not await self.containerd.has_bundles():
            return
        ours = list(filter(self.processes.is_alive, our_containerd(self.checkpoint)))
        if not ours:
            if await runtime_answers(self.cri):
                return
            ours = [await self.containerd.start()]
            self.checkpoint.note(Step.CONTAINERD, now(), str(ours[0].pid), ours[0].started)
        if await first_of(self._answer(), self.processes.exited(ours)) != 0:
            raise CriError("it exited; see its log")

    @contextlib.contextmanager
    def _paused(self, runtimes: Sequence[Process]) -> Iterator[None]:
        """kubelet may run on for seconds. It mustn't signal a container after we have noted that it hasn't."""
        for runtime in runtimes:
            self.processes.signal(runtime, signal.SIGSTOP)
            self.has_paused_runtime.set()
        try:
            yield
        finally:
            for runtime in runtimes:  # It dies with k3s, unless we were cut off first.
                self.processes.signal(runtime, signal.SIGCONT)

    async def _is_safe_to_stop(self) -> bool:
        if not (lines := " and ".join(self.installation.killing_lines)):
            return True
        try:
            await self.systemd.spare_children(self.installation.unit)
        except Error as error:
            detail = f"left running, since {lines} would kill the pods, and can't be set aside ({error})"
            self.recorder.remark("k3s", detail, Outcome.DEGRADED)
            return False
        self.recorder.remark("k3s", f"stopped without regard to {lines}, which could kill the pods")
        return True

    async def _system_is_stopping(self) -> bool:
        """If systemd doesn't say, it is still asked to stop k3s, which it would otherwise restart."""
        with contextlib.suppress(SystemdError):
            return await self.systemd.is_stopping()
        return False

    async def _ask_to_exit(self, main: Process | None, system_is_stopping: Awaitable[bool]) -> None:
        if not await system_is_stopping:
            await self.systemd.stop(self.installation.unit)
        elif main:  # Its stop job is queued behind ours, which also keeps it from being restarted.
            self.processes.signal(main, signal.SIGTERM)

    async def _exit_of(self, k3s: list[Process]) -> None:
        """A shell that has run k3s without `exec` ends on TERM, and doesn't pass it on."""
        *forks, main = k3s
        if forks and main.name not in K3S_NAMES:
            await self.processes.exited([main])
            self.processes.signal(forks[-1], signal.SIGTERM)
        await self.processes.exited(k3s)

    async def _answer(self) -> None:
        began = now()
        while True:
            with contextlib.suppress(CriError):
                return await self.cri.ping()
            await asyncio.sleep(timing.between_pings(now() - began))


@dataclass
class StopK3s:
    mounts: Mounts
    k3s: K3sProcess
    kubelet: Kubelet
    stopper: PodStopper
    cluster: Cluster
    deletions: Deletions
    tracker: PodTracker
    planner: Planner
    traffic: Traffic
    hand_overs: HandOvers
    schedule: Schedule
    recorder: Recorder
    background: Tasks
    _stopping: "asyncio.Task[None] | None" = None

    async def run(self, deadline: Deadline) -> None:
        """What can't be waited for goes on in the background, so a late containerd serves the later tiers."""
        deadline, cluster = deadline.until(Timetable.pods_end), self.cluster
        self.planner.end_evictions("k3s has stopped")
        if cluster.is_reachable and (self.planner.facts.leads_controllers or self.planner.facts.has_tunnel):
            await self._patience_for_api(deadline).allows(self._last_words())
            await self._leave_services_for_good(deadline)
        await self._let_go_of_the_api_s_address(deadline)
        if self.planner.facts.is_only_server:
            cluster.end()
        spare, began = self.schedule.spare(), now()
        for_runtime = deadline.portion(lambda left: deadline.timetable.for_the_runtime(left, spare.at - began))
        if self.planner.facts.has_embedded_runtime and deadline.timetable.is_too_slow_for_the_runtime(for_runtime.left):
            await self._leave_it_to_signals(deadline, for_runtime)
        else:
            await self._change_runtimes(deadline, for_runtime)

    async def finish(self) -> None:
        """The pods may not have waited for k3s's exit, but their volumes must: kubelet would mount them again."""
        if self._stopping:
            await asyncio.wait([self._stopping])

    async def _change_runtimes(self, deadline: Deadline, for_runtime: Deadline) -> None:
        cluster = self.cluster
        cluster.keep_lease()
        self.background.start(self.mounts.prepare())
        stopping = self._stopping = self.background.start(self._stop_k3s(deadline))
        starting = self.background.start(self._start_runtime_after(stopping))
        if not await for_runtime.allows(asyncio.wait([stopping])) and self.planner.facts.has_embedded_runtime:
            self.tracker.lose_runtime("k3s is still stopping")  # Its containerd is paused, and would signal nobody.
        announcing, for_api = cluster.tell(self._announce_and_leave_services()), self._patience_for_api(deadline)
        cluster.tell(self._complete_deletions_after(announcing))
        if not await for_runtime.allows(asyncio.wait([starting])):
            self.recorder.remark("containerd", "it isn't up yet; the pods can't wait any longer")
            self.tracker.begin_inventory()
        # Traffic should leave the residents before they stop, but not at the price of their grace.
        await for_api.allows(asyncio.wait([announcing]))

    async def _leave_it_to_signals(self, deadline: Deadline, for_runtime: Deadline) -> None:
        """Spends what processor time there is on signals and unmounting, and none on containerd or the API."""
        self.cluster.give_up("this node is too slow to keep up with it")
        self.cluster.end()
        self.cluster.view.stop()
        self.tracker.lose_runtime("this node is too slow to start containerd in time")
        stopping = self.background.start(self._stop_k3s(deadline))
        self._stopping = self.background.start(self._take_last_inventory_after(stopping))
        await for_runtime.first_of(asyncio.wait([stopping]), self.k3s.has_paused_runtime.wait())
        self.background.start(self.mounts.prepare())

    async def _let_go_of_the_api_s_address(self, deadline: Deadline) -> None:
        """Stops kube-vip while our API server still answers.

        Should kubelet start the pod again in time, it is the first to stop.
        """
        if holders := [planned for planned in self._pod_plans() if planned.classification.stops_with_the_api]:
            others = self.schedule.waiting(lambda pod: all(pod.uid != each.pod.uid for each in holders))
            self.schedule.begin(
                [*order(holders), *others], partial(self.stopper.stop, for_good=False), Timetable.pods_end
            )
            exits = all_of(*(self.tracker[each.pod].exited() for each in holders))
            await deadline.portion(timing.for_others).within(timeouts.LOOKUP).allows(exits)

    async def _stop_k3s(self, deadline: Deadline) -> None:
        marked = [pod for pod in self.tracker.running if pod.uid in self.cluster.marked_not_ready_at]
        stopping = self.k3s.stop(deadline, self._last_look, runs_on=self.planner.facts.k3s_runs_on)
        await first_of(stopping, self.traffic.keep_not_ready(marked))

    def _last_look(self, processes: Sequence[Process]) -> None:
        self.kubelet.adopt_deleted_pods()
        for pod in self.tracker.running:
            self.kubelet.take_over(pod, processes)

    def _patience_for_api(self, deadline: Deadline) -> Deadline:
        is_over = self.cluster.is_going_down and not self.planner.facts.is_only_server
        spare = self.schedule.spare(timeouts.PAUSE if is_over else timeouts.API_PATIENCE)
        return deadline.portion(timing.for_others).until(lambda _: spare.at)

    async def _last_words(self) -> None:
        """The controllers that pass news on may stop with us, and so may the API, or its way to a webhook."""
        cluster = self.cluster
        if self.planner.plan.deletes_before_k3s_stops:
            deletions = self.deletions.complete_evictions()
            await all_of(self._announce(), deletions, self.hand_overs.conclude(self.tracker.running))
            await cluster.all_told()

    async def _leave_services_for_good(self, deadline: Deadline) -> None:
        """This comes last, since kubelet would undo it within 10 s."""
        leaving = self._leaving_services(ServiceExit.BEFORE_K3S_STOPS)
        pods = [pod for pod in leaving if pod.object_uid and not self.cluster.view.shows_deletion(pod)]
        slack = self.schedule.slack_with_k3s(self._pod_plans())
        if slack.left > timeouts.KUBELET_CYCLE:  # A wait that may be cut short isn't worth the pods' time.
            await slack.allows(self.traffic.await_lull_in_kubelet_s_writes(pods))
        await self._patience_for_api(deadline).allows(self.traffic.mark_not_ready(pods))

    async def _announce(self) -> None:
        cluster = self.cluster
        if not self.planner.plan.defer_not_ready.applies:
            await cluster.announce_not_ready()
        jobs = [pod for pod in self._workloads() if pod.controller == "Job" and not cluster.view.shows_deletion(pod)]
        await all_of(cluster.exclude_from_load_balancers(), *map(cluster.mark_disrupted, jobs))

    async def _announce_and_leave_services(self) -> None:
        leaving = self._leaving_services(ServiceExit.AFTER_K3S_STOPS)
        await all_of(self.cluster.mark_all_not_ready(leaving), self._announce())

    def _leaving_services(self, moment: ServiceExit) -> list[Pod]:
        return [planned.pod for planned in self._pod_plans() if moment in planned.leaves_services]

    def _pod_plans(self) -> list[PodPlan]:
        return [self.planner.plan[pod] for pod in self.tracker.running]

    def _workloads(self) -> list[Pod]:
        return [planned.pod for planned in self._pod_plans() if planned.layer is Layer.WORKLOAD]

    async def _complete_deletions_after(self, announcing: "asyncio.Task[None]") -> None:
        """Deletes them while containerd loads. The remaining pods wait for the announcement, so that goes first."""
        await asyncio.wait([announcing])
        await self.deletions.complete()

    async def _start_runtime_after(self, stopping: "asyncio.Task[None]") -> None:
        await asyncio.wait([stopping])
        if self.planner.facts.has_embedded_runtime:
            self.tracker.lose_runtime("containerd is still starting")
            with self.recorder.despite_failure():
                try:
                    await self.k3s.start_runtime_alone()
                except Error as error:
                    self.recorder.remark("containerd", f"can't be started alone: {error}")
            self.tracker.expect_runtime()
        await self._take_last_inventory_after(stopping)

    async def _take_last_inventory_after(self, stopping: "asyncio.Task[None]") -> None:
        """Only this one is final: kubelet can start nothing more."""
        await asyncio.wait([stopping])
        await self.tracker.refresh()
        self.tracker.finish_all_that_exited()
