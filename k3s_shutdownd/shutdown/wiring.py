"""Giving each phase what it uses. Nothing else knows all the parts."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.node.machine import Machine
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.budgets import AskBudgets, Budgets
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.cluster_shutdown import AwaitCordons, ClusterShutdown
from k3s_shutdownd.shutdown.cordon import Cordon, Finalize
from k3s_shutdownd.shutdown.hooks import AwaitJobs, OperatorHooks
from k3s_shutdownd.shutdown.k3s_process import K3sProcess
from k3s_shutdownd.shutdown.observe import Observe
from k3s_shutdownd.shutdown.planner import Planner
from k3s_shutdownd.shutdown.pods.deletions import Deletions
from k3s_shutdownd.shutdown.pods.evict import Evict
from k3s_shutdownd.shutdown.pods.eviction import PodMover
from k3s_shutdownd.shutdown.pods.in_place import InPlace, Reruns
from k3s_shutdownd.shutdown.pods.kubelet import Kubelet
from k3s_shutdownd.shutdown.pods.sandboxes import Sandboxes
from k3s_shutdownd.shutdown.pods.schedule import Schedule
from k3s_shutdownd.shutdown.pods.stopper import PodStopper
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.stop_k3s import StopK3s
from k3s_shutdownd.shutdown.storage.unmounting import Unmounter
from k3s_shutdownd.shutdown.storage.volumes import Drivers, ReleaseVolumes, UnmountVolumes
from k3s_shutdownd.shutdown.sweep import Sweep
from k3s_shutdownd.shutdown.traffic.endpoints import Outages, Traffic
from k3s_shutdownd.shutdown.traffic.hand_overs import BeginHandOvers, HandOvers
from k3s_shutdownd.shutdown.traffic.replacements import AwaitReplacements
from k3s_shutdownd.shutdown.veto import Veto
from k3s_shutdownd.store.checkpoint import Checkpoint


@dataclass(frozen=True)
class Phases:
    cordon: Cordon
    hooks: OperatorHooks
    hand_over: BeginHandOvers
    jobs: AwaitJobs
    evict: Evict
    release_volumes: ReleaseVolumes
    replacements: AwaitReplacements
    ask_budgets: AskBudgets
    await_cordons: AwaitCordons
    stop_k3s: StopK3s
    in_place: InPlace
    unmount_volumes: UnmountVolumes
    sweep: Sweep
    finalize: Finalize
    observe: Observe


@contextlib.contextmanager
def wire(
    machine: Machine,
    deadline: Deadline,
    cluster: Cluster,
    tracker: PodTracker,
    checkpoint: Checkpoint,
    recorder: Recorder,
    veto: Veto,
    *,
    is_retiring: bool,
) -> Iterator[Phases]:
    """Whatever the phases leave running in the background ends with the block."""
    config, background = deadline.timetable.config, Tasks(recorder.record_failure)
    planner = Planner(machine, cluster, tracker, checkpoint, recorder, deadline, is_retiring=is_retiring)
    with_k3s = Schedule(tracker, planner, deadline, Timetable.pods_end_with_k3s, Tasks(recorder.record_failure))
    without_k3s = Schedule(tracker, planner, deadline, Timetable.pods_end, background)
    traffic = Traffic(machine.proxy, cluster, planner)
    hand_overs = HandOvers(machine, cluster, planner, traffic, recorder)
    outages = Outages(traffic, planner, tracker, recorder)
    budgets = Budgets(cluster, veto, recorder)
    cluster_shutdown = ClusterShutdown(machine, cluster, tracker, planner, recorder)
    ask_budgets = AskBudgets(budgets, tracker, planner, with_k3s, veto)
    k3s = K3sProcess(
        machine.installation,
        machine.systemd,
        machine.processes,
        machine.cri,
        machine.containerd,
        machine.pod_network_dies_on_clean_exit,
        checkpoint,
        recorder,
        background,
    )
    kubelet = Kubelet(tracker, cluster, machine.processes, checkpoint, deadline)
    stopper = PodStopper(machine.cri, machine.processes, machine.hooks, tracker, checkpoint, recorder, deadline)
    mover = PodMover(machine, cluster, traffic, budgets, tracker, kubelet, stopper, checkpoint, recorder)
    reruns = Reruns(machine.cri, tracker, recorder)
    sandboxes = Sandboxes(machine.cri, machine.processes, tracker, cluster, recorder)
    deletions = Deletions(
        machine.processes,
        machine.mounts,
        machine.installation.kubelet_root,
        tracker,
        cluster,
        planner,
        hand_overs,
        recorder,
    )
    unmounter = Unmounter(machine.mounts, machine.processes, tracker, recorder)
    drivers = Drivers(
        machine.csi, machine.volumes, machine.mounts, machine.installation.kubelet_root, tracker, unmounter, recorder
    )
    volumes = UnmountVolumes(
        machine.mounts, machine.installation.kubelet_root, cluster, tracker, planner, without_k3s, drivers, unmounter
    )
    with contextlib.ExitStack() as owners, contextlib.ExitStack() as runtime_users:
        for close in (planner.close, traffic.close, hand_overs.close, cluster_shutdown.close):
            owners.callback(close)
        for close in (with_k3s.close, background.cancel, stopper.close, sandboxes.close):
            runtime_users.callback(close)
        yield Phases(
            Cordon(machine, cluster, tracker, planner, cluster_shutdown, veto, recorder),
            OperatorHooks(machine.hooks, config, tracker, planner, with_k3s, checkpoint, recorder),
            BeginHandOvers(k3s, cluster, planner, traffic, hand_overs, outages, with_k3s, recorder, background),
            AwaitJobs(config.job_completion_timeout, cluster, tracker, with_k3s, recorder),
            Evict(
                machine,
                k3s,
                cluster,
                tracker,
                planner,
                with_k3s,
                hand_overs,
                cluster_shutdown,
                mover,
                recorder,
                deadline,
            ),
            ReleaseVolumes(machine.volumes, k3s, cluster, tracker, with_k3s, checkpoint, recorder),
            AwaitReplacements(machine.admin, cluster, tracker, planner, traffic, hand_overs, with_k3s, recorder),
            ask_budgets,
            AwaitCordons(machine.installation.is_server, cluster, cluster_shutdown, with_k3s, recorder),
            StopK3s(
                machine,
                k3s,
                kubelet,
                cluster,
                deletions,
                tracker,
                planner,
                traffic,
                hand_overs,
                without_k3s,
                recorder,
                background,
            ),
            InPlace(
                cluster,
                traffic,
                cluster_shutdown,
                ask_budgets,
                deletions,
                tracker,
                without_k3s,
                stopper,
                reruns,
                sandboxes,
                volumes,
            ),
            volumes,
            Sweep(
                machine.installation,
                machine.containerd,
                machine.processes,
                machine.mounts,
                tracker,
                unmounter,
                checkpoint,
                recorder,
                runtime_users.close,
            ),
            Finalize(cluster, deletions, hand_overs, outages, tracker, recorder),
            Observe(tracker, planner, recorder),
        )
