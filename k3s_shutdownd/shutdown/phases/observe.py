"""Observe-only mode: the plan goes on the record, and nothing is touched."""

from dataclasses import dataclass

from k3s_shutdownd.model.decisions import defer_not_ready
from k3s_shutdownd.model.plan import plan
from k3s_shutdownd.model.report import Outcome, Topic
from k3s_shutdownd.shutdown.deadline import Deadline
from k3s_shutdownd.shutdown.machine import Machine
from k3s_shutdownd.shutdown.other_nodes import decide_on_eviction
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder


@dataclass(frozen=True)
class Observe:
    machine: Machine
    tracker: PodTracker
    recorder: Recorder

    async def run(self, deadline: Deadline) -> None:
        await self.tracker.refresh()
        config, pods = deadline.timetable.config, self.tracker.running
        self.recorder.heed(defer_not_ready(config, pods))
        self.recorder.heed(await decide_on_eviction(config, self.machine))
        for number, slot in enumerate(plan(pods, deadline.timetable), 1):
            for stop in slot.tier.stops:
                detail = (
                    f"tier {number}, {slot.tier.pod_class.value} ({stop.verdict.reason}), grace {slot.grace(stop)} s"
                )
                self.recorder.record(Topic.POD, str(stop.pod), Outcome.PLANNED, detail)
