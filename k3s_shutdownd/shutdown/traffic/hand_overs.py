"""This module asks for this node's hand-overs, and waits for each until its replacement serves or can't."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.messages import HandOverRequest, Offer, Refusal, answer_key
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.processes import Address
from k3s_shutdownd.core.report import REPLACED, Outcome
from k3s_shutdownd.core.services import Endpoint
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import first_of, now
from k3s_shutdownd.kube.nodes import HAND_OVER_REQUEST
from k3s_shutdownd.node.interfaces import Processes, Proxy
from k3s_shutdownd.plan.evidence import why_nowhere_to_go
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.pod_plan import HandOver, PodPlan, ServiceExit
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.schedule import Schedule
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.traffic.endpoints import Outages, Traffic
from k3s_shutdownd.shutdown.traffic.orphans import OrphanController

_SILENCE = Refusal("no server's daemon answered", has_failed=True)


class Listeners:
    def __init__(self, processes: Processes, facts: Callable[[], Facts], pod: Pod) -> None:
        self._processes, self._facts, self._pod = processes, facts, pod
        self._at_first = self._endpoints()
        self._ports: set[tuple[int, int]] | None = None
        """The old pod listens on these ports. Each comes with its IP version."""
        self._accepted: set[Address] = set()

    @property
    def all_listen(self) -> bool:
        return self._ports is not None and not self._silent()

    async def watch(self) -> None:
        """Each address gets one connection at most, since some servers ban a client that keeps hanging up."""
        # A Service may name ports that are UDP, or on which nothing ever listens. The old pod shows which count.
        own = {address for each in self._at_first if each.pod == self._pod.object_uid for address in each.addresses}
        self._ports = set(map(_port_and_version, await _accepting(self._processes, own)))
        while True:
            self._accepted |= await _accepting(self._processes, self._silent())
            await asyncio.sleep(timeouts.POLL)

    def _silent(self) -> set[Address]:
        older = {each.pod for each in self._at_first}
        new = (each for each in self._endpoints() if each.pod not in older)
        addresses = {
            address for each in new if each.name.startswith(self._pod.name_prefix) for address in each.addresses
        }
        return {address for address in addresses - self._accepted if _port_and_version(address) in (self._ports or ())}

    def _endpoints(self) -> list[Endpoint]:
        services = self._facts().services_of(self._pod)
        return [each for service in services for each in service.endpoints if each.ready]


async def replacements_listen(proxy: Proxy | None, processes: Processes, orphan: Pod) -> bool:
    """A server asks this once the old pod has stopped and shows no ports, so any port of each replacement will do."""
    if orphan.has_probe or proxy is None:
        return True
    services = [each for each in await proxy.services([orphan]) if each.selects(orphan) and each.has_tcp_port]
    by_pod: dict[str, set[Address]] = defaultdict(set)
    for endpoint in (each for service in services for each in service.endpoints if each.ready):
        if endpoint.pod != orphan.object_uid and endpoint.name.startswith(orphan.name_prefix):
            by_pod[endpoint.pod] |= endpoint.addresses
    accepting = [await _accepting(processes, addresses) for addresses in by_pod.values()]
    return all(accepting) if accepting else not services


async def _accepting(processes: Processes, addresses: set[Address]) -> set[Address]:
    asked = sorted(addresses)
    answers = await asyncio.gather(*(processes.accepts(*address) for address in asked))
    return {address for address, accepts in zip(asked, answers, strict=True) if accepts}


def _port_and_version(address: Address) -> tuple[int, int]:
    return address[1], ip_address(address[0]).version


class HandOvers:
    def __init__(
        self, own: OrphanController | None, processes: Processes, cluster: Cluster, planner: Planner, recorder: Recorder
    ) -> None:
        """`own` is for a server, which takes its own pods out of their ReplicaSets."""
        self._own, self._processes, self._cluster = own, processes, cluster
        self._planner, self._recorder, self._tasks = planner, recorder, Tasks(recorder.record_failure)
        self._planned: dict[str, HandOver] = {}
        self._began: dict[str, float] = {}
        self._asked_at: dict[str, float] = {}
        self._listeners: dict[str, Listeners] = {}
        self._taken: set[str] = set()
        self._ended: set[str] = set()
        self._request: HandOverRequest | None = None
        self._asking = asyncio.Lock()

    def __contains__(self, pod: Pod) -> bool:
        return pod.uid in self._planned

    def began_at(self, pod: Pod) -> float | None:
        """Returns when its replacement was set off, if by a hand-over."""
        return self._began[pod.uid] if pod.uid in self._planned and self._planned[pod.uid].is_orphaned else None

    def is_replaced(self, orphan: Pod) -> bool:
        return self._is_relieved(orphan) if orphan.uid in self._listeners else self._has_a_ready_replacement(orphan)

    async def begin(self) -> None:
        """Begins all that the plan has and that haven't begun, whatever their tier."""
        # Once a pod is handed over, nothing can keep it here for its files.
        await self._planner.look_into_empty_dirs(each.pod for each in self._due())
        plan, due = self._planner.plan, self._due()
        new = {each.pod.uid: each.hand_over for each in due if each.hand_over}
        self._planned |= new
        self._began |= dict.fromkeys(new, now())
        for pod in (each.pod for each in due if not each.pod.has_probe):
            self._listeners[pod.uid] = Listeners(self._processes, lambda: self._planner.facts, pod)
            self._tasks.keep_running(self._listeners[pod.uid].watch)
        if not (new and plan.facts.can_orphan):
            return
        if self._own and self._request is None:
            self._tasks.keep_running(self._own.run)
        self._planner.note_hand_overs(uid for uid, each in new.items() if each.is_orphaned)
        orphans = [uid for uid, each in self._planned.items() if each.is_orphaned]
        watched = [uid for uid in self._planned if uid not in orphans]
        seconds = math.ceil(self._recorder.report.deadline)
        self._request = HandOverRequest(self._recorder.report.id, seconds, orphans, watched)
        await first_of(asyncio.wait([self._cluster.tell(self._ask(list(new)))]), self._cluster.lost())

    async def see_through(self, pod: Pod, deadline: Deadline) -> None:
        """A pod that hasn't been replaced by then is kept here, since its replacement may never come."""
        if pod not in self and self._planner.plan.pod_plans[pod.uid].hand_over:
            await deadline.allows(asyncio.wait([self._tasks.start(self.begin())]))
        if pod not in self or pod.uid in self._ended:
            return
        since, timeout = self.began_at(pod) or now(), deadline.timetable.config.hand_over_timeout
        deadline = deadline.until(lambda _: since + timeout)
        if not self._is_relieved(pod):
            self._recorder.say_waiting(f"waiting for the replacement of {pod}", deadline, about=pod)
        await deadline.allows(self._outcome(pod))
        self._recorder.stop_waiting(pod)
        self._ended.add(pod.uid)
        if self._is_deleted(pod):
            self._recorder.remark(str(pod), "it was deleted during its hand-over, so nothing waits for a replacement")
        elif self._is_relieved(pod):
            self._recorder.remark(str(pod), REPLACED)
        elif self._cluster.is_going_down:
            self._planner.keep(pod, "the whole cluster is going down")
        else:
            self._give_up(pod, self._refusal(pod) or self._lateness(pod, now() - since))

    async def conclude(self, running: Sequence[Pod] = ()) -> None:
        """Ends the request, unless an orphan still runs: once it is back, its ReplicaSet would delete it at once."""
        node = self._cluster.view.node
        if (self._request or (node and node.request)) and not any(map(self._is_orphan, running)):
            self._request = None
            async with self._asking:
                await self._cluster.annotate(HAND_OVER_REQUEST.patch(None))

    def close(self) -> None:
        self._tasks.cancel()

    def _due(self) -> list[PodPlan]:
        planned = (each for each in self._planner.plan.pod_plans.values() if each.hand_over)
        return [each for each in planned if each.pod not in self and not each.pod.terminating]

    async def _ask(self, uids: Sequence[str]) -> None:
        """Asks through any outage, and one request at a time, or an earlier one could land last."""
        async with self._asking:
            await self._cluster.insist_on_annotating(HAND_OVER_REQUEST.patch(self._request))
        self._asked_at |= dict.fromkeys(uids, now())

    async def _outcome(self, pod: Pod) -> None:
        def is_known() -> bool:
            return bool(self._is_deleted(pod) or self._is_relieved(pod) or self._refusal(pod))

        while not (is_known() or self._cluster.is_going_down):  # noqa: ASYNC110 - these have no one source
            await asyncio.sleep(timeouts.GLANCE)

    def _lateness(self, pod: Pod, seconds: float) -> Refusal:
        """With no Service to wait for it, a replacement that is late is no worse than one after an eviction."""
        if self._is_unheard(pod):
            return Refusal(f"its replacement didn't listen after {seconds:.0f} s", has_failed=True)
        return Refusal(f"no replacement was ready after {seconds:.0f} s", has_failed=bool(self._unserved(pod)))

    def _give_up(self, pod: Pod, refusal: Refusal) -> None:
        if refusal is _SILENCE:
            self._planner.do_without_hand_over(pod)
        else:
            self._planner.keep(pod, f"it couldn't hand over: {refusal.reason}")
        outcome = Outcome.DEGRADED if refusal.has_failed else Outcome.NOTED
        until = (
            "a replacement is ready" if self._planner.plan[pod].is_evicted else "it is replaced or this node is back"
        )
        down = self._unserved(pod)
        for service in down:
            detail = f"down until {until}, since {pod} couldn't hand over: {refusal.reason}"
            self._recorder.remark(f"Service {service}", detail, outcome)
        if not down:
            has_a_twin = self._planner.facts.has_a_ready_twin(pod) and not self._is_unheard(pod)
            detail = f"it couldn't hand over: {refusal.reason}"
            self._recorder.remark(str(pod), detail, Outcome.NOTED if has_a_twin else outcome)

    def _is_relieved(self, pod: Pod) -> bool:
        if self._planned[pod.uid].is_orphaned and not self._has_a_ready_replacement(pod):
            return False
        return not (self._unserved(pod) or self._is_unheard(pod))

    def _is_unheard(self, pod: Pod) -> bool:
        """Its replacement is an endpoint, and doesn't listen."""
        return pod.uid in self._listeners and not self._listeners[pod.uid].all_listen

    def _has_a_ready_replacement(self, orphan: Pod) -> bool:
        """Only a server can see that, unless the replacement is behind a Service."""
        key = answer_key(self._recorder.report.id, orphan.uid)
        return any(key in each.replaced for each in self._answers())

    def _refusal(self, pod: Pod) -> Refusal | None:
        if not self._cluster.is_reachable:
            is_given_up = now() >= self._cluster.lost_at + self._planner.plan.outage_wait
            return Refusal("the API is out of reach", has_failed=True) if is_given_up else None
        key = answer_key(self._recorder.report.id, pod.uid)
        if refusal := next((each.refusals[key] for each in self._answers() if key in each.refusals), None):
            return refusal
        if nowhere := why_nowhere_to_go(pod, self._planner.facts):
            return Refusal(nowhere, has_failed=True)
        if self._is_orphan(pod):
            self._taken.add(pod.uid)
        could_answer_from = max(self._asked_at.get(pod.uid, math.inf), self._cluster.regained_at)
        is_overdue = self._planned[pod.uid].is_orphaned and now() >= could_answer_from + timeouts.CALL
        return _SILENCE if is_overdue and pod.uid not in self._taken else None

    def _answers(self) -> Sequence[Offer | OrphanController]:
        if self._own:
            return [self._own]
        return [node.offer for node in self._planner.facts.other_nodes or () if node.is_server and node.offer]

    def _unserved(self, pod: Pod) -> list[str]:
        facts = self._planner.facts
        own = (service for service in facts.services if str(service) in self._planned[pod.uid].services)
        return [str(service) for service in own if self._is_unheard(pod) or not facts.is_served_elsewhere(service)]

    def _is_orphan(self, pod: Pod) -> bool:
        latest = self._cluster.view.latest(pod)
        return latest is not None and latest.is_orphan

    def _is_deleted(self, pod: Pod) -> bool:
        """Kubernetes deletes it when its Deployment is deleted, scaled to 0 or rolled out."""
        return self._cluster.view.shows_deletion(pod)


