"""This module takes pods out of their Services in good time, and times each Service that is left with none."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.report import ONGOING, OUTAGE, Outcome, Topic
from k3s_shutdownd.core.text import in_words
from k3s_shutdownd.host.waiting import all_of, first_of, forever, now, within
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.plan.traffic import has_a_stand_in, is_dispensable
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder

_ROUNDS = 3


class Traffic:
    def __init__(self, cluster: Cluster, planner: Planner) -> None:
        self._cluster, self._planner, self._view = cluster, planner, cluster.view
        self._one_at_a_time: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._stood_still_at: asyncio.Event | None = None
        """This is the state of the endpoints when the controllers last failed to act."""
        self._seen_off: set[str] = set()
        self._left_at: dict[str | None, float] = {}
        """This says when the slices last dropped each pod, by its object's uid."""
        self._kubelet_wrote_at, self._kubelet_wrote = -math.inf, asyncio.Event()
        """These say when kubelet last wrote a pod's readiness over ours."""

    async def watch(self) -> None:
        ready: set[str] = set()
        while True:
            changed, before = self._view.slices.changed(), ready
            ready = {uid for service in self._planner.facts.services for uid in service.ready_pods}
            self._left_at |= dict.fromkeys(before - ready, now())
            await changed.wait()

    async def leave(self, pod: Pod, ask_budget: Callable[[Pod], Awaitable[None]] | None) -> None:
        """Returns once its requests go to other pods. An eviction alone would signal it while they still come."""
        if not (self._is_serving(pod) and self._can_be_spared(pod)):
            return
        # A PDB doesn't count a pod that is unready, so each asks before, and after the last one has been counted.
        async with self._one_at_a_time[pod.workload]:
            if not self._can_be_spared(pod):
                return
            if ask_budget:
                await ask_budget(pod)
            await self.mark_not_ready([pod])
        for _ in range(_ROUNDS):  # kubelet writes the pod's readiness over ours every 10 s.
            if not await within(timeouts.SPREAD, self._view.until(lambda: self._is_serving(pod))):
                self._seen_off.update([pod.uid] if self._is_served_elsewhere(pod) else ())
                return
            if self._can_be_spared(pod):
                await self.mark_not_ready([pod])

    def has_seen_off(self, pod: Pod) -> bool:
        """Says whether every proxy, ours too, has had time to hear that another node serves in its place."""
        return pod.uid in self._seen_off

    async def mark_not_ready(self, pods: Sequence[Pod]) -> None:
        """Returns once the controllers have passed it on."""
        await self._cluster.mark_all_not_ready(pods)
        if not self._planner.plan.waits_for_traffic:
            return await asyncio.sleep(timeouts.PROPAGATION if pods else 0)
        await first_of(self._passed_on(pods), self.keep_not_ready(pods))
        return None

    async def await_lull_in_kubelet_s_writes(self, pods: Sequence[Pod]) -> None:
        """Returns when k3s has time to exit before kubelet marks these pods ready again.

        If that were the last news that the controllers passed on, the other nodes would send requests to stopped pods.
        Only a pod that is marked not ready shows when kubelet writes, so those that nobody will miss go ahead.
        """
        at_stake = [pod for pod in pods if self._is_serving(pod) and self._is_served_elsewhere(pod)]
        ahead = [pod for pod in pods if self._is_ready_for_kubelet(pod) and is_dispensable(pod, self._planner.facts)]
        if at_stake and ahead and self._planner.plan.waits_for_traffic:
            await self._cluster.mark_all_not_ready(ahead)
            no_use = self._cluster.lost(), self._cluster.going_down.wait()
            await first_of(self._lull(), self.keep_not_ready(ahead), *no_use)

    async def keep_not_ready(self, pods: Sequence[Pod]) -> None:
        """Keeps pods not ready that have been marked so. kubelet writes their readiness over ours every 10 s."""
        await all_of(forever(), *map(self._keep_not_ready, pods))

    async def has_left(self, pod: Pod) -> None:
        """Waits for a pod that has been marked not ready while kubelet can no longer undo that."""
        marked_at = self._cluster.marked_not_ready_at.get(pod.uid)
        if marked_at is not None and self._planner.plan.waits_for_traffic and self._is_served_elsewhere(pod):
            await self._passed_on([pod])
            await asyncio.sleep(0)  # `watch` wakes at the same change.
            left_at = max(marked_at, self._left_at.get(pod.object_uid, 0))
            await asyncio.sleep(left_at + timeouts.SPREAD - now())

    async def _passed_on(self, pods: Sequence[Pod]) -> None:
        """k3s's controllers write only 20 slices a second, so they are waited for as long as they are at it."""
        view = self._view
        while any(map(self._is_serving, pods)) and self._stood_still_at is not (changed := view.slices.changed()):
            gone = view.until(lambda: not any(map(self._is_serving, pods)))
            match await first_of(self._cluster.lost(), gone, changed.wait(), timeout=timeouts.LOOKUP):
                case 0:
                    return
                case None:
                    self._stood_still_at = changed

    async def _lull(self) -> None:
        async def writes_by(moment: float) -> bool:
            self._kubelet_wrote.clear()
            return await within(moment - now(), self._kubelet_wrote.wait())

        k3s_exits_by, next_write = now() + timeouts.CALL, self._kubelet_wrote_at + timeouts.KUBELET_CYCLE
        if next_write < k3s_exits_by:
            await writes_by(now() + timeouts.KUBELET_CYCLE + timeouts.MOMENT)
        while await writes_by(self._kubelet_wrote_at + timeouts.PAUSE):
            pass  # kubelet writes one pod after another.

    async def _keep_not_ready(self, pod: Pod) -> None:
        def is_ready() -> bool:
            return bool((latest := self._view.latest(pod)) and latest.ready)

        while True:
            was_marked = await within(timeouts.MOMENT, self._view.pods.until(lambda: not is_ready()))
            await self._view.pods.until(is_ready)
            if was_marked:
                self._kubelet_wrote_at = now()
                self._kubelet_wrote.set()
            await self._cluster.mark_not_ready_again(pod)

    def _is_ready_for_kubelet(self, pod: Pod) -> bool:
        latest = self._view.latest(pod)
        return latest is not None and (latest.ready or pod.uid in self._cluster.marked_not_ready_at)

    def _is_serving(self, pod: Pod) -> bool:
        latest, services = self._view.latest(pod), self._planner.facts.services_of(pod)
        is_about_to = latest is not None and latest.ready and not latest.terminating
        return any(is_about_to or pod.object_uid in service.ready_pods for service in services)

    def _can_be_spared(self, pod: Pod) -> bool:
        stands_still = self._stood_still_at is self._view.slices.changed()
        is_of_use = self._planner.plan.waits_for_traffic and self._cluster.is_reachable and not stands_still
        return is_of_use and has_a_stand_in(pod, self._planner.facts)

    def _is_served_elsewhere(self, pod: Pod) -> bool:
        facts = self._planner.facts
        return any(service.is_served_on(facts.nodes_up) for service in facts.services_of(pod))


