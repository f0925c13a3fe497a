"""Which Services had no pod to serve them, and for how long."""

from collections.abc import Iterator

from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.model.report import OUTAGE, Outcome, Topic
from k3s_shutdownd.model.services import Service
from k3s_shutdownd.model.situation import Situation
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.traffic import Traffic


class Outages:
    def __init__(self, traffic: Traffic, planner: Planner, tracker: PodTracker, recorder: Recorder) -> None:
        self._traffic, self._planner, self._tracker, self._recorder = traffic, planner, tracker, recorder
        self._served_elsewhere_at: dict[str, float] = {}

    async def watch(self) -> None:
        def all_are_served(situation: Situation) -> bool:
            for service in filter(situation.is_served_elsewhere, situation.services):
                self._served_elsewhere_at.setdefault(str(service), now())
            return all(str(service) in self._served_elsewhere_at for service in self._served_only_here())

        await self._traffic.until(all_are_served)

    def record(self) -> None:
        """An outage counts from the moment when the Service's last pod here was told to stop."""
        for service in self._served_only_here():
            own = (each for each in self._tracker.tracked if each.description.object_uid in service.ready_pods)
            told = [each.notice.at for each in own if each.notice]
            end, subject = self._served_elsewhere_at.get(str(service)), f"{OUTAGE}{service}"
            if not told or self._recorder.has(Topic.NOTE, subject):
                continue
            if end is None:
                seconds = now() - max(told)
                detail = f"at least {seconds:.1f} s; no replacement was seen before the shutdown ended"
                self._recorder.record(Topic.NOTE, subject, Outcome.NOTED, detail, seconds)
            elif (seconds := end - max(told)) > 0:
                detail = f"{seconds:.1f} s, until a replacement was ready"
                self._recorder.record(Topic.NOTE, subject, Outcome.NOTED, detail, seconds)

    def _served_only_here(self) -> Iterator[Service]:
        planned = self._planner.situation
        return (each for each in planned.services if each.selector and not each.is_served_on(planned.nodes_up))
