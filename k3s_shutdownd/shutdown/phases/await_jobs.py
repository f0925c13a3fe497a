"""Letting Jobs finish before anything is stopped."""

from dataclasses import dataclass

from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.model.timing import Timetable
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.deadline import Deadline
from k3s_shutdownd.shutdown.pods.schedule import Schedule
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder


@dataclass(frozen=True)
class AwaitJobs:
    timeout: float
    cluster: Cluster
    tracker: PodTracker
    schedule: Schedule
    recorder: Recorder

    async def none_is_awaited(self) -> str | None:
        if not self.timeout:
            return "jobCompletionTimeout is 0s"
        return None if self._unfinished() else "no Job runs here"

    async def run(self, deadline: Deadline) -> None:
        patience, jobs = self.schedule.spare(self.timeout).until(Timetable.last_hand_over), self._unfinished()
        self.recorder.say_waiting(f"still running: {', '.join(map(str, jobs))}", patience)
        pods = self.cluster.cache.pods
        await patience.first_of(pods.until(lambda: not any(map(self._is_unfinished, jobs))), self.cluster.lost())
        await deadline.until(Timetable.api_end).allows(self.tracker.refresh())

    def _unfinished(self) -> list[Pod]:
        return [pod for pod in self.tracker.running if pod.runs_to_completion and self._is_unfinished(pod)]

    def _is_unfinished(self, pod: Pod) -> bool:
        latest = self.cluster.cache.latest(pod)
        return latest is not None and not (latest.finished or latest.terminating)
