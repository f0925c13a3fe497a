"""Keeping a server up until the other nodes have fenced themselves, when the whole cluster goes down."""

from dataclasses import dataclass

from k3s_shutdownd.model import timing
from k3s_shutdownd.model.timing import Timetable
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.convoy import Convoy
from k3s_shutdownd.shutdown.deadline import Deadline
from k3s_shutdownd.shutdown.pods.schedule import Schedule
from k3s_shutdownd.shutdown.recorder import Recorder


@dataclass(frozen=True)
class AwaitFences:
    is_server: bool
    cluster: Cluster
    convoy: Convoy
    schedule: Schedule
    recorder: Recorder

    async def nobody_needs_us(self) -> str | None:
        if not (self.is_server and self.cluster.is_going_down):
            return "only a server waits, and only when the whole cluster goes down"
        return None if self.cluster.is_reachable and self.convoy.others else "no other node can be heard"

    async def run(self, deadline: Deadline) -> None:
        patience = self.schedule.spare(timing.OTHER_FENCES).until(Timetable.api_end)
        if unfenced := self.convoy.unfenced:
            self.recorder.say_waiting(f"not fenced yet: {', '.join(unfenced)}", patience)
        await patience.first_of(self.convoy.all_fenced(), self.cluster.lost())
        if unfenced := self.convoy.unfenced:
            self.recorder.remark("Cluster", f"going on without the fence of {', '.join(unfenced)}")
        else:  # The others have to hear of the last one too.
            await patience.within(timing.PROPAGATION).reached()
