"""This node's hand-overs: asking for them, and waiting for each until its replacement serves or can't."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from k3s_shutdownd.host.waiting import Tasks, first_of, forever, now, within
from k3s_shutdownd.kube.informer import Informer
from k3s_shutdownd.model import timing
from k3s_shutdownd.model.infrastructure import is_cluster_dns
from k3s_shutdownd.model.methods import webhook_that_depends_on
from k3s_shutdownd.model.nodes import Node
from k3s_shutdownd.model.offers import Refusal, refusal_key
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.model.report import Outcome
from k3s_shutdownd.model.requests import HandOverRequest, request_patch
from k3s_shutdownd.model.stops import HandOver, Stop
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.deadline import Deadline
from k3s_shutdownd.shutdown.machine import Machine
from k3s_shutdownd.shutdown.orphans import OrphanController
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.traffic import Traffic
from k3s_shutdownd.shutdown.veto import Veto

_POLL = 0.1


class HandOvers:
    def __init__(self, machine: Machine, cluster: Cluster, traffic: Traffic, veto: Veto, recorder: Recorder) -> None:
        self.replaced: set[str] = set()
        """The uids of the orphans whose replacement serves."""
        self._machine, self._cluster, self._traffic, self._recorder = machine, cluster, traffic, recorder
        self._veto = veto
        self._planned: dict[str, HandOver] = {}
        self._ended: set[str] = set()
        self._request: HandOverRequest | None = None
        self._began, self._tasks = now(), Tasks(recorder.record_failure)
        self._servers = Informer[Node](machine.proxy.follow_servers, {}) if machine.proxy else None
        self._own: OrphanController | None = None

    def __contains__(self, pod: Pod) -> bool:
        return pod.uid in self._planned

    def began_at(self, pod: Pod) -> float | None:
        """When its replacement was set off, if by a hand-over."""
        return self._began if pod.uid in self._planned and self._planned[pod.uid].is_orphaned else None

    async def begin(self, stops: Sequence[Stop], deadline: Deadline) -> None:
        """All at once, whatever their tier."""
        self._planned, self._began = {stop.pod.uid: stop.hand_over for stop in stops if stop.hand_over}, now()
        if not (self._planned and self._traffic.situation.can_orphan):
            return
        if admin := self._machine.admin:
            self._own = OrphanController(admin, lambda node: node == self._machine.installation.node_name)
            self._tasks.start(self._own.run())
        elif self._servers:
            self._servers.restart()
        orphans = [uid for uid, each in self._planned.items() if each.is_orphaned]
        watched = [uid for uid in self._planned if uid not in orphans]
        await self._ask(HandOverRequest(self._recorder.report.id, deadline.timetable.total, orphans, watched))

    async def see_through(self, stop: Stop, deadline: Deadline) -> str | None:
        """Returns a reason if the pod had better not be evicted now."""
        pod, hand_over = stop.pod, self._planned.get(stop.pod.uid)
        if hand_over is None or pod.uid in self._ended:
            return None
        if not hand_over.services:  # An earlier process knew them, and we can't tell whether it has been replaced.
            self._ended.add(pod.uid)
            await deadline.within(timing.SERVER_ANSWER).allows(self._give_back(pod))
            return "its Services are unknown"
        since, timeout = self.began_at(pod) or now(), deadline.timetable.config.hand_over_timeout
        refused = asyncio.ensure_future(self._refusal(pod, hand_over))
        served = self._traffic.until(lambda _: not self._unserved(hand_over))
        deadline = deadline.until(lambda _: since + timeout).patiently()
        if self._unserved(hand_over):
            self._recorder.say_waiting(f"the replacement of {pod} isn't ready", deadline)
        ending = await deadline.first_of(served, refused, self._cluster.going_down.wait())
        self._ended.add(pod.uid)
        if not (down := self._unserved(hand_over)):
            self.replaced.update([pod.uid] if hand_over.is_orphaned else ())
            self._recorder.remark(str(pod), f"handed over {', '.join(hand_over.services)} to a replacement")
            return None
        if self._cluster.is_going_down:
            await deadline.within(timing.LAST_TRY).allows(self._give_back(pod))
            return "the whole cluster is going down"
        late = f"no replacement was ready after {now() - since:.0f} s" if ending is None else "the API is out of reach"
        refusal = refused.result() if ending == 1 else Refusal(late, has_failed=True)
        if refusal.has_failed:
            await self._veto.cast(f"{pod} couldn't hand over {', '.join(down)}: {refusal.reason}")
        if ending is None and hand_over.is_orphaned and is_cluster_dns(pod) and not self._machine.is_only_server:
            self.replaced.add(pod.uid)  # Its replacement goes on starting, while the pods here still resolve names.
            self._recorder.remark(str(pod), f"stops last, since {late}", Outcome.DEGRADED)
            return late
        stays = refusal.has_nowhere_to_go or not stop.purpose or webhook_that_depends_on(pod, self._traffic.situation)
        until = "this node is back" if stays else "a replacement is ready"
        for service in down:
            detail = f"down until {until}, since {pod} couldn't hand over: {refusal.reason}"
            self._recorder.remark(
                f"Service {service}", detail, Outcome.DEGRADED if refusal.has_failed else Outcome.NOTED
            )
        # One that is evicted needn't go back, and its ReplicaSet would delete a replacement that is on its way.
        if stays:
            await deadline.within(timing.SERVER_ANSWER).allows(self._give_back(pod))
        return refusal.reason if stays else None

    async def conclude(self, running: Sequence[Pod] = ()) -> None:
        """Ends the request, unless a pod that has been replaced still runs: its ReplicaSet would delete it at once."""
        node, cache = self._cluster.cache.node, self._cluster.cache
        if (self._request or (node and node.request)) and self.replaced.isdisjoint(pod.uid for pod in running):
            await self._ask(None)
            if self._own:
                await within(timing.LAST_TRY, cache.pods.until(self._has_no_orphan))

    def close(self) -> None:
        self._tasks.cancel()
        if self._servers:
            self._servers.stop()

    async def _ask(self, request: HandOverRequest | None) -> None:
        self._request = request
        await self._cluster.annotate(request_patch(request))

    async def _give_back(self, pod: Pod) -> None:
        if self._request:
            await self._ask(replace(self._request, orphans=[uid for uid in self._request.orphans if uid != pod.uid]))
            await self._cluster.cache.pods.until(lambda: not self._is_orphan(pod))

    def _unserved(self, hand_over: HandOver) -> list[str]:
        situation = self._traffic.situation
        own = (service for service in situation.services if str(service) in hand_over.services)
        return [str(service) for service in own if not situation.is_served_elsewhere(service)]

    def _is_orphan(self, pod: Pod) -> bool:
        latest = self._cluster.cache.latest(pod)
        return latest is not None and latest.is_orphan

    def _has_no_orphan(self) -> bool:
        return not any(pod.is_orphan and not pod.terminating for pod in self._cluster.cache.pods.items.values())

    async def _refusal(self, pod: Pod, hand_over: HandOver) -> Refusal:
        refused = asyncio.ensure_future(self._refusal_by_a_server(refusal_key(self._recorder.report.id, pod.uid)))
        silence = self._silence(pod) if hand_over.is_orphaned else forever()
        return Refusal("no server's daemon answered", True) if await first_of(refused, silence) else refused.result()

    async def _silence(self, pod: Pod) -> None:
        patience = self._began + timing.SERVER_ANSWER - now()
        if await within(patience, self._cluster.cache.pods.until(lambda: self._is_orphan(pod))) or self._is_orphan(pod):
            await forever()

    async def _refusal_by_a_server(self, key: str) -> Refusal:
        while True:
            offers = [node.offer for node in self._servers.items.values() if node.offer] if self._servers else []
            for refusals in (*(offer.refusals for offer in offers), self._own.refusals if self._own else {}):
                if key in refusals:
                    return refusals[key]
            await asyncio.sleep(_POLL)
