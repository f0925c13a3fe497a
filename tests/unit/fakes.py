"""A Machine whose adapters act on a simulated node. They start no thread and no process."""

import asyncio
import errno
import inspect
import math
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.errors import ApiUnavailableError, CriError, HookError, MountError, PodChangedError
from k3s_shutdownd.core.installation import Installation
from k3s_shutdownd.core.messages import Budget, Offer
from k3s_shutdownd.core.mounts import Mount
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.placement import ClaimedVolume
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.processes import Process, Socket
from k3s_shutdownd.core.report import Report, Trigger
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.core.services import Service, Slice, Webhooks
from k3s_shutdownd.core.workloads import Deployment, Replacements
from k3s_shutdownd.host.systemd import UnitState
from k3s_shutdownd.host.waiting import first_of, now, within
from k3s_shutdownd.node.dry_run import DryRun, dry_run_shutdown
from k3s_shutdownd.node.machine import Machine
from k3s_shutdownd.reboot.drain import StrictDrain
from k3s_shutdownd.runtime.volumes import CsiMount, Volume
from k3s_shutdownd.shutdown.recorder import Observer
from k3s_shutdownd.shutdown.run import Request, run_shutdown, usual
from k3s_shutdownd.shutdown.traffic.hand_overs import replacements_listen
from k3s_shutdownd.shutdown.traffic.orphans import OrphanController
from k3s_shutdownd.store.paths import Paths
from tests.unit.simulation import KUBELET_ROOT, SPARE_NODE, TICKS, SimulatedNode


async def hang() -> None:
    await asyncio.Event().wait()


def fail(error: Exception) -> Callable[[], Awaitable[None]]:
    async def raise_it() -> None:
        raise error

    return raise_it


@dataclass
class _Adapter:
    sim: SimulatedNode


class _Client(_Adapter):
    async def close(self) -> None: ...

    async def _follow(self, items: Callable[[], Any]) -> AsyncIterator[Any]:
        while True:
            for adapter in dict.fromkeys(["api", type(self).__name__[1:].lower()]):
                await _interfere(self.sim, adapter, "follow")
            changed = self.sim.changed
            yield items()
            await changed.wait()


class _Api(_Client):
    servers: Sequence[str] = ()

    @property
    def heard_at(self) -> float:
        return now() if self.sim.api_shakes_hands else -math.inf

    @property
    def wall_clock(self) -> float:
        return now()

    def other_servers(self) -> list[str]:
        return []

    async def node(self) -> Node:
        return self.sim.object

    async def patch_node(self, patch: Json) -> None:
        self.sim.note("patch")
        self.sim.control_plane.patch_node(patch)

    async def set_not_ready(self) -> None:
        self.sim.note("not ready")
        self.sim.update_node(ready=False)

    async def touch_node(self) -> None:
        self.sim.note("touch")

    def follow_node(self) -> AsyncIterator[dict[str, Node]]:
        return self._follow(lambda: {"": self.sim.object})

    async def pods(self) -> list[Pod]:
        return list(self.sim.objects.values())

    def follow_pods(self) -> AsyncIterator[dict[str, Pod]]:
        return self._follow(lambda: dict(self.sim.objects))

    async def claimed_volume(self, claim: str) -> ClaimedVolume:
        return self.sim.claims.get(claim, ClaimedVolume())

    async def renew_lease(self) -> None:
        self.sim.note("lease")

    async def evict(self, pod: Pod, grace: int, *, dry_run: bool = False, version: str = "") -> None:
        if pod.uid not in self.sim.objects:
            return
        self.sim.control_plane.ask_budget(pod)
        if version and version != self.sim.objects[pod.uid].version:
            raise PodChangedError("another version")
        if not dry_run:
            self.sim.note("evict", pod.uid)
            self.sim.delete(pod.uid, grace)

    async def delete(self, pod: Pod, grace: int) -> None:
        self.sim.note("delete" if grace else "drop", pod.uid)
        self.sim.delete(pod.uid, grace)

    async def mark_disrupted(self, pod: Pod) -> None:
        self.sim.note("disrupted", pod.uid)

    async def mark_unready(self, pod: Pod) -> None:
        self.sim.note("unready", pod.uid)
        self.sim.update_pod(pod.uid, ready=False)

    async def mark_failed(self, pod: Pod) -> None: ...

    async def post_event(self, reason: str, message: str, *, warning: bool = False) -> None:
        self.sim.events.append((reason, message))


