"""Several simulated nodes around one API, each with the product's own daemon, in virtual time.

The controllers are small stand-ins: workloads are reconciled and scheduled, budgets count ready pods, and a node that
powers off boots again when a test says so.
"""

import asyncio
import itertools
import shutil
from collections import Counter
from dataclasses import dataclass, field, replace

from k3s_shutdownd.config.files import Loaded
from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.errors import DisruptionBudgetError
from k3s_shutdownd.core.messages import Budget, RebootRequest, Rollout
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.placement import Affinity, Requirement
from k3s_shutdownd.core.pods import REPLACED_BY_ANNOTATION, TEMPLATE_HASH_LABEL
from k3s_shutdownd.core.services import Service
from k3s_shutdownd.core.workloads import Deployment, Replacements
from k3s_shutdownd.daemon.inhibitor import Inhibitor
from k3s_shutdownd.daemon.state import State
from k3s_shutdownd.daemon.supervisor import Supervisor
from k3s_shutdownd.host.systemd import Notifier
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.node.dry_run import dry_run_shutdown
from k3s_shutdownd.reboot.gates import Gates
from k3s_shutdownd.reboot.in_turn import Reboot
from k3s_shutdownd.reboot.lock import RebootLock
from k3s_shutdownd.shutdown.recorder import Observer
from k3s_shutdownd.shutdown.run import run_shutdown
from k3s_shutdownd.store.paths import Paths
from tests.unit.control_plane import ControlPlane, endpoint_of, merge
from tests.unit.fakes import FakeLogind, FakeReports, as_server, machine_of
from tests.unit.simulation import SimulatedNode

BOOT_TAKES = 20


@dataclass
class Workload:
    name: str
    replicas: int
    kind: str | None = "Deployment"
    surge: bool = True
    min_available: int | None = None
    """Of its disruption budget, if it has one."""
    starts_in: float = 2
    pinned_to: str | None = None
    has_service: bool = True
    options: dict = field(default_factory=dict)
    """Those of `SimulatedNode.add_pod`."""


class SimulatedCluster:
    """The first of the nodes is its only server."""

    def __init__(self, directory, *names, config=None):
        self.config = config or Config()
        self.workloads: dict[str, Workload] = {}
        self.fewest_serving: dict[str, int] = {}
        """By workload, since the last `count_afresh`."""
        self.most_down = 0
        self.is_cut_off = self._is_reconciling = False
        self._numbers = itertools.count()
        self.members: dict[str, Member] = {}
        for name in names:
            self.members[name] = Member(self, name, directory / name)
        self.server = self.members[names[0]]

    def __getitem__(self, name):
        return self.members[name]

    @property
    def is_up(self):
        return self.server.k3s.code is None and not self.is_cut_off

    @property
    def pods(self):
        return [pod for member in self.members.values() for pod in member.objects.values()]

    def pods_of(self, workload):
        return [pod for pod in self.pods if pod.workload_name == workload]

    def deploy(self, name, *nodes, **settings):
        """With one pod on each of the nodes. Returns their uids."""
        workload = self.workloads[name] = Workload(name, 0, **settings)
        uids = [self._create(workload, self.members[node]) for node in nodes]
        workload.replicas = len(nodes)
        return uids

    async def start(self):
        """Returns once the daemons have settled and the pods are ready."""
        for member in self.members.values():
            member.start_daemon()
        await asyncio.sleep(1 + max((each.starts_in for each in self.workloads.values()), default=0))
        self.count_afresh()

    def count_afresh(self):
        self.fewest_serving = {}
        self.look()

    def cut_off_api(self, seconds):
        def set_to(is_cut_off):
            self.is_cut_off = is_cut_off
            self.announce()

        set_to(True)
        asyncio.get_running_loop().call_later(seconds, set_to, False)

    def announce(self):
        for member in self.members.values():
            member.changed.set()
            member.changed = asyncio.Event()
        if self.is_up and not self._is_reconciling:
            self._is_reconciling = True
            asyncio.get_running_loop().call_soon(self._reconcile)

    def look(self):
        """Goes by the programs, and not by what the API says of them."""
        serving = Counter(pod.workload_name for pod in self.pods if self.members[pod.node].passes_its_probe(pod.uid))
        for name in self.workloads:
            self.fewest_serving[name] = min(serving[name], self.fewest_serving.get(name, serving[name]))
        self.most_down = max(self.most_down, sum(member.k3s.code is not None for member in self.members.values()))

    def _reconcile(self):
        self._is_reconciling = False
        for workload in (each for each in self.workloads.values() if each.kind in ("Deployment", "StatefulSet")):
            owned = [pod for pod in self.pods_of(workload.name) if not pod.is_orphan]
            # A StatefulSet waits until the old pod has gone.
            active = [pod for pod in owned if workload.kind == "StatefulSet" or not pod.terminating]
            fitting = [each for each in self.members.values() if workload.pinned_to in (None, each.object.name)]
            fitting = [each for each in fitting if each.object.ready and not each.object.cordoned]
            if len(active) < workload.replicas and fitting:
                self._create(workload, min(fitting, key=lambda member: len(member.objects)))
            elif len(active) > workload.replicas and not any(pod.terminating for pod in active):
                surplus = min(active, key=lambda pod: pod.ready)
                self.members[surplus.node].delete(surplus.uid, surplus.grace)

    def _create(self, workload, member):
        uid, is_deployment = f"{workload.name}-{next(self._numbers)}", workload.kind == "Deployment"
        options = {"ready": False, "owner": {"uid": workload.name}, "address": "192.0.2.10", **workload.options}
        labels = {"app": workload.name, **options.pop("labels", {})}
        if workload.pinned_to:
            options["affinities"] = [Affinity(((Requirement(None, "In", (workload.pinned_to,)),),))]
        member.add_pod(
            uid,
            "ReplicaSet" if is_deployment else workload.kind,
            labels=labels | ({TEMPLATE_HASH_LABEL: "hash"} if is_deployment else {}),
            workload_name=workload.name,
            name_prefix=f"{workload.name}-",
            created=now(),
            **options,
        )
        member.start_serving(uid)
        self.announce()
        return uid