@dataclass(frozen=True)
class BeginHandOvers:
    """This phase sets the replacements off, and steers traffic away from the node."""

    cluster: Cluster
    planner: Planner
    hand_overs: HandOvers
    traffic: Traffic
    outages: Outages
    schedule: Schedule
    recorder: Recorder
    background: Tasks

    async def nobody_would_notice(self) -> str | None:
        return self.planner.plan.why_traffic_stays

    async def run(self, deadline: Deadline) -> None:
        plan = self.planner.plan
        for impact in (each for each in plan.service_impacts if not each.stays_up):
            self.recorder.remark(f"Service {impact.service}", f"down for a time, as {impact}")
        for planned in plan.pod_plans.values():
            if ServiceExit.AT_THE_CORDON in planned.leaves_services:
                self.background.keep_running(partial(self._keep_not_ready, planned.pod))
        self.background.keep_running(self.traffic.watch)
        self.background.keep_running(self.outages.watch)
        self.background.start(self._exclude_once_announced_elsewhere())
        await self.schedule.spare(timeouts.API_PATIENCE).until(Timetable.api_end).allows(self.hand_overs.begin())

    async def _keep_not_ready(self, pod: Pod) -> None:
        await self.cluster.mark_all_not_ready([pod])
        await self.traffic.keep_not_ready([pod])

    async def _exclude_once_announced_elsewhere(self) -> None:
        await self.cluster.view.until(lambda: self.planner.plan.leaves_load_balancers, of_pods=False)
        await self.cluster.exclude_from_load_balancers()
