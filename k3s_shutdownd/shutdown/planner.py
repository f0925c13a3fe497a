"""The planner owns the plan. Whatever happens is a new fact, and the same pure function then plans again."""

import contextlib
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from k3s_shutdownd.core.errors import FormatError
from k3s_shutdownd.core.messages import Rollouts
from k3s_shutdownd.core.nodes import offered_budgets, offered_rollouts
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.schema import Schema
from k3s_shutdownd.core.services import with_endpoints
from k3s_shutdownd.core.workloads import most_cautious
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.node.facts import FactFinder, Occasion, Questions
from k3s_shutdownd.node.inventory import Inventory
from k3s_shutdownd.plan import timing
from k3s_shutdownd.plan.evidence import counts_on_empty_dirs
from k3s_shutdownd.plan.facts import Connections, Facts
from k3s_shutdownd.plan.plan import Plan, make_plan
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.plan.traffic import announced_only_here
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.pods.tracked_pod import StopMethod
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.store.checkpoint import Checkpoint, Step


@dataclass(frozen=True)
class _NotedConnections:
    """They are kept for a process that takes over."""

    pairs: frozenset[tuple[str, str]]
    api: frozenset[str]
    needs: frozenset[tuple[str, str]] | None = None
    """It is None where a release has written it to which every connection was a need."""

    @property
    def connections(self) -> Connections:
        return Connections(self.pairs, self.api, needs=self.pairs if self.needs is None else self.needs)


_NOTED_CONNECTIONS = Schema[_NotedConnections](_NotedConnections)


@dataclass
class _Made:
    """This is a plan, and what it was made from."""

    plan: Plan
    facts: Facts
    sources: tuple[object, ...]
    phase: str
    stale_at: float
    """The time for evictions is over by then."""
    last_compared: Facts


