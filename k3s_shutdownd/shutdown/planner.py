"""The owner of the plan. It gathers what the plan goes by, and makes it anew when that changes."""

import asyncio
from dataclasses import replace

from k3s_shutdownd.host.waiting import first_of, now
from k3s_shutdownd.model import timing
from k3s_shutdownd.model.connections import Connections
from k3s_shutdownd.model.plan import Plan, make_plan
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.model.situation import Situation
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.deadline import Deadline
from k3s_shutdownd.shutdown.machine import Machine
from k3s_shutdownd.shutdown.pods.inventory import Inventory
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.survey import Survey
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
    ) -> None:
        self._machine, self._cluster, self._tracker = machine, cluster, tracker
        self._checkpoint, self._recorder, self._config = checkpoint, recorder, deadline.timetable.config
        # A client that an earlier process has signalled may have hung up, and still have its last write to make.
        noted = checkpoint.values(Step.CONNECTIONS).get("", {"pairs": (), "api": ()})
        connections = Connections(frozenset(map(tuple, noted["pairs"])), frozenset(noted["api"]))
        self._situation = Situation(
            machine.is_only_server,
            machine.installation.runs_api,
            patience=deadline.timetable.patience,
            connections=connections,
        )
        self._made: tuple[Plan, Inventory, Situation] | None = None

    @property
    def situation(self) -> Situation:
        if self._cluster.is_going_down and not self._situation.is_cluster_going_down:
            self._situation = replace(self._situation, is_cluster_going_down=True)
        return self._situation

    @property
    def plan(self) -> Plan:
        inventory, situation = self._tracker.inventory, self.situation
        if not (self._made and self._made[1] is inventory and self._made[2] is situation):
            self._made = make_plan(self._pods(), situation, self._config), inventory, situation
        return self._made[0]

    async def ask_cluster(self, deadline: Deadline) -> None:
        survey = Survey(self._machine, deadline.portion(timing.for_a_survey))
        asking = asyncio.ensure_future(survey.cluster(self._pods()))
        if await first_of(asking, self._cluster.lost()) == 0:
            self._situation = self._situation.with_news(asking.result())
            self._recorder.volumes = self._situation.volumes
            self._note_unknowns(survey)

    async def read_connections(self, deadline: Deadline) -> None:
        survey = Survey(self._machine, deadline.portion(timing.for_others).within(timing.LOOKUP))
        found = await survey.connections(self._tracker.running, self._situation.services)
        known = self._situation.connections | found
        self._situation = replace(self._situation, connections=known)
        self._checkpoint.note(
            Step.CONNECTIONS, now(), value={"pairs": list(known.pairs), "api": list(known.api_clients)}
        )
        self._note_unknowns(survey)

    def keep(self, pod: Pod, reason: str) -> None:
        """It stays after all, so its servers have to stay too."""
        self._situation = replace(self._situation, kept={**self._situation.kept, pod.uid: reason})

    def end_evictions(self, reason: str) -> None:
        self._situation = replace(self._situation, obstacle=reason)

    def _pods(self) -> list[Pod]:
        pods = {pod.uid: pod for pod in self._tracker.known}.values()
        return [replace(pod, terminating=True) if self._tracker.was_evicted(pod) else pod for pod in pods]

    def _note_unknowns(self, survey: Survey) -> None:
        for unknown in survey.unknowns:
            self._recorder.remark("Plan", unknown)
