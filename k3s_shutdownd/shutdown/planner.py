"""The owner of the plan. It gathers what the plan goes by, and makes it anew when that changes."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import replace

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.messages import Rollouts
from k3s_shutdownd.core.nodes import Node, offered_rollouts
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.workloads import most_cautious
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.waiting import first_of, now
from k3s_shutdownd.kube.informer import Informer
from k3s_shutdownd.node.facts import Survey
from k3s_shutdownd.node.inventory import Inventory
from k3s_shutdownd.node.machine import Machine
from k3s_shutdownd.plan import timing
from k3s_shutdownd.plan.budgets import is_budgeted, refused_by_budget
from k3s_shutdownd.plan.data import counts_on_empty_dirs
from k3s_shutdownd.plan.facts import Connections, Facts
from k3s_shutdownd.plan.plan import Plan, make_plan
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.store.checkpoint import Checkpoint, Step


class Planner:
    def __init__(
        self,
        machine: Machine,
        cluster: Cluster,
        tracker: PodTracker,
        checkpoint: Checkpoint,
        recorder: Recorder,
        deadline: Deadline,
        *,
        is_retiring: bool,
    ) -> None:
        self._machine, self._cluster, self._tracker, self._deadline = machine, cluster, tracker, deadline
        self._checkpoint, self._recorder, self._config = checkpoint, recorder, deadline.timetable.config
        # A client that an earlier process has signalled may have hung up, and still have its last write to make.
        noted = checkpoint.values(Step.CONNECTIONS).get("", {"pairs": (), "api": ()})
        pairs, needs = (frozenset(map(tuple, noted.get(key, noted["pairs"]))) for key in ("pairs", "needs"))
        connections = Connections(pairs, frozenset(noted["api"]), needs=needs)
        self._situation = Facts(
            machine.is_only_server,
            machine.installation.runs_api,
            is_retiring=is_retiring,
            patience=deadline.timetable.patience,
            connections=connections,
        )
        self._made: tuple[Plan, Inventory, Facts] | None = None
        self._nodes = Informer[Node](machine.proxy.follow_nodes, {}) if machine.proxy else None
        self._nodes_seen: asyncio.Event | None = None

    @property
    def facts(self) -> Facts:
        if self._cluster.is_going_down and not self._situation.is_cluster_going_down:
            self._situation = replace(self._situation, is_cluster_going_down=True)
        if (nodes := self._nodes) and nodes.items and self._nodes_seen is not nodes.changed():
            self._nodes_seen, own = nodes.changed(), self._machine.installation.node_name
            others = [node for node in nodes.items.values() if node.name != own]
            if _standing_of(others) != _standing_of(self._situation.other_nodes or ()):
                self._situation = replace(self._situation, other_nodes=others)
            self._heed(offered_rollouts(nodes.items.values()))
        return self._situation

    @property
    def plan(self) -> Plan:
        inventory, facts = self._tracker.inventory, self.facts
        if not (self._made and self._made[1] is inventory and self._made[2] is facts):
            self._made = make_plan(self._pods(), facts, self._config), inventory, facts
        return self._made[0]

    async def ask_cluster(self, deadline: Deadline) -> None:
        survey = Survey(self._machine, deadline.portion(timing.for_a_survey))
        asking = asyncio.ensure_future(survey.cluster(self._pods()))
        if await first_of(asking, self._cluster.lost()) == 0:
            self._situation = self._situation.with_news(asking.result())
            self._recorder.volumes = self._situation.volumes
            self._note_unknowns(survey)
            # A drain can last minutes, and a pod is evicted on what is true when its turn comes.
            if self._nodes and self._situation.other_nodes:
                self._nodes.restart()

    async def ask_budgets(self, deadline: Deadline) -> None:
        """A pod with a ready twin elsewhere is handed over only if its budget refuses."""
        survey, facts = Survey(self._machine, deadline.within(timeouts.LOOKUP)), self.facts
        spare = [pod for pod in self._tracker.running if pod.is_of_a_deployment and facts.has_a_ready_twin(pod)]
        refusals = await survey.refusals(list(filter(is_budgeted, spare)) if facts.can_orphan else [])
        self._situation = replace(self._situation, refused_by_budget=refused_by_budget(refusals))

    async def read_images(self, deadline: Deadline) -> None:
        """They matter only to a pod that could be evicted, and might then start on another node."""
        if self._situation.other_nodes and not self._cluster.was_lost:
            survey = Survey(self._machine, deadline.portion(timing.for_others))
            images = await survey.pinned_images()
            self._situation = replace(self._situation, pinned_images=images)
            self._note_unknowns(survey)

    async def read_connections(self, deadline: Deadline) -> None:
        survey = Survey(self._machine, deadline.portion(timing.for_others).within(timeouts.LOOKUP))
        found = await survey.connections(self._tracker.running, self._situation.services)
        known = self._situation.connections | found
        self._situation = replace(self._situation, connections=known)
        noted = {"pairs": list(known.pairs), "needs": list(known.needs), "api": list(known.api_clients)}
        self._checkpoint.note(Step.CONNECTIONS, now(), value=noted)
        self._note_unknowns(survey)

    async def look_into_empty_dirs(self, pods: Iterable[Pod]) -> None:
        """Once more, before the pods lose them. One that has held a file counts as data from then on."""
        facts = self.facts
        pods = [pod for pod in pods if counts_on_empty_dirs(pod, facts) and not facts.is_handed_over(pod)]
        if not pods:
            return
        survey, uids = Survey(self._machine, self._deadline), {pod.uid for pod in pods}
        still_empty = await survey.empty_dirs_without_files(pods)
        known = self._situation.empty_dirs_without_files
        if filled := {(uid, name) for uid, name in known if uid in uids} - still_empty:
            self._situation = replace(self._situation, empty_dirs_without_files=known - filled)
        self._note_unknowns(survey)

    def keep(self, pod: Pod, reason: str) -> None:
        """It stays after all, so its servers have to stay too."""
        self._situation = replace(self._situation, kept={**self._situation.kept, pod.uid: reason})

    def note_hand_overs(self, uids: Iterable[str]) -> None:
        self._situation = replace(self._situation, handed_over=frozenset(uids))

    def do_without_hand_over(self, pod: Pod) -> None:
        """No server has taken it up, so the rules for a cluster without hand-overs decide."""
        handed_over = self._situation.handed_over - {pod.uid}
        self._situation = replace(self._situation, can_orphan=False, handed_over=handed_over)
        # Its daemon may have died long ago, so its word that a Deployment has several replicas no longer counts.
        self._heed([{}])

    def end_evictions(self, reason: str) -> None:
        self._situation = replace(self._situation, obstacle=reason)

    def close(self) -> None:
        if self._nodes:
            self._nodes.stop()

    def _heed(self, accounts: Sequence[Rollouts]) -> None:
        known = self._situation.rollouts
        if known is not None and (rollouts := most_cautious([known, *accounts])) != known:
            self._situation = replace(self._situation, rollouts=rollouts)

    def _pods(self) -> list[Pod]:
        pods = {pod.uid: pod for pod in self._tracker.known}.values()
        return [replace(pod, terminating=True) if self._tracker.was_evicted(pod) else pod for pod in pods]

    def _note_unknowns(self, survey: Survey) -> None:
        for unknown in survey.unknowns:
            self._recorder.remark("Plan", unknown)


def _standing_of(nodes: Sequence[Node]) -> dict[str, object]:
    """What the plan goes by. A node's heartbeat alone is no reason to make it anew."""
    return {node.name: (node.ready, node.cordoned, list(node.taints), node.labels) for node in nodes}
