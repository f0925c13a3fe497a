"""The last words to the cluster."""

from dataclasses import dataclass, replace

from k3s_shutdownd.host.waiting import all_of, within
from k3s_shutdownd.model import timing
from k3s_shutdownd.model.bulletins import LastShutdown, bulletin_patch
from k3s_shutdownd.model.timing import Timetable
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.deadline import Deadline
from k3s_shutdownd.shutdown.hand_overs import HandOvers
from k3s_shutdownd.shutdown.outages import Outages
from k3s_shutdownd.shutdown.pods.deletions import Deletions
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder


@dataclass(frozen=True)
class Seal:
    cluster: Cluster
    deletions: Deletions
    hand_overs: HandOvers
    outages: Outages
    tracker: PodTracker
    recorder: Recorder

    async def run(self, deadline: Deadline) -> None:
        cluster, deadline = self.cluster, deadline.until(Timetable.seal_end)
        self.tracker.record_the_rest()  # In case the sweep didn't get that far.
        self.outages.record()
        deadline = deadline.within(timing.LAST_TRY) if cluster.is_going_down else deadline
        # It may be back, and nobody else would withdraw our endpoints.
        await deadline.portion(timing.for_others).within(timing.LAST_TRY).allows(cluster.try_again())
        in_time = not cluster.is_reachable or await deadline.allows(self._tell_the_rest())
        # An API that holds up only some deletions is not out of reach.
        if not (self.deletions.record_the_rest() or in_time):
            cluster.give_up("time ran out before it had heard everything")
        if cluster.is_reachable:
            await deadline.allows(self._publish_result())

    async def _tell_the_rest(self) -> None:
        cluster = self.cluster
        if not await within(timing.API_PATIENCE, cluster.all_told()) and not self.deletions.is_held_up:
            cluster.give_up("it didn't take what it was told")
        await cluster.announce_not_ready()
        deletions = [] if self.deletions.is_held_up else [self.deletions.complete()]
        await all_of(cluster.withdraw_endpoints(list(cluster.cache.pods.items.values())), *deletions)
        await all_of(cluster.exclude_from_load_balancers(), self.hand_overs.conclude())

    async def _publish_result(self) -> None:
        """Last, so that nothing can make it untrue. The daemon does it after boot, if the API has gone by now."""
        node, report = self.cluster.cache.node, self.recorder.report
        if node and node.bulletin:
            last = LastShutdown.of(replace(report, result=report.result_so_far))
            await self.cluster.annotate(bulletin_patch(replace(node.bulletin, last=last)))