class _Admin(_Client):
    async def webhooks(self) -> Webhooks:
        return self.sim.webhooks

    def follow_webhooks(self, kind: str) -> AsyncIterator[dict[str, Webhooks]]:
        return self._follow(lambda: {kind: self.sim.webhooks})

    async def leads_controllers(self) -> bool:
        return self.sim.control_plane.is_led_here

    def follow_requests(self) -> AsyncIterator[dict[str, Node]]:
        return self._follow(lambda: {node.name: node for node in self.sim.nodes if node.request})

    def follow_orphans(self, label: str) -> AsyncIterator[dict[str, Pod]]:
        return self._follow(lambda: {pod.uid: pod for pod in self.sim.control_plane.pods if label in pod.labels})

    async def node(self, name: str) -> Node | None:
        return next((node for node in self.sim.nodes if node.name == name), None)

    async def pods_on(self, node: str) -> list[Pod]:
        return [pod for pod in self.sim.control_plane.pods if pod.node == node]

    async def claimed_volume(self, claim: str) -> ClaimedVolume:
        return self.sim.claims.get(claim, ClaimedVolume())

    async def deployments(self, namespace: str) -> list[Deployment]:
        return list(self.sim.control_plane.deployments.values())

    def follow_deployments(self) -> AsyncIterator[dict[str, Deployment]]:
        return self._follow(lambda: self.sim.control_plane.deployments)

    def follow_budgets(self) -> AsyncIterator[dict[str, Budget | None]]:
        return self._follow(lambda: {each.name: each for each in self.sim.control_plane.budgets()})

    async def deployment_of(self, pod: Pod) -> Deployment | None:
        return self.sim.control_plane.deployments.get(pod.workload)

    async def replacements(self, pod: Pod) -> Replacements:
        return self.sim.control_plane.replacements(pod)

    async def is_last_try(self, pod: Pod) -> bool:
        return pod.uid in self.sim.control_plane.last_tries

    async def patch_pod(self, pod: Pod, patch: Json) -> None:
        self.sim.control_plane.patch_pod(pod, patch)


class _Proxy(_Client):
    async def nodes(self) -> list[Node]:
        return self.sim.nodes

    async def api_servers(self, known: Sequence[str]) -> list[str]:
        return self.sim.api_servers or list(known)

    async def services(self, pods: Sequence[Pod]) -> list[Service]:
        return self.sim.control_plane.services()

    async def slices(self, services: Sequence[Service]) -> list[Slice]:
        return [Slice(str(each), each.endpoints) for each in self.sim.control_plane.services()]

    async def pods_in(self, namespace: str) -> list[Pod]:
        return self.sim.control_plane.pods

    def follow_reboot_lock(self) -> AsyncIterator[dict[str, Node]]:
        return self._follow(lambda: {node.name: node for node in self.sim.nodes if node.holds_reboot_lock})

    def follow_nodes(self) -> AsyncIterator[dict[str, Node]]:
        return self._follow(lambda: {node.name: node for node in self.sim.nodes})

    def follow_cluster_shutdown(self) -> AsyncIterator[dict[str, Node]]:
        return self._follow(lambda: {node.name: node for node in self.sim.other_nodes if node.cluster_shutdown})

    def follow_slices(self, services: Sequence[Service]) -> AsyncIterator[dict[str, Slice]]:
        return self._follow(lambda: {str(s): Slice(str(s), s.endpoints) for s in self.sim.control_plane.services()})


class _Csi(_Adapter):
    async def drivers(self) -> dict[str, Path]:
        return {self.sim.csi_driver: Path("/simulated/csi.sock")}

    async def release(self, socket: Path, mount: CsiMount) -> None:
        self.sim.note("unpublish" if mount.pod else "unstage", mount.handle)
        self.sim.mounts = [each for each in self.sim.mounts if each.path != mount.path]


