"""Observe-only mode: the plan goes on the record, and nothing is touched."""

from dataclasses import dataclass

from k3s_shutdownd.core.report import Outcome, Topic
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.plan import timing
from k3s_shutdownd.plan.tiers import order, worst_case
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder


@dataclass(frozen=True)
class Observe:
    tracker: PodTracker
    planner: Planner
    recorder: Recorder

    async def run(self, deadline: Deadline) -> None:
        await self.tracker.refresh()
        await self.planner.ask_cluster(deadline.portion(timing.for_others))
        await self.planner.read_connections(deadline)
        await self.planner.read_images(deadline)
        plan = self.planner.plan
        self.recorder.note_if_it_applies(plan.defer_not_ready)
        self.recorder.note_if_it_applies(plan.stop_in_place)
        tiers = order(plan[pod] for pod in self.tracker.running)
        for number, slot in enumerate(worst_case(tiers, deadline.timetable), 1):
            for planned in slot.tier.pod_plans:
                pod_class = planned.classification.pod_class.value
                detail = f"tier {number}, {pod_class} ({planned.reason}), grace {slot.grace(planned)} s"
                self.recorder.record(Topic.POD, str(planned.pod), Outcome.PLANNED, f"{detail}, {planned.method.value}")