class _ControlPlane(ControlPlane):
    """One member's way to the cluster."""

    def __init__(self, member, cluster):
        self._cluster = cluster
        super().__init__(member)

    is_up = property(lambda self: self._cluster.is_up, lambda *_: None)
    pods = property(lambda self: self._cluster.pods)

    def _deployments(self):
        return {
            f"default/{name}": Deployment("default", name, name, Rollout(each.surge, each.replicas > 1))
            for name, each in self._cluster.workloads.items()
            if each.kind == "Deployment"
        }

    deployments = property(_deployments, lambda *_: None)

    def ask_budget(self, pod):
        pod, needed = self._sim.objects[pod.uid], self._cluster.workloads[pod.workload_name].min_available
        healthy = sum(each.ready and not each.terminating for each in self._cluster.pods_of(pod.workload_name))
        if needed is not None and not pod.terminating and healthy - pod.ready < needed:
            message = f"the budget needs {needed} healthy pods and has {healthy}"
            raise DisruptionBudgetError(message, permanent=False, pods_short=needed - healthy + 1)

    def budgets(self):
        for name, workload in self._cluster.workloads.items():
            if workload.min_available:
                healthy = sum(pod.is_serving for pod in self._cluster.pods_of(name))
                selector = (Requirement("app", "In", (name,)),)
                yield Budget("default", name, selector, max(0, healthy - workload.min_available))

    def services(self):
        def endpoints(name):
            return [endpoint_of(pod) for pod in self._cluster.pods_of(name) if not pod.terminating]

        names = [name for name, each in self._cluster.workloads.items() if each.has_service]
        return [Service("default", name, {"app": name}, endpoints=endpoints(name)) for name in names]

    def replace(self, pod):
        """The cluster reconciles at every change."""

    def replacements(self, pod):
        owned = [each for each in self._cluster.pods_of(pod.workload_name) if not (each.is_orphan or each.terminating)]
        here = [each for each in owned if each.node == pod.node]
        elsewhere = [each for each in owned if each.node != pod.node]
        ready, wanted = sum(each.ready for each in elsewhere), self._cluster.workloads[pod.workload_name].replicas
        return Replacements(ready, len(elsewhere) - ready, None, wanted, sum(each.ready for each in here))

    def patch_pod(self, pod, patch):
        member, metadata = self._cluster[pod.node], patch["metadata"]
        before = member.objects[pod.uid]
        replaced_by = int(metadata["annotations"][REPLACED_BY_ANNOTATION] or 1)
        member.update_pod(pod.uid, labels=merge(before.labels, metadata["labels"]), replaced_by=replaced_by)
        if member.objects[pod.uid].is_orphan != before.is_orphan:
            member.note("given back" if before.is_orphan else "orphaned", pod.uid)


class _Supervisor(Supervisor):
    async def look_for_k3s(self):
        """It is handed the simulated machine instead."""