class _Cri(_Adapter):
    async def ping(self) -> None:
        if self.sim.containerd.code is not None:
            raise CriError("nothing listens")

    async def ping_shim(self, container: str) -> None:
        await self.ping()

    async def pods(self, known: Collection[str]) -> list[Pod]:
        await self.ping()
        if self.sim.runtime_lags:
            return list(self.sim.sandboxes.values())
        return [
            replace(pod, containers=[c for c in pod.containers if self.sim.programs[c.id].code is None])
            for pod in self.sim.sandboxes.values()
        ]

    async def execute(self, container: str, command: Sequence[str], timeout: float) -> int:
        await self.ping()
        self.sim.note("hook", container)
        await within(self.sim.programs[container].hook_takes, hang())
        return 0

    async def stop_container(self, container: str, grace: int) -> None:
        await self.ping()
        program = self.sim.programs[container]
        if grace:
            self.sim.signal(container)
        await first_of(program.gone.wait(), self.sim.containerd.gone.wait(), timeout=grace)
        await self.ping()
        self.sim.kill(program)
        await program.gone.wait()

    def close(self) -> None: ...

    async def exit_code(self, container: str) -> int | None:
        await self.ping()
        await self.sim.programs[container].gone.wait()
        return self.sim.programs[container].code

    async def remove_container(self, container: str) -> None:
        await self.ping()
        self.sim.note("removed", container)

    async def stop_sandbox(self, sandbox: str) -> None:
        await self.ping()
        self.sim.note("teardown", sandbox)
        for container in self.sim.sandboxes[sandbox.removeprefix("sandbox of ")].containers:
            self.sim.kill(self.sim.programs[container.id])
        await asyncio.sleep(0.01)

    async def pinned_images(self) -> frozenset[str]:
        return frozenset()

    async def sandbox_address(self, sandbox: str) -> str:
        await self.ping()
        return self.sim.addresses.get(sandbox, "")

    async def disposable_sandboxes(self, under_runc: Collection[str]) -> set[str]:
        await self.ping()
        return self.sim.disposable


class _Containerd(_Adapter):
    async def start(self) -> Process:
        self.sim.containerd = self.sim.spawn("containerd")
        return self.sim.containerd.process

    async def has_bundles(self) -> bool:
        return bool(self.sim.sandboxes)

    def has_room(self) -> bool:
        return not self.sim.run_is_full

    async def pods_on_file(self) -> list[Pod]:
        return [
            replace(pod, containers=[replace(container, pre_stop=None) for container in pod.containers])
            for pod in self.sim.sandboxes.values()
        ]


class _Hooks(_Adapter):
    async def http_get(self, url: str, headers: Sequence[tuple[str, str]]) -> None:
        self.sim.note("GET", url)

    async def run(self, argv: Sequence[str], environment: Mapping[str, str]) -> None:
        """The command is a name and a number of seconds."""
        self.sim.note("operator's hook", argv[0])
        self.sim.hook_environments.append(environment)
        await asyncio.sleep(float(argv[1]))

    async def ask(self, argv: Sequence[str], environment: Mapping[str, str]) -> None:
        await self.run(argv, environment)
        if argv[0] in self.sim.closed_gates:
            raise HookError("exited with 1: not now")


class _Mounts(_Adapter):
    def table(self) -> list[Mount]:
        return list(self.sim.mounts)

    def are_the_hosts(self) -> bool:
        return True

    async def prepare(self) -> None: ...

    async def perform(self, action: str, path: str) -> None:
        if all(mount.path != path for mount in self.sim.mounts):
            raise MountError("not mounted", errno.EINVAL)
        if path in self.sim.frozen and action in ("sync", "unmount"):
            await hang()
        if action in ("unmount", "force") and any(each.code is None for each in self.sim.holders.get(path, ())):
            raise MountError("busy", errno.EBUSY)
        self.sim.note(action, path)
        if action == "force":
            self.sim.abort(path)
        if action not in ("sync", "isolate"):
            self.sim.mounts = [mount for mount in self.sim.mounts if mount.path != path]
            if path in self.sim.serverless:
                await hang()

    def close(self) -> None: ...