class Planner:
    def __init__(
        self,
        finder: FactFinder,
        occasion: Occasion,
        cluster: Cluster,
        tracker: PodTracker,
        checkpoint: Checkpoint,
        recorder: Recorder,
        deadline: Deadline,
    ) -> None:
        self._finder, self._occasion, self._cluster, self._tracker = finder, occasion, cluster, tracker
        self._view, self._checkpoint, self._recorder, self._deadline = cluster.view, checkpoint, recorder, deadline
        self._known = finder.at_hand(occasion)
        """This is what was gathered, and what the shutdown has noted since."""
        with contextlib.suppress(FormatError):
            noted = _NOTED_CONNECTIONS.load(checkpoint.values(Step.CONNECTIONS).get(""))
            self._known = replace(self._known, connections=noted.connections)
        self._facts = self._known
        self._sources: tuple[object, ...] = ()
        self._made: _Made | None = None

    @property
    def facts(self) -> Facts:
        """Returns the facts with the nodes and the endpoints as they are now."""
        view, cluster = self._view, self._cluster
        sources = self._known, view.nodes.changed(), view.slices.changed(), cluster.is_going_down, cluster.is_cordoned
        if not _are_the_same(sources, self._sources):
            self._facts, self._sources = self._with_the_live_view(), sources
        return self._facts

    @property
    def plan(self) -> Plan:
        facts, timetable = self.facts, self._deadline.timetable
        sources = self._known, self._tracker.inventory, timetable
        if self._made is None or self._is_outdated(self._made, facts, sources):
            stale_at = timetable.last_eviction() if now() < timetable.last_eviction() else math.inf
            self._made = _Made(self._make_plan(facts), facts, sources, self._recorder.phase, stale_at, facts)
        return self._made.plan

    async def gather(self, for_api: Deadline, deadline: Deadline) -> None:
        """From then on the nodes and the endpoints are followed, since a drain can last minutes."""

        async def take_inventory() -> Inventory:
            await deadline.until(Timetable.api_end).allows(self._tracker.catch_up_with_the_api())
            return self._tracker.inventory

        news = await self._finder.gather(
            self._occasion,
            self._tracker.known,
            take_inventory(),
            self._cluster.is_lost,
            for_api=for_api.portion(timing.for_gathering),
            for_machine=deadline.until(Timetable.pods_end),
        )
        known = self._known = self._known.with_news(news)
        noted = _NotedConnections(known.connections.pairs, known.connections.api_clients, known.connections.needs)
        self._checkpoint.note(Step.CONNECTIONS, now(), value=_NOTED_CONNECTIONS.dump(noted))
        self._recorder.volumes = known.volumes
        self._remark(news.unknowns)
        if known.other_nodes != [] and self._view.has_joined:
            self._view.follow_cluster(known.services)

    async def look_into_empty_dirs(self, pods: Iterable[Pod]) -> None:
        """Looks once more, before the pods lose them. One that has held a file counts as data from then on."""
        facts = self.facts
        pods = [pod for pod in pods if counts_on_empty_dirs(pod, facts) and not facts.is_handed_over(pod)]
        if not pods:
            return
        questions, uids = Questions(self._deadline), {pod.uid for pod in pods}
        still_empty = await self._finder.empty_dirs_without_files(questions, pods)
        known = self._known.empty_dirs_without_files
        if filled := {(uid, name) for uid, name in known if uid in uids} - still_empty:
            self._known = replace(self._known, empty_dirs_without_files=known - filled)
        self._remark(questions.unknowns)

    def note_kubelet(self, *, runs: bool) -> None:
        if runs != self._known.kubelet_runs:
            self._known = replace(self._known, kubelet_runs=runs)

    def note_refusal(self, pod: Pod) -> None:
        if pod.uid not in self._known.held_by_budget:
            self._known = replace(self._known, held_by_budget=self._known.held_by_budget | {pod.uid})

    def note_hand_overs(self, uids: Iterable[str]) -> None:
        self._known = replace(self._known, handed_over=self._known.handed_over.union(uids))

    def keep(self, pod: Pod, reason: str) -> None:
        """The pod stays after all, so its dependencies have to stay too."""
        self._known = replace(self._known, kept={**self._known.kept, pod.uid: reason})

    def do_without_hand_over(self, pod: Pod) -> None:
        """No server has taken it up, so the rules for a cluster without hand-overs decide."""
        self._known = replace(self._known, can_orphan=False, handed_over=self._known.handed_over - {pod.uid})
        # Its daemon may have died long ago, so its word that a Deployment has several replicas no longer counts.
        self._heed([{}])

    def end_evictions(self, reason: str) -> None:
        if self._known.obstacle is None:
            self._known = replace(self._known, obstacle=reason)

    def _with_the_live_view(self) -> Facts:
        others, slices = self._view.other_nodes, self._view.slices.items
        if others is not None:
            self._heed(offered_rollouts(self._view.nodes.items.values()))
            self._remark(filter(None, (node.complaint for node in others)))
        known, own_name = self._known, self._finder.installation.node_name
        return replace(
            known,
            budgets=known.budgets if others is None else offered_budgets(self._view.nodes.items.values(), own_name),
            is_cluster_going_down=known.is_cluster_going_down or self._cluster.is_going_down,
            is_cordoned=self._cluster.is_cordoned,
            other_nodes=known.other_nodes if others is None else others,
            services=with_endpoints(known.services, slices.values()) if slices else known.services,
        )

    def _is_outdated(self, made: _Made, facts: Facts, sources: tuple[object, ...]) -> bool:
        if not _are_the_same(sources, made.sources) or now() >= made.stale_at:
            return True
        if facts is not made.facts and self._recorder.phase != made.phase:
            return True
        # Planning costs too much to do at each heartbeat, or for each endpoint that our own evictions add.
        if facts is made.last_compared:
            return False
        before, made.last_compared = made.last_compared, facts
        return _standing_of(facts) != _standing_of(before) or not _elsewhere(made.facts) <= _elsewhere(facts)

    def _make_plan(self, facts: Facts) -> Plan:
        tracker, marked = self._tracker, self._cluster.marked_not_ready_at
        requests = (each.stop_request for each in tracker.tracked if each.stop_request)
        facts = replace(
            facts,
            timetable=self._deadline.timetable,
            now=now(),
            runtime_lists_all=tracker.inventory.is_complete,
            evicted={each.planned.pod.uid: each.planned for each in requests if each.method is StopMethod.EVICTED},
        )
        # A pod that only we have marked not ready still serves.
        pods = [replace(pod, ready=True) if pod.uid in marked else pod for pod in tracker.known]
        pods = [replace(pod, terminating=True) if tracker.was_evicted(pod) else pod for pod in pods]
        return make_plan(pods, facts, self._deadline.timetable.config)

    def _heed(self, accounts: Sequence[Rollouts]) -> None:
        known = self._known.rollouts
        if known is not None and (rollouts := most_cautious([known, *accounts])) != known:
            self._known = replace(self._known, rollouts=rollouts)

    def _remark(self, sentences: Iterable[str]) -> None:
        for sentence in sentences:
            self._recorder.remark("Plan", sentence)


def _are_the_same(first: tuple[object, ...], second: tuple[object, ...]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _standing_of(facts: Facts) -> object:
    nodes = {node.name: (node.ready, node.cordoned, list(node.taints), node.labels) for node in facts.other_nodes or ()}
    return nodes, facts.is_cluster_going_down, facts.is_cordoned, facts.budgets, bool(announced_only_here(facts))


def _elsewhere(facts: Facts) -> set[tuple[str, str]]:
    """Returns the ready endpoints on other nodes."""
    up = facts.nodes_up
    return {(str(s), each.pod) for s in facts.services for each in s.endpoints if each.ready and each.node in up}
