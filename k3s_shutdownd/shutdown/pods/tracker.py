"""The tracker owns every pod's state, from when we first saw its containers until its one entry in the report."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace

from k3s_shutdownd.core.pods import Container, Pod
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.core.report import Outcome, Topic
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.node.inventory import Inventory, PodFinder, identifiers
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.shutdown.pods.tracked_pod import PodState, Run, StopMethod, StopRequest, TrackedPod
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.store.checkpoint import Checkpoint, Step


class PodTracker:
    def __init__(
        self, finder: PodFinder, view: LiveView, checkpoint: Checkpoint, recorder: Recorder, deadline: Deadline
    ) -> None:
        self.inventory = Inventory()
        """This is the latest one."""
        self.has_inventory = False
        """Until the first has ended, nothing is known to have stopped."""
        self.owned: set[str] = set()
        """These are the ids of every pod, sandbox and container seen so far.

        We signal only processes that carry one.
        """
        self._finder, self._view, self._checkpoint = finder, view, checkpoint
        self._recorder, self._deadline = recorder, deadline
        self._pods: dict[str, TrackedPod] = {}
        self._watchers, self._entries = Tasks(recorder.record_failure), Tasks(recorder.record_failure)
        self._inventories = Tasks(recorder.record_failure)
        self._taking = asyncio.Lock()
        self._next: asyncio.Task[None] | None = None
        self._last_described: dict[str, Pod] | None = None
        self._cri_problem: str | None = None

    def __getitem__(self, pod: Pod) -> TrackedPod:
        return self._pods[pod.uid]

    @property
    def tracked(self) -> list[TrackedPod]:
        return list(self._pods.values())

    @property
    def known(self) -> list[Pod]:
        """Returns the pods that the API or the runtime knows, even before the first inventory."""
        pods = [*self._view.pods.items.values(), *(each.description for each in self.tracked)]
        return list({pod.uid: pod for pod in pods}.values())

    @property
    def running(self) -> list[Pod]:
        return [each.pod for each in self.tracked if each.running]

    async def refresh(self) -> None:
        """Takes an inventory, one for all who ask at once. It goes on if the caller stops waiting."""
        await asyncio.wait([self.begin_inventory()])

    def begin_inventory(self) -> "asyncio.Task[None]":
        self._next = self._next or self._inventories.start(self._take_inventory())
        return self._next

    def take_head_start(self) -> None:
        """Begins the inventory for `catch_up_with_the_api`, unless the API has yet to list the pods."""
        self._last_described = None
        if self._view.pods.fresh:
            self.begin_inventory()

    async def catch_up_with_the_api(self) -> None:
        """Takes an inventory, unless the head start has given one of the pods as the API has them now."""
        await self.is_current()
        if self._described() != self._last_described:
            await self.refresh()

    async def is_current(self) -> None:
        await self._inventories.finish()

    @property
    def does_without_runtime(self) -> bool:
        return self._cri_problem is not None

    def lose_runtime(self, problem: str) -> None:
        """Does without the runtime until `expect_runtime`.

        A runtime that was killed makes up the exit codes that it hadn't filed.
        """
        self.inventory, self._cri_problem = replace(self.inventory, cri_problem=problem), problem
        for run in (run for each in self.tracked for run in each.runs.values() if not run.is_running):
            run.watcher.cancel()

    def expect_runtime(self) -> None:
        """The next inventory asks it again."""
        self._cri_problem = None

    def kubelet_began(self, pod: Pod) -> tuple[float, int] | None:
        """Returns when kubelet began, and with what grace.

        It returns None if the pod's hooks and signals are still due.
        """
        at = self._checkpoint.time_of(Step.LEFT_TO_KUBELET, pod.uid)
        if at is None or self._checkpoint.has(Step.MISSED_BY_KUBELET, pod.uid):
            return None
        return at, self._checkpoint.value(Step.LEFT_TO_KUBELET, pod.uid)["grace"]

    def is_unknown_to_kubelet(self, run: Run, pod: Pod) -> bool:
        """kubelet's first step in stopping a pod is to report the containers."""
        reported = (self._view.latest(pod) or self[pod].description).reported
        return reported is not None and run.container.id not in reported

    def stop_requested_at(self, pod: Pod) -> float | None:
        """The request may be kubelet's or ours, in this process or an earlier one."""
        began = self.kubelet_began(pod)
        return began[0] if began else self._checkpoint.time_of(Step.STOPPING, pod.uid)

    def unsignalled(self, on_file: Iterable[Pod], scan: Iterable[Process]) -> set[str]:
        """Returns the names of the pods in which a container runs that nobody has signalled.

        The runtime's files and the scan show those that no inventory has seen.
        """
        runs = {id_: run for each in self.tracked for id_, run in each.runs.items()}
        with_processes = {owner for process in scan for owner in process.owners}

        def is_alive(container: Container) -> bool:
            if run := runs.get(container.id):  # It may have been abandoned, and only count as ended.
                return run.is_running or any(map(self._finder.processes.is_alive, run.container.processes))
            return container.id in with_processes

        return {
            str(pod)
            for pod in (*self.running, *on_file)
            for container in pod.containers
            if not (self.kubelet_began(pod) or self._checkpoint.has(Step.SIGNAL, container.id)) and is_alive(container)
        }

    def was_evicted(self, pod: Pod) -> bool:
        return self._checkpoint.has(Step.LEFT_TO_KUBELET, pod.uid)

    def interrupted_in_place(self, pod: Pod) -> list[str]:
        """Returns the ids of its containers, also if an earlier process told them to stop."""
        return list(self._checkpoint.values(Step.STOPPING).get(pod.uid, {}).get("containers", ()))

    def note_evicted(self, pod: Pod, at: float, grace: int) -> None:
        self._checkpoint.note(Step.LEFT_TO_KUBELET, at, pod.uid, {"name": str(pod), "grace": grace})

    def note_missed(self, pod: Pod) -> None:
        self._checkpoint.note(Step.MISSED_BY_KUBELET, now(), pod.uid)
        self._recorder.remark(str(pod), "kubelet didn't act on the eviction")

    def begin(self, pod: Pod, stop_request: StopRequest) -> StopRequest:
        """Returns the request as it is kept."""
        tracked = self[pod]
        if self.stop_requested_at(pod) is None:
            ids = [run.container.id for run in tracked.running]
            self._checkpoint.note(Step.STOPPING, stop_request.at, pod.uid, {"name": str(pod), "containers": ids})
        tracked.state = PodState.EVICTED if stop_request.method is StopMethod.EVICTED else PodState.STOPPING
        # A pod that has begun keeps its entry in the plan.
        tracked.stop_request = (
            replace(stop_request, planned=tracked.stop_request.planned) if tracked.stop_request else stop_request
        )
        return tracked.stop_request

    def finish(self, pod: Pod, *, for_good: bool) -> None:
        """Exit codes are known a little later, and the next tier needn't wait for them."""
        tracked = self[pod]
        if tracked.state in (PodState.EVICTED, PodState.STOPPING):
            tracked.state, tracked.stopped_in = PodState.STOPPED, self._recorder.phase
        if for_good:
            self._entries.start(self._record_with_exit_codes(tracked))

    def fail(self, pod: Pod, detail: str, outcome: Outcome = Outcome.FAILED) -> None:
        """What is left of it falls to the clean-up."""
        tracked = self[pod]
        for run in tracked.running:
            run.abandon()
        tracked.state = PodState.RECORDED
        self._recorder.record(self._topic_for(str(pod)), str(pod), outcome, detail)

    def finish_all_that_exited(self) -> None:
        """Call it when kubelet has gone, and no container can start."""
        for each in self.tracked:
            if each.state in (PodState.EVICTED, PodState.STOPPED) and not each.running:
                self.finish(each.description, for_good=True)

    async def all_recorded(self) -> None:
        await self._entries.finish()

    def record_the_rest(self, if_running: Outcome) -> None:
        for each in self.tracked:
            if each.running:
                self.fail(each.pod, "time ran out before it had stopped", if_running)
            elif each.state is not PodState.RUNNING:
                self.finish(each.description, for_good=False)
                self._record(each)
        # Those that exited between one process's death and the next one's start.
        for step in (Step.LEFT_TO_KUBELET, Step.STOPPING):
            for uid, fields in self._checkpoint.values(step).items():
                in_this_shutdown = (self._checkpoint.time_of(step, uid) or 0) >= self._checkpoint.started
                if in_this_shutdown and not self._recorder.has(Topic.POD, fields["name"]):
                    detail = "told to stop; its exit wasn't observed"
                    self._recorder.record(Topic.POD, fields["name"], Outcome.STOPPED, detail)

    def close(self) -> None:
        for tasks in (self._inventories, self._entries, self._watchers):
            tasks.cancel()

    async def _take_inventory(self) -> None:
        async with self._taking:
            self._next, self._last_described = None, self._described()
            found = await self._finder.take_inventory(self._last_described.values(), self._cri_problem)
        self.inventory = replace(found, cri_problem=self._cri_problem or found.cri_problem)
        self.has_inventory = True
        for pod in self.inventory.pods:
            self._update(self._pods.setdefault(pod.uid, TrackedPod(pod)), pod)
        self.owned |= identifiers(self.inventory.pods)
        is_starved = self.inventory.shows_starvation
        # A runtime that hangs says nothing of the node's speed.
        took = 0 if self.inventory.cri_problem and not is_starved else self.inventory.took
        self._deadline.provide_for(len(self.inventory.running), took, is_starved=is_starved)

    def _described(self) -> dict[str, Pod]:
        """Returns the pods as the API describes them. kubelet removes the object of a pod that we still follow."""
        told = [each.description for each in self.tracked if each.stop_request and each.description.object_uid]
        without_runtime = [replace(pod, containers=(), sandboxes=(), dead_sandboxes=()) for pod in told]
        return {pod.uid: pod for pod in (*without_runtime, *self._view.pods.items.values())}

    def _update(self, tracked: TrackedPod, found: Pod) -> None:
        if not self.inventory.cri_problem:  # The runtime's files tell less than it did itself.
            tracked.description = found
        for container in found.containers:
            if (run := tracked.runs.get(container.id)) is None:
                tracked.runs[container.id] = Run(container, self._finder.processes, self._finder.cri, self._watchers)
            elif not self.inventory.cri_problem:
                run.container = replace(container, processes=run.container.processes, shim=run.container.shim)

    async def _record_with_exit_codes(self, tracked: TrackedPod) -> None:
        if watchers := [run.watcher for run in tracked.stopped_runs]:
            await asyncio.wait(watchers)
        self._record(tracked)

    def _record(self, tracked: TrackedPod) -> None:
        if tracked.state is PodState.STOPPED and not tracked.running:
            tracked.state = PodState.RECORDED
            entry, ended = tracked.entry(now())
            if (topic := self._topic_for(entry.subject)) is Topic.POD or tracked.stopped_runs:
                self._recorder.add(replace(entry, topic=topic), ended)

    def _topic_for(self, name: str) -> Topic:
        """A container that turns up after its pod's entry was written gets a note."""
        return Topic.NOTE if self._recorder.has(Topic.POD, name) else Topic.POD