class _Processes(_Adapter):
    def find(self, pid: int) -> Process | None:
        return next((p.process for p in self.sim.programs.values() if p.process.pid == pid and p.code is None), None)

    def is_alive(self, process: Process) -> bool:
        return self.find(process.pid) is not None

    def age(self, process: Process) -> float:
        return now() - process.started / TICKS

    def is_connected(self, address: str, port: int) -> bool:
        return (address, port) in self.sim.open_requests

    async def accepts(self, address: str, port: int) -> bool:
        return self.sim.control_plane.accepts(address)

    async def sockets(self, pods: Collection[str], scan: Iterable[Process]) -> dict[str, list[Socket]]:
        return self.sim.sockets

    def runs_runc(self, shim: Process) -> bool:
        return shim.name.startswith("shim of ")

    def set_niceness(self, leader: Process, niceness: int) -> int | None:
        program = self.sim.programs[leader.name]
        self.sim.note(f"nice {niceness}", leader.name)
        before, program.niceness = program.niceness, niceness
        return before

    async def exit_code(self, process: Process) -> int | None:
        program = self.sim.programs[process.name]
        await program.gone.wait()
        return program.code if self.sim.kernel_tells_exit_codes else None

    async def scan(self) -> list[Process]:
        return [program.process for program in self.sim.programs.values() if program.code is None]

    async def shims(self, address: Path, scan: Iterable[Process]) -> list[Process]:
        return [process for process in scan if self.runs_runc(process)]

    async def holders(self, path: str) -> list[Process]:
        return [program.process for program in self.sim.holders.get(path, ()) if program.code is None]

    async def networks_of(self, processes: Iterable[Process]) -> set[str]:
        return set()

    def signal(self, process: Process, number: int) -> None:
        if found := self.find(process.pid):
            if number == signal.SIGKILL:
                self.sim.kill(self.sim.programs[found.name])
            elif number in (signal.SIGSTOP, signal.SIGCONT):
                self.sim.note("paused" if number == signal.SIGSTOP else "resumed", found.name)
            else:
                self.sim.signal(found.name)

    async def exited(self, processes: Iterable[Process]) -> None:
        for process in processes:
            if found := self.find(process.pid):
                await self.sim.programs[found.name].gone.wait()


class _Systemd(_Adapter):
    async def is_stopping(self) -> bool:
        return False

    async def unit_state(self, unit: str) -> UnitState:
        return UnitState("active", self.sim.k3s.process.pid) if self.sim.k3s.code is None else UnitState("inactive", 0)

    async def start(self, unit: str) -> None:
        self.sim.start_k3s(unit)

    async def reboot(self) -> None:
        self.sim.reboot()

    async def notice_unmounts(self, latest: str) -> None:
        self.sim.note("systemd unmounts", latest)

    async def disable(self, unit: str) -> None: ...

    async def spare_children(self, unit: str) -> None:
        self.sim.note("override", unit)

    async def restore_stop_settings(self, unit: str) -> None: ...

    async def reload_logind(self) -> None: ...

    async def stop(self, unit: str) -> None:
        self.sim.signal("k3s", "stop")


class _Volumes(_Adapter):
    async def of_pods(self, uids: Collection[str]) -> list[Volume]:
        return [Volume(uid, ()) for uid in uids if uid in self.sim.csi_volumes]

    async def empty_dirs_without_files(self, pods: Sequence[Pod]) -> frozenset[tuple[str, str]]:
        return frozenset((pod.uid, each.name) for pod in pods for each in pod.volumes) - self.sim.volumes_with_files

    async def csi_mounts(self) -> list[CsiMount]:
        published = [CsiMount(self.sim.csi_driver, uid, self.sim.volume_of(uid), uid) for uid in self.sim.csi_volumes]
        return [*published, *(replace(each, path=f"/staged/{each.pod}", pod=None) for each in published)]

    async def is_set_up(self, volume: Volume) -> bool:
        return volume.name in self.sim.csi_volumes


class FakeLogind:
    """Its limit is capped by a file that ours can't beat."""

    def __init__(self, node: SimulatedNode, limit: float) -> None:
        self.news = asyncio.Event()
        self.holds_lock = self.preparing = False
        self.inhibitor: asyncio.Future[None] | None = None
        self._node, self.limit = node, limit

    def announce(self, *, preparing: bool) -> None:
        self.preparing = preparing
        self.news.set()

    async def take_lock(self) -> None:
        self._node.note("lock")
        self.holds_lock = True

    def release_lock(self) -> None:
        self._node.note("release")
        self.holds_lock = False

    async def preparing_for_shutdown(self) -> bool:
        return self.preparing

    async def shutdown_action(self) -> str:
        await self._node.faults.get("logind", lambda: asyncio.sleep(0))()
        return "reboot"

    async def delay_limit(self) -> float:
        return self.limit

    async def request_delay(self, seconds: float) -> float:
        self.requested = seconds
        return seconds

    async def limiting_file(self) -> str:
        return "zzz.conf"


