"""This module waits for work that isn't ours: the operator's own commands, and the Jobs that may finish first."""

from collections.abc import Sequence
from dataclasses import dataclass

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.config import Config, Hook
from k3s_shutdownd.core.errors import HookError
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.report import Outcome, Topic
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.node.interfaces import Hooks
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.schedule import Schedule
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.store.checkpoint import Checkpoint, Step

_NONE = "no hook is configured"


@dataclass(frozen=True)
class OperatorHooks:
    hooks: Hooks
    config: Config
    planner: Planner
    schedule: Schedule
    checkpoint: Checkpoint
    recorder: Recorder

    async def none_before(self) -> str | None:
        return None if self.config.before_drain else _NONE

    async def none_after(self) -> str | None:
        return None if self.config.after_drain else _NONE

    async def before_drain(self, deadline: Deadline) -> None:
        hooks = self.config.before_drain
        await self._run_all(hooks, self.schedule.spare(sum(hook.timeout for hook in hooks)).until(Timetable.api_end))
        # Time has passed, and a hook may have changed who serves whom.
        await self.planner.gather(self.schedule.spare(timeouts.API_PATIENCE).until(Timetable.api_end), deadline)

    async def after_drain(self, deadline: Deadline) -> None:
        await self._run_all(self.config.after_drain, deadline.until(Timetable.hooks_end))

    async def _run_all(self, hooks: Sequence[Hook], deadline: Deadline) -> None:
        for index, hook in enumerate(hooks):
            key, began = f"{self.recorder.phase} {index}", now()
            if not self.checkpoint.has(Step.OPERATOR_HOOK, key):
                with self.checkpoint.attempting(Step.OPERATOR_HOOK, began, key):
                    outcome, detail = await self._run(hook, deadline.within(hook.timeout))
                self.recorder.record(Topic.HOOK, hook.name, outcome, detail, now() - began)

    async def _run(self, hook: Hook, deadline: Deadline) -> tuple[Outcome, str]:
        if deadline.has_passed:
            return Outcome.TIMED_OUT, "no time was left to start it"
        report = self.recorder.report
        environment = {"SHUTDOWN_ID": report.id, "SHUTDOWN_ACTION": report.action, "NODE_NAME": report.node}
        try:
            in_time = await deadline.allows(self.hooks.run(hook.argv, environment))
        except HookError as error:
            return Outcome.FAILED, str(error)
        return (Outcome.DONE, "") if in_time else (Outcome.TIMED_OUT, "it was killed")


@dataclass(frozen=True)
class AwaitJobs:
    timeout: float
    cluster: Cluster
    planner: Planner
    tracker: PodTracker
    schedule: Schedule
    recorder: Recorder

    async def none_is_awaited(self) -> str | None:
        if not self.timeout:
            return "jobCompletionTimeout is 0s"
        return None if self._unfinished() else "no Job runs here"

    async def run(self, deadline: Deadline) -> None:
        patience = self.schedule.spare(self.timeout).until(Timetable.last_hand_over)
        await patience.first_of(self.until_finished(self._unfinished(), patience), self.cluster.lost())
        await deadline.until(Timetable.api_end).allows(self.tracker.refresh())

    async def until_finished(self, pods: Sequence[Pod], patience: Deadline) -> None:
        """The caller bounds it, by the patience that it gives."""
        while left := [str(pod) for pod in pods if self._is_unfinished(pod)]:
            self.recorder.say_waiting(f"still running: {', '.join(left)}", patience)
            await self.cluster.view.pods.changed().wait()

    def _unfinished(self) -> list[Pod]:
        return [pod for pod in self.tracker.running if self.planner.plan[pod].may_finish and self._is_unfinished(pod)]

    def _is_unfinished(self, pod: Pod) -> bool:
        latest = self.cluster.view.latest(pod)
        return latest is not None and not (latest.finished or latest.terminating)