class Outages:
    def __init__(self, view: LiveView, planner: Planner, tracker: PodTracker, recorder: Recorder) -> None:
        self._view, self._planner, self._tracker, self._recorder = view, planner, tracker, recorder
        self._gaps: dict[str, list[tuple[float, float]]] = defaultdict(list)
        """This says, for each Service, from when to when no other node served it. The last may still be open."""
        self._seen: set[str] = set()

    async def watch(self) -> None:
        """It goes on through any outage of the API."""
        await self._view.until(self._look, of_pods=False)

    def record(self) -> None:
        """An outage counts from the moment when the Service's last pod here was told to stop."""
        self._look()
        for service in self._planner.facts.services_at_start:
            ready, gaps, subject = service.ready_pods, self._gaps[str(service)], f"{OUTAGE}{service}"
            own = (each for each in self._tracker.tracked if each.description.object_uid in ready)
            told = max((each.stop_request.at for each in own if each.stop_request), default=math.inf)
            seconds = sum(max(0.0, min(end, now()) - max(start, told)) for start, end in gaps)
            if seconds > 0 and not self._recorder.has(Topic.NOTE, subject):
                detail = f"{in_words(seconds)}, until a replacement was ready"
                facts = {ONGOING: 1} if gaps[-1][1] == math.inf else {}
                if facts:
                    detail = f"at least {in_words(seconds)}; it wasn't back before the shutdown ended"
                self._recorder.record(Topic.NOTE, subject, Outcome.NOTED, detail, seconds, **facts)

    def _look(self) -> None:
        facts = self._planner.facts
        for service in (each for each in facts.services if each.selector):
            name, is_served = str(service), service.is_served_on(facts.nodes_up)
            gaps = self._gaps[name]
            is_open = bool(gaps) and gaps[-1][1] == math.inf
            if is_served and is_open:
                gaps[-1] = gaps[-1][0], now()
            elif not (is_served or is_open):
                gaps.append((now() if name in self._seen else -math.inf, math.inf))
            self._seen.add(name)
