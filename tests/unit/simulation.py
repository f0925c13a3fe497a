"""A node in virtual time: its containers, its kubelet and its API objects, with a history of what happened to them."""

import asyncio
import itertools
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from k3s_shutdownd.core.mounts import Mount
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.placement import ClaimedVolume
from k3s_shutdownd.core.pods import Container, Pod
from k3s_shutdownd.core.processes import Process, Socket
from k3s_shutdownd.core.report import Topic
from k3s_shutdownd.core.services import Service
from k3s_shutdownd.host.waiting import now, within
from tests.unit.control_plane import ControlPlane

KUBELET_ROOT = "/simulated/kubelet"
NEVER = math.inf
TICKS = 100
LONGHORN = {"longhorn.io/component": "instance-manager"}
SPARE_NODE = Node("spare", ready=True)


def outcomes(report, topic=Topic.POD):
    return {entry.subject.removeprefix("default/"): entry.outcome for entry in report.about(topic)}


@dataclass
class Program:
    """A process, and how it takes to being stopped."""

    process: Process
    exits_after: float = 0.1
    hook_takes: float = 0
    niceness: int = 0
    stuck_in: str | None = None
    """A mount whose freezing keeps even KILL from it."""
    is_doomed: bool = False
    code: int | None = None
    gone: asyncio.Event = field(default_factory=asyncio.Event)