class Member(SimulatedNode):
    """Its history counts from the last `start`."""

    def __init__(self, cluster, name, directory):
        self._cluster, self._serving_from, self._daemon = cluster, {}, []
        super().__init__()
        self.object = Node(name, ready=True, boot_id="boot 0", is_server=not cluster.members)
        self.control_plane = _ControlPlane(self, cluster)
        self.paths = Paths(directory / "config.yaml", directory / "run", directory / "state")
        self.paths.runtime.mkdir(parents=True)
        self.boots, self.reports, self.is_off = 0, FakeReports(), asyncio.Event()
        self.inhibitors, self.waits = [], []

    other_nodes = property(
        lambda self: [each.object for each in self._cluster.members.values() if each is not self], lambda *_: None
    )

    @property
    def last_report(self):
        return list(self.reports.saved.values())[-1]

    def start_daemon(self, limit=150):
        machine = replace(machine_of(self, self.paths), reports=self.reports)
        self.machine = as_server(self, machine) if self.object.is_server else machine
        state = State(self.paths, Notifier())
        state.config, self.logind = self._cluster.config, FakeLogind(self, limit)
        self.status, self._supervisor = state.status, _Supervisor(state)
        self._supervisor.attend(self.machine)
        inhibitor = Inhibitor(state, self._supervisor, self.logind, self.machine.systemd)
        self._daemon = [asyncio.ensure_future(inhibitor.run())]
        if not self.triggered:
            self.start()

    async def power_off(self):
        """Through logind. Returns the report."""
        self.triggered, self.history = now(), []
        return await self._go_down()

    async def _go_down(self):
        self.logind.announce(preparing=True)
        while self.logind.holds_lock:  # noqa: ASYNC110
            await asyncio.sleep(0.25)
        await self.cut_power()
        return self.last_report

    async def cut_power(self):
        for task in self._daemon:
            task.cancel()
        await self._supervisor.close()
        for program in list(self.programs.values()):
            self.end(program)
        self.is_off.set()

    def boot(self):
        shutil.rmtree(self.paths.runtime)
        self.paths.runtime.mkdir()
        self.boots += 1
        self.is_off.clear()
        self.start_k3s("k3s")
        self.update_node(boot_id=f"boot {self.boots}", ready=True)
        self.start_daemon()

    def start_k3s(self, unit):
        """Its kubelet starts the containers that have stopped, and stops the pods that are terminating."""
        self.note("start", unit)
        self.k3s = self.spawn("k3s")
        self.containerd = self.spawn("containerd", parent=self.k3s.process.pid)
        self._kubelet.append(asyncio.ensure_future(self._report_ready()))
        for pod in list(self.objects.values()):
            old = self.programs[f"{pod.uid}/main"]
            if pod.terminating:
                self._kubelet.append(asyncio.ensure_future(self._terminate(pod.uid, pod.grace)))
            elif old.code is not None:
                shim = self.spawn(f"shim of {pod.uid}").process
                new = self.spawn(old.process.name, shim.pid, owners=old.process.owners)
                new.exits_after, new.hook_takes = old.exits_after, old.hook_takes
                self.update_pod(pod.uid, ready=False)
                self.start_serving(pod.uid)

    def reboot(self):
        async def off_and_on():
            await self._go_down()
            await asyncio.sleep(BOOT_TAKES)
            self.boot()

        self.note("reboot")
        self._rebooting = asyncio.ensure_future(off_and_on())

    async def run_reboot(self, timeout=3600, drain_timeout=900, is_required=lambda: True):
        """As `k3s-shutdownd reboot` does, but for the checks of the host. `interruption` cancels it."""
        machine, view, waiter = self.machine, self.machine.live_view(), self.spawn("reboot")
        config, self.interruption = self._cluster.config, asyncio.Future()

        async def examine(loaded):
            return (await dry_run_shutdown(machine.fact_finder, view, config)).findings

        def drain(request, mode):
            self.triggered, self.history = now(), []
            return run_shutdown(request, machine, config, view, Observer(), mode)

        request = RebootRequest(machine.boot_id, waiter.process.pid, waiter.process.started)
        lock = RebootLock(self.object.name, request, machine.api, machine.proxy, view)
        questions = lambda: asyncio.sleep(0, Loaded(config, {})), examine, lambda: asyncio.sleep(0, self.inhibitors)
        gates = Gates(self.paths, view, machine.systemd, machine.hooks, *questions, is_required)
        try:
            reboot = Reboot(gates, lock, drain, machine.recovery, self.waits.append, drain_timeout)
            await reboot.run(now() + timeout, self.interruption)
        finally:
            view.stop()
            self.end(waiter, 0)

    def start_serving(self, uid):
        async def get_ready():
            await asyncio.sleep(self._cluster.workloads[self.objects[uid].workload_name].starts_in)
            self._serving_from[uid] = program
            while not self._cluster.is_up:
                await self.changed.wait()
            self.update_pod(uid, ready=self.passes_its_probe(uid))

        program = self.programs[f"{uid}/main"]
        self._kubelet.append(asyncio.ensure_future(get_ready()))

    def stop_serving(self, uid):
        del self._serving_from[uid]
        self.update_pod(uid, ready=False)

    def passes_its_probe(self, uid):
        return uid in self._serving_from and self._serving_from[uid].code is None

    def signal(self, name, what="signal"):
        self._serving_from.pop(name.removesuffix("/main"), None)
        super().signal(name, what)

    def note(self, what, subject=""):
        super().note(what, subject)
        self._cluster.look()

    def end(self, program, code=137):
        is_k3s = program is self.k3s and program.code is None
        super().end(program, code)
        if is_k3s:
            self._announce()

    def _announce(self):
        self._cluster.announce()
