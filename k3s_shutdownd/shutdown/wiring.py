"""This module gives each step what it uses. Nothing else knows all the parts."""

import asyncio
from functools import partial

from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.node.facts import Occasion
from k3s_shutdownd.node.machine import Machine
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.budgets import AskBudgets, Budgets
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.cluster_shutdown import AwaitCordons, ClusterShutdown
from k3s_shutdownd.shutdown.cordon import Cordon, Finalize
from k3s_shutdownd.shutdown.hooks import AwaitJobs, OperatorHooks
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.deletions import Deletions
from k3s_shutdownd.shutdown.pods.evict import Evict
from k3s_shutdownd.shutdown.pods.eviction import PodMover
from k3s_shutdownd.shutdown.pods.in_place import InPlace, Reruns, Sandboxes
from k3s_shutdownd.shutdown.pods.kubelet import Kubelet
from k3s_shutdownd.shutdown.pods.schedule import Schedule
from k3s_shutdownd.shutdown.pods.stopper import PodStopper
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.pods.watchdog import RuntimeWatchdog
from k3s_shutdownd.shutdown.ready_pods import ReadyPods
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.stop_k3s import K3sProcess, StopK3s
from k3s_shutdownd.shutdown.storage.unmounting import Unmounter
from k3s_shutdownd.shutdown.storage.volumes import Drivers, ReleaseVolumes, UnmountVolumes
from k3s_shutdownd.shutdown.sweep import Sweep
from k3s_shutdownd.shutdown.traffic.endpoints import Outages, Traffic
from k3s_shutdownd.shutdown.traffic.hand_overs import BeginHandOvers, HandOvers, replacements_listen
from k3s_shutdownd.shutdown.traffic.orphans import OrphanController
from k3s_shutdownd.shutdown.traffic.replacements import AwaitReplacements
from k3s_shutdownd.store.checkpoint import Checkpoint


