"""The owner of the Services' endpoints: it follows them, and takes pods out of them in good time."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.report import OUTAGE, Outcome, Topic
from k3s_shutdownd.core.services import Service, Slice, with_endpoints
from k3s_shutdownd.host.waiting import all_of, first_of, now, within
from k3s_shutdownd.kube.informer import Informer
from k3s_shutdownd.node.interfaces import Proxy
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.traffic import has_a_stand_in
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder

_ROUNDS = 3


class Traffic:
    def __init__(self, proxy: Proxy | None, cluster: Cluster, planner: Planner) -> None:
        self._proxy, self._cluster, self._planner = proxy, cluster, planner
        self._slices: Informer[Slice] | None = None
        self._seen: tuple[asyncio.Event, Facts, Facts] | None = None
        self._one_at_a_time: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._stands_still = False
        self._seen_off: set[str] = set()

    @property
    def is_followed(self) -> bool:
        """If not, nothing waits for the sake of traffic."""
        return self._slices is not None

    @property
    def facts(self) -> Facts:
        """The plan's, with the endpoints as last seen."""
        planned, slices = self._planner.facts, self._slices
        if slices is None or not slices.items:
            return planned
        if not (self._seen and self._seen[0] is slices.changed() and self._seen[1] is planned):
            services = with_endpoints(planned.services, slices.items.values())
            self._seen = slices.changed(), planned, replace(planned, services=services)
        return self._seen[2]

    def follow(self) -> None:
        if proxy := self._proxy:
            services = self._planner.facts.services
            self._slices = Informer[Slice](lambda: proxy.follow_slices(services), {})
            self._slices.restart()

    def close(self) -> None:
        if self._slices:
            self._slices.stop()

    async def until(self, condition: Callable[[Facts], object]) -> None:
        """Or until the API is lost."""
        if slices := self._slices:
            while self._cluster.is_reachable and not condition(self.facts):
                await first_of(slices.changed().wait(), self._cluster.view.pods.changed().wait(), self._cluster.lost())

    async def leave(self, pod: Pod, ask_budget: Callable[[Pod], Awaitable[None]] | None) -> None:
        """Returns once its requests go to other pods. An eviction alone would signal it while they still come."""
        if not (self._is_serving(pod) and self._can_be_spared(pod)):
            return
        # A budget doesn't count a pod that is unready, so each asks before, and after the last one has been counted.
        async with self._one_at_a_time[pod.workload]:
            if not self._can_be_spared(pod):
                return
            if ask_budget:
                await ask_budget(pod)
            await self.mark_not_ready([pod])
        for _ in range(_ROUNDS):  # kubelet writes the pod's readiness over ours every 10 s.
            if not await within(timeouts.SPREAD, self.until(lambda _: self._is_serving(pod))):
                self._seen_off.update([pod.uid] if self._is_served_elsewhere(pod) else ())
                return
            if self._can_be_spared(pod):
                await self.mark_not_ready([pod])

    def has_seen_off(self, pod: Pod) -> bool:
        """Whether every proxy, ours too, has had time to hear that another node serves in its place."""
        return pod.uid in self._seen_off

    async def mark_not_ready(self, pods: Sequence[Pod]) -> None:
        """Returns once the controllers have passed it on."""
        await all_of(*map(self._cluster.mark_not_ready, pods))
        if not self.is_followed:
            await asyncio.sleep(timeouts.PROPAGATION if pods else 0)
        elif not await within(timeouts.LOOKUP, self.until(lambda _: not any(map(self._is_serving, pods)))):
            self._stands_still = True

    async def has_left(self, pod: Pod) -> None:
        """For a pod that has been withdrawn while kubelet can no longer undo that."""
        since = self._cluster.marked_not_ready_at.get(pod.uid)
        if since is not None and self.is_followed and self._is_served_elsewhere(pod):
            await asyncio.sleep(since + timeouts.PROPAGATION + timeouts.SPREAD - now())

    def _is_serving(self, pod: Pod) -> bool:
        latest, services = self._cluster.view.latest(pod), self.facts.services_of(pod)
        is_about_to = latest is not None and latest.ready and not latest.terminating
        return any(is_about_to or pod.object_uid in service.ready_pods for service in services)

    def _can_be_spared(self, pod: Pod) -> bool:
        is_of_use = self.is_followed and self._cluster.is_reachable and not self._stands_still
        return is_of_use and has_a_stand_in(pod, self.facts)

    def _is_served_elsewhere(self, pod: Pod) -> bool:
        facts = self.facts
        return any(service.is_served_on(facts.nodes_up) for service in facts.services_of(pod))


class Outages:
    def __init__(self, traffic: Traffic, planner: Planner, tracker: PodTracker, recorder: Recorder) -> None:
        self._traffic, self._planner, self._tracker, self._recorder = traffic, planner, tracker, recorder
        self._served_elsewhere_at: dict[str, float] = {}

    async def watch(self) -> None:
        def all_are_served(facts: Facts) -> bool:
            for service in filter(facts.is_served_elsewhere, facts.services):
                self._served_elsewhere_at.setdefault(str(service), now())
            return all(str(service) in self._served_elsewhere_at for service in self._served_only_here())

        await self._traffic.until(all_are_served)

    def record(self) -> None:
        """An outage counts from the moment when the Service's last pod here was told to stop."""
        for service in self._served_only_here():
            own = (each for each in self._tracker.tracked if each.description.object_uid in service.ready_pods)
            told = [each.stop_request.at for each in own if each.stop_request]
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
        planned = self._planner.facts
        return (each for each in planned.services if each.selector and not each.is_served_on(planned.nodes_up))