class SimulatedNode:
    """An agent. A container's id and its process's name are both `pod/container`, and a pod's uid is its name."""

    def __init__(self) -> None:
        self.history: list[tuple[float, str, str]] = []
        self.object = Node("edge", ready=True, boot_id="boot")
        self.other_nodes = [SPARE_NODE]
        self.api_servers: list[str] = []
        """What the API says when it is asked for them."""
        self.services: list[Service] = []
        self.webhooks: dict[str, bool] = {}
        self.control_plane = ControlPlane(self)
        self.sockets: dict[str, list[Socket]] = defaultdict(list)
        self.objects: dict[str, Pod] = {}
        self.sandboxes: dict[str, Pod] = {}
        self.programs: dict[str, Program] = {}
        self.mounts = [Mount(1, 0, "8:1", "/", "/", "ext4")]
        self.claims: dict[str, ClaimedVolume] = {}
        self.volumes_with_files: set[tuple[str, str]] = set()
        self.budgets: dict[str, float] = {}
        """For how long after the trigger a pod's disruption budget refuses."""
        self.runtime_lags = False
        """Whether it goes on listing containers that have exited."""
        self.kernel_tells_exit_codes = self.run_is_full = False
        self.disposable: set[str] = set()
        """The sandboxes that a power-off needn't tear down."""
        self.addresses: dict[str, str] = {}
        self.api_shakes_hands = False
        """Whether it shows signs of life while its requests fail."""
        self.csi_volumes: set[str] = set()
        """The pods whose volume a driver has staged."""
        self.csi_driver = "driver"
        self.unstaging_takes = 1.0
        self.holders: dict[str, list[Program]] = {}
        """By mount. It is busy while one of them lives."""
        self.starting: dict[str, asyncio.Event] = {}
        """kubelet stops a pod only once it has finished starting it."""
        self.kubelet_lag = 0.0
        self.open_requests: set[tuple[str, int]] = set()
        """Of kubelet's httpGet hooks."""
        self.frozen: set[str] = set()
        self.serverless: set[str] = set()
        """Mounts that leave the table when unmounted, though the call never returns, as with a dead NFS server."""
        self.events: list[tuple[str, str]] = []
        self.hook_environments: list[Any] = []
        self.closed_gates: set[str] = set()
        self.faults: dict[str, Callable[[], Awaitable[None]]] = {}
        """Awaited before each call to an adapter (`api`) or to one of its methods (`api.evict`)."""
        self.changed = asyncio.Event()
        self.triggered = 0.0
        self._numbers = itertools.count(100)
        self._kubelet: list[asyncio.Future[None]] = []
        self.k3s = self.spawn("k3s")
        self.containerd = self.spawn("containerd", parent=self.k3s.process.pid)

    @property
    def nodes(self) -> list[Node]:
        return [self.object, *self.other_nodes]

    def add_pod(
        self,
        name: str,
        controller: str | None = "ReplicaSet",
        *,
        exits_after: float = 1,
        hook_takes: float | None = None,
        volume: bool = False,
        csi: bool = False,
        hook: dict[str, Any] | None = None,
        **fields: Any,
    ) -> None:
        names = [*fields.get("sidecars", ()), "main"]
        hook = None if hook_takes is None else hook or {"exec": {"command": ["hook"]}}
        containers = [Container(f"{name}/{each}", each, f"sandbox of {name}", hook) for each in names]
        fields = {
            "container_names": names,
            "reported": [c.id for c in containers],
            "has_external_volumes": csi,
            "node": self.object.name,
            "ready": True,
            "has_probe": True,
            **fields,
        }
        pod = self.objects[name] = Pod(name, "default", name, name, controller=controller, **fields)
        self.sandboxes[name] = replace(pod, containers=containers, sandboxes=[f"sandbox of {name}"])
        shim = self.spawn(f"shim of {name}").process
        for container in containers:
            program = self.spawn(container.id, shim.pid, owners=(name, container.id))
            program.exits_after, program.hook_takes = exits_after, hook_takes or 0
        if csi:
            self.csi_volumes.add(name)
            self.object = replace(self.object, volumes_in_use=frozenset(self.csi_volumes))
        if volume or csi:
            number = next(self._numbers)
            self.mounts.append(Mount(number, 1, f"9:{number}", "/", self.volume_of(name), "ext4"))

    def add_starting_pod(self, name: str, runs_after: float, post_start_takes: float = 0, **options: Any) -> None:
        """Call it as the shutdown begins."""
        self.add_pod(name, reported=[], **options)
        whole, program = self.sandboxes[name], self.programs.pop(f"{name}/main")
        self.sandboxes[name], self.starting[name] = replace(whole, containers=[]), asyncio.Event()

        async def start() -> None:
            await asyncio.sleep(runs_after)
            program.process = replace(program.process, started=round(now() * TICKS))
            self.sandboxes[name], self.programs[f"{name}/main"] = whole, program
            self.note("started", f"{name}/main")
            await within(post_start_takes, program.gone.wait())
            self._report_containers(name)
            self.starting[name].set()

        self._kubelet.append(asyncio.ensure_future(start()))

    def connect(self, client: str, server: str, *, through_a_service: bool = True) -> None:
        source, own_address = ("192.0.2.1", next(self._numbers)), ("192.0.2.2", 80)
        dialled = ("198.51.100.1", 80) if through_a_service else own_address
        self.sockets[client].append(Socket(source, dialled, was_accepted=False))
        self.sockets[server].append(Socket(own_address, source, was_accepted=True))

    def restart(self, pod: str) -> None:
        """Its one container crashes, and comes back as `pod/again`."""
        (old,) = self.sandboxes[pod].containers
        self.end(self.programs[old.id], 1)
        self.sandboxes[pod] = replace(self.sandboxes[pod], containers=[replace(old, id=f"{pod}/again")])
        self.spawn(f"{pod}/again", owners=(pod, f"{pod}/again")).exits_after = self.programs[old.id].exits_after
        self._report_containers(pod)

    def volume_of(self, pod: str) -> str:
        return f"{KUBELET_ROOT}/pods/{pod}/volumes/kubernetes.io~csi/data"

    def spawn(self, name: str, parent: int = 1, owners: Sequence[str] = ()) -> Program:
        started = round(now() * TICKS) if self.triggered else 0
        self.programs[name] = Program(Process(next(self._numbers), started, name, parent, frozenset(owners)))
        return self.programs[name]

    def start(self) -> None:
        self.triggered = now()
        self._kubelet.append(asyncio.ensure_future(self._report_ready()))

    def start_k3s(self, unit: str) -> None:
        self.note("start", unit)

    def reboot(self) -> None:
        self.note("reboot")

    @property
    def elapsed(self) -> float:
        return now() - self.triggered

    def note(self, what: str, subject: str = "") -> None:
        self.history.append((self.elapsed, what, subject))

    def times(self, what: str, subject: str | None = None) -> list[float]:
        return [at for at, kind, whom in self.history if kind == what and subject in (None, whom)]

    def when(self, what: str, subject: str | None = None) -> float:
        """The time of something that must have happened exactly once."""
        times = self.times(what, subject)
        assert len(times) == 1, (what, subject, self.history)
        return times[0]

    def order(self, *events: tuple[str, str]) -> list[tuple[str, str]]:
        return [(what, subject) for _, what, subject in self.history if (what, subject) in events]

    def story(self, pod: str) -> list[str]:
        """What its main container went through, at kubelet's hands or ours."""
        return [what.removeprefix("kubelet's ") for _, what, whom in self.history if whom == f"{pod}/main"]

    def signal(self, name: str, what: str = "signal") -> None:
        program = self.programs[name]
        if program.code is None:
            self.note(what, name)
            if program.exits_after != NEVER:
                asyncio.get_running_loop().call_later(program.exits_after, self.end, program, 0)

    def kill(self, program: Program) -> None:
        """It takes a moment, and a process that waits for a frozen mount dies only when that is aborted."""
        program.is_doomed = True
        if program.stuck_in not in self.frozen:
            asyncio.get_running_loop().call_later(0.002, self.end, program)

    def abort(self, path: str) -> None:
        self.frozen.discard(path)
        for program in [each for each in self.programs.values() if each.is_doomed]:
            self.kill(program)

    def end(self, program: Program, code: int = 137) -> None:
        if program.code is None:
            program.code = code
            program.gone.set()
            if not program.process.name.startswith(("shim of ", "hook in ")):
                self.note("killed" if code else "exited", program.process.name)
            if hook := self.programs.get(f"hook in {program.process.name}"):
                self.end(hook, 0)
            if program is self.k3s:
                self.end(self.containerd, 0)
                for task in self._kubelet:
                    task.cancel()

    def update_node(self, **fields: Any) -> None:
        self.object = replace(self.object, **fields)
        self._announce()

    def update_pod(self, uid: str, **fields: Any) -> None:
        if uid in self.objects:
            self.objects[uid] = replace(self.objects[uid], version=str(next(self._numbers)), **fields)
            self._announce()

    def delete(self, uid: str, grace: int) -> None:
        if grace == 0:
            pod = self.objects.pop(uid, None)
            if pod and (pod.controller == "StatefulSet" or not (pod.terminating or pod.is_orphan)):
                self.control_plane.replace(pod)
        elif uid in self.objects and not self.objects[uid].terminating:
            self.objects[uid] = replace(self.objects[uid], terminating=True, grace=grace)
            if not (self.objects[uid].is_orphan or self.objects[uid].controller == "StatefulSet"):
                self.control_plane.replace(self.objects[uid])
            if self.k3s.code is None:
                self._kubelet.append(asyncio.ensure_future(self._terminate(uid, grace)))
        self._announce()

    async def _terminate(self, uid: str, grace: int) -> None:
        async def stop(container: Container) -> None:
            program, end = self.programs[container.id], now() + grace
            if container.pre_stop and program.code is None:
                self.note("kubelet's hook", container.id)
                seconds, loop = min(program.hook_takes, grace), asyncio.get_running_loop()
                if "exec" in container.pre_stop:
                    hook = self.spawn(f"hook in {container.id}", program.process.parent, (uid, container.id))
                    loop.call_later(program.hook_takes if program.hook_takes < grace else 9999, self.end, hook, 0)
                elif request := container.pre_stop.get("httpGet"):
                    self.open_requests.add(peer := (self.sandboxes[uid].address, request["port"]))
                    loop.call_later(seconds, self.open_requests.discard, peer)
                await asyncio.sleep(seconds)
            pod = self.sandboxes[uid]
            for name in pod.stopping_before(container.name):
                await within(end - now(), self.programs[f"{uid}/{name}"].gone.wait())
            self.signal(container.id, "kubelet's signal")
            await within(max(2, end - now()), program.gone.wait())
            self.kill(program)

        await asyncio.sleep(self.kubelet_lag)
        if uid in self.starting:
            await self.starting[uid].wait()
        await asyncio.gather(*map(stop, self.sandboxes[uid].containers))
        await asyncio.sleep(self.unstaging_takes if uid in self.csi_volumes else 4)
        self.mounts = [mount for mount in self.mounts if mount.path != self.volume_of(uid)]
        if uid in self.csi_volumes:
            self.csi_volumes.remove(uid)
            self.note("unstaged", uid)
        self.delete(uid, 0)

    def _report_containers(self, uid: str) -> None:
        if uid in self.objects:
            self.objects[uid] = replace(self.objects[uid], reported=[c.id for c in self.sandboxes[uid].containers])
            self._announce()

    def passes_its_probe(self, uid: str) -> bool:
        return True

    async def _report_ready(self) -> None:
        while True:
            await asyncio.sleep(10)
            self.note("ready")
            for uid in [uid for uid, pod in self.objects.items() if not pod.ready and self.passes_its_probe(uid)]:
                self.note("ready again", uid)
                self.update_pod(uid, ready=True)
            self.update_node(ready=True, volumes_in_use=frozenset(self.csi_volumes))

    def _announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()