class Steps:
    """These are the parts of one shutdown. Whatever they leave running in the background ends with `close`."""

    def __init__(
        self,
        machine: Machine,
        view: LiveView,
        occasion: Occasion,
        deadline: Deadline,
        checkpoint: Checkpoint,
        recorder: Recorder,
    ) -> None:
        self.deadline, self.recorder, self.finder = deadline, recorder, machine.fact_finder
        self.is_hurried = asyncio.Event()
        """It is set once a power-off has asked this shutdown to keep to its deadline."""
        self._machine, self._checkpoint = machine, checkpoint
        self._background, self._watchers = Tasks(recorder.record_failure), Tasks(recorder.record_failure)

        # The owners of what the steps share.
        cluster = self.cluster = Cluster(machine.api, view, checkpoint, recorder)
        tracker = self.tracker = PodTracker(machine.pod_finder, view, checkpoint, recorder, deadline)
        planner = self.planner = Planner(self.finder, occasion, cluster, tracker, checkpoint, recorder, deadline)
        self._with_k3s = Schedule(tracker, planner, deadline, Timetable.pods_end_with_k3s, self._background)
        self._traffic, self._outages = Traffic(cluster, planner), Outages(view, planner, tracker, recorder)
        self._hand_overs = HandOvers(_own_orphans(machine), machine.processes, cluster, planner, recorder)
        self._cluster_shutdown = ClusterShutdown(machine.processes, cluster, tracker, planner, recorder)
        watchdog = RuntimeWatchdog(machine.cri, tracker)
        self._kubelet = Kubelet(tracker, watchdog, cluster, machine.processes, checkpoint, deadline)
        self._stopper = PodStopper(
            machine.cri, machine.processes, machine.hooks, tracker, watchdog, checkpoint, recorder, deadline
        )
        self._sandboxes = Sandboxes(
            machine.cri, machine.processes, tracker, cluster, recorder, a_boot_follows=occasion.is_a_power_off
        )
        self._k3s = K3sProcess(
            machine.installation,
            machine.systemd,
            machine.processes,
            machine.cri,
            machine.containerd,
            machine.has_wireguard,
            checkpoint,
            recorder,
            self._background,
        )
        on_this_node = machine.processes, machine.mounts, machine.installation.kubelet_root
        self._deletions = Deletions(*on_this_node, tracker, cluster, planner, self._hand_overs, recorder)
        self._wire_steps_with_k3s()
        self._wire_steps_without_k3s(occasion)

    def evictions(self, budgets: Budgets) -> Evict:
        """Each drain has its own, so that one that is cancelled leaves nothing behind in the next."""
        machine, cluster, tracker, recorder = self._machine, self.cluster, self.tracker, self.recorder
        tasks = Tasks(recorder.record_failure)
        schedule = Schedule(tracker, self.planner, self.deadline, Timetable.pods_end_with_k3s, tasks)
        adapters = machine.volumes, machine.containerd, machine.processes
        stoppers = self._kubelet, self._stopper
        mover = PodMover(*adapters, cluster, self._traffic, budgets, tracker, *stoppers, self._checkpoint, recorder)
        waits = self._hand_overs, self._cluster_shutdown, budgets
        runtime = self._k3s, machine.cri, machine.mounts
        return Evict(*runtime, cluster, tracker, self.planner, schedule, *waits, mover, self._deletions, recorder)

    def close(self) -> None:
        self._stop_using_runtime()
        self._watchers.cancel()
        for owner in (self._cluster_shutdown, self._hand_overs, self.tracker, self.cluster):
            owner.close()
        self.cluster.view.leave_cluster()

    def _stop_using_runtime(self) -> None:
        self._sandboxes.close()
        self._stopper.close()
        self._background.cancel()

    def _wire_steps_with_k3s(self) -> None:
        machine, cluster, tracker, planner = self._machine, self.cluster, self.tracker, self.planner
        schedule, checkpoint, recorder = self._with_k3s, self._checkpoint, self.recorder
        config, budgets, hand_overs = self.deadline.timetable.config, Budgets(cluster, recorder), self._hand_overs
        self.ready_pods = ReadyPods(machine.api, cluster.view, machine.paths, checkpoint, recorder, self._watchers)
        this_node = machine.installation, machine.boot_id, self._k3s
        self.cordon = Cordon(*this_node, cluster, tracker, planner, self._cluster_shutdown, self.ready_pods, recorder)
        self.hooks = OperatorHooks(machine.hooks, config, planner, schedule, checkpoint, recorder)
        self.hand_over = BeginHandOvers(
            cluster, planner, hand_overs, self._traffic, self._outages, schedule, recorder, self._watchers
        )
        self.jobs = AwaitJobs(config.job_completion_timeout, cluster, planner, tracker, schedule, recorder)
        self.evict = self.evictions(budgets)
        self.release = ReleaseVolumes(machine.volumes, self._k3s, cluster, tracker, schedule, checkpoint, recorder)
        self.replacements = AwaitReplacements(
            machine.admin, cluster, tracker, planner, self._traffic, hand_overs, schedule, recorder
        )
        self.budgets = AskBudgets(budgets, tracker, planner, schedule, recorder)
        self.other_cordons = AwaitCordons(planner, cluster, self._cluster_shutdown, schedule, recorder)

    def _wire_steps_without_k3s(self, occasion: Occasion) -> None:
        machine, cluster, tracker, planner = self._machine, self.cluster, self.tracker, self.planner
        recorder, traffic, hand_overs = self.recorder, self._traffic, self._hand_overs
        mounts, processes, kubelet_root = machine.mounts, machine.processes, machine.installation.kubelet_root
        schedule = Schedule(tracker, planner, self.deadline, Timetable.pods_end, self._background)
        deletions = self._deletions
        unmounter = Unmounter(mounts, processes, tracker, recorder)
        drivers = Drivers(machine.csi, machine.volumes, mounts, kubelet_root, cluster, tracker, unmounter, recorder)
        self.stop_k3s = StopK3s(
            mounts,
            self._k3s,
            self._kubelet,
            self._stopper,
            cluster,
            deletions,
            tracker,
            planner,
            traffic,
            hand_overs,
            schedule,
            recorder,
            self._background,
        )
        self.unmount = UnmountVolumes(mounts, kubelet_root, cluster, tracker, planner, schedule, drivers, unmounter)
        self.in_place = InPlace(
            cluster,
            traffic,
            self._cluster_shutdown,
            self.budgets,
            deletions,
            tracker,
            schedule,
            self._stopper,
            Reruns(machine.cri, tracker, recorder),
            self._sandboxes,
            self.unmount,
            self.stop_k3s.finish,
        )
        adapters = machine.installation, machine.containerd, processes, mounts, machine.systemd
        self.sweep = Sweep(
            *adapters, tracker, unmounter, self._checkpoint, recorder, self._stop_using_runtime, occasion.is_a_power_off
        )
        self.finalize = Finalize(cluster, deletions, hand_overs, self._outages, tracker, self.sweep, recorder)


def _own_orphans(machine: Machine) -> OrphanController | None:
    if machine.admin is None:
        return None
    listen = partial(replacements_listen, machine.proxy, machine.processes)
    return OrphanController(machine.admin, lambda node: node == machine.installation.node_name, listen)
