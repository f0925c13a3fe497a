"""This module holds the adapters for one node in one place, and opens them for a command."""

import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from k3s_shutdownd.config.files import load_config
from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.errors import K3sNotFoundError
from k3s_shutdownd.core.installation import Installation
from k3s_shutdownd.host.children import Hooks
from k3s_shutdownd.host.journal import use_journal
from k3s_shutdownd.host.mounts import Mounts
from k3s_shutdownd.host.processes import Processes
from k3s_shutdownd.host.procfs import boot_id
from k3s_shutdownd.host.systemd import Systemd
from k3s_shutdownd.host.waiting import in_thread
from k3s_shutdownd.k3s.containerd import Containerd
from k3s_shutdownd.k3s.discovery import api_servers, find_k3s, has_wireguard, locate_k3s
from k3s_shutdownd.kube.admin_api import AdminApi
from k3s_shutdownd.kube.node_api import NodeApi, ProxyApi
from k3s_shutdownd.node import interfaces
from k3s_shutdownd.node.facts import FactFinder
from k3s_shutdownd.node.inventory import PodFinder
from k3s_shutdownd.node.recovery import Recovery
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.runtime.cri import Cri
from k3s_shutdownd.runtime.csi import Csi
from k3s_shutdownd.runtime.volumes import Volumes
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import Reports
from k3s_shutdownd.store.run_files import load_last_seen, save_last_seen


@dataclass
class Machine:
    """Only code that puts the parts together takes this. All other code is given what it uses."""

    installation: Installation
    paths: Paths
    boot_id: str
    api: interfaces.Api
    admin: interfaces.Admin | None
    proxy: interfaces.Proxy | None
    cri: interfaces.Cri
    csi: interfaces.Csi
    containerd: interfaces.Containerd
    hooks: interfaces.Hooks
    mounts: interfaces.Mounts
    processes: interfaces.Processes
    reports: interfaces.Reports
    systemd: interfaces.Systemd
    volumes: interfaces.Volumes
    has_wireguard: Callable[[], bool]

    @classmethod
    def of(cls, installation: Installation, paths: Paths) -> "Machine":
        api = NodeApi(installation, lambda: api_servers(installation))
        return cls(
            installation,
            paths,
            boot_id(),
            api,
            AdminApi(installation.admin_kubeconfig, api.other_servers) if installation.admin_kubeconfig else None,
            ProxyApi(installation.proxy_kubeconfig, api.other_servers) if installation.proxy_kubeconfig else None,
            Cri(installation.cri_socket),
            Csi(installation.kubelet_root),
            Containerd(installation),
            Hooks(),
            Mounts(),
            Processes(),
            Reports(paths),
            Systemd(),
            Volumes(installation.kubelet_root),
            has_wireguard,
        )

    @property
    def pod_finder(self) -> PodFinder:
        return PodFinder(self.cri, self.containerd, self.processes, self.installation.has_embedded_containerd)

    @property
    def fact_finder(self) -> FactFinder:
        clients = self.api, self.admin, self.proxy
        return FactFinder(
            self.installation, self.paths, *clients, self.pod_finder, self.mounts, self.volumes, self.systemd
        )

    @property
    def recovery(self) -> Recovery:
        return Recovery(
            self.installation, self.boot_id, self.paths, self.api, self.systemd, self.processes, self.reports
        )

    def live_view(self) -> LiveView:
        return LiveView(self.installation.node_name, self.api, self.proxy, self.paths)

    def adopt(self, installation: Installation) -> None:
        self.installation, self.containerd = installation, Containerd(installation)

    async def close(self) -> None:
        self.cri.close()
        self.mounts.close()
        for client in (self.api, self.admin, self.proxy):
            if client:
                await client.close()


async def find_installation(paths: Paths, config: Config | None = None) -> Installation:
    config = config or (await in_thread(lambda: load_config(paths))).config
    seen = await locate_k3s(config.k3s, load_last_seen(paths))
    if seen.unit:
        save_last_seen(paths, seen)
    found = await find_k3s(config.k3s.filled_from(seen))
    if config.k3s_unit not in (None, found.unit):
        raise K3sNotFoundError(f"k3sUnit names {config.k3s_unit}, which systemd doesn't have")
    return found


@contextlib.asynccontextmanager
async def this_node(paths: Paths) -> AsyncIterator[tuple[Machine, LiveView]]:
    use_journal()
    machine = Machine.of(await find_installation(paths), paths)
    view = machine.live_view()
    try:
        yield machine, view
    finally:
        view.stop()
        await machine.close()