class FakeReports:
    def __init__(self) -> None:
        self.saved: dict[str, Report] = {}

    def save(self, report: Report) -> None:
        self.saved[report.id] = report

    def find(self, shutdown_id: str) -> Report | None:
        return self.saved.get(shutdown_id)

    def amend(self, shutdown_id: str, change: Callable[[Report], None]) -> None:
        if shutdown_id in self.saved:
            change(self.saved[shutdown_id])


async def _interfere(node: SimulatedNode, adapter: str, method: str) -> None:
    if adapter in ("api", "admin", "proxy") and method != "close" and not node.control_plane.is_up:
        raise ApiUnavailableError("connection refused")
    if fault := node.faults.get(f"{adapter}.{method}") or node.faults.get(adapter):
        await fault()


class _Fallible:
    """Passes each awaited call through the node's faults first."""

    def __init__(self, name: str, adapter: _Adapter) -> None:
        self._name, self._adapter = name, adapter

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "servers":
            self._adapter.servers = value
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._adapter, name)

        async def call(*arguments: Any, **options: Any) -> Any:
            await _interfere(self._adapter.sim, self._name, name)
            return await member(*arguments, **options)

        return call if inspect.iscoroutinefunction(member) else member


def machine_of(node: SimulatedNode, paths: Paths) -> Machine:
    kinds = (_Api, _Proxy, _Cri, _Csi, _Containerd, _Hooks, _Mounts, _Processes, _Systemd, _Volumes)
    adapters = {name: _Fallible(name, kind(node)) for kind in kinds for name in [kind.__name__[1:].lower()]}
    installation = Installation(
        "k3s-agent.service", False, Path("/simulated/k3s"), Path(KUBELET_ROOT), node.object.name
    )
    return Machine(
        installation=installation,
        paths=paths,
        boot_id=node.object.boot_id,
        admin=None,
        reports=FakeReports(),
        has_wireguard=lambda: False,
        **adapters,
    )


def as_server(node: SimulatedNode, machine: Machine) -> Machine:
    installation = replace(machine.installation, is_server=True)
    return replace(machine, installation=installation, admin=_Fallible("admin", _Admin(node)))


def as_only_server(node: SimulatedNode, machine: Machine) -> Machine:
    """It is alone, unless the test has given it other nodes."""
    node.other_nodes = [each for each in node.other_nodes if each is not SPARE_NODE]
    return as_server(node, machine)


def start_server_daemon(node: SimulatedNode) -> "asyncio.Future[None]":
    """On the spare node."""
    orphans = OrphanController(
        _Admin(node), lambda _: True, partial(replacements_listen, _Proxy(node), _Processes(node))
    )

    async def publish() -> None:
        published = None  # Several daemons share the one node, and mustn't answer each other's offers for good.
        while True:
            offer = Offer("", {}, node.control_plane.rollouts, orphans.refusals, orphans.replaced, ())
            if offer != published:
                published = offer
                node.other_nodes[0] = replace(node.other_nodes[0], is_server=True, offer=offer)
                node.update_node()
            orphans.changed.clear()
            await orphans.changed.wait()

    return asyncio.gather(publish(), orphans.run())


def begin_shutdown(
    node: SimulatedNode,
    machine: Machine,
    config: Config | None = None,
    limit: float = math.inf,
    trigger: Trigger = Trigger.LOGIND,
    patience: float = 0,
) -> "asyncio.Task[Report]":
    """As a fresh process would. The node's clock starts at the first call."""
    if not node.triggered:
        node.start()
    request = Request(trigger, "reboot" if patience else "poweroff", now(), limit, patience)
    mode = StrictDrain(math.inf, lambda: asyncio.sleep(0)).then_usual if patience else usual
    return asyncio.ensure_future(
        run_shutdown(request, machine, config or Config(), machine.live_view(), Observer(), mode)
    )


async def dry_run_on(machine: Machine, config: Config | None = None, **options: Any) -> DryRun:
    """As `plan` and `check` do."""
    view = machine.live_view()
    try:
        return await dry_run_shutdown(machine.fact_finder, view, config or Config(), **options)
    finally:
        view.stop()
