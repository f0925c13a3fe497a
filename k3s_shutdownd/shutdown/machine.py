"""The adapters for one node, in one place, so that tests can hand in others."""

from collections.abc import Callable
from dataclasses import dataclass

from k3s_shutdownd import k3s
from k3s_shutdownd.cri.client import Cri
from k3s_shutdownd.cri.containerd import Containerd
from k3s_shutdownd.csi.client import Csi
from k3s_shutdownd.host.hooks import Hooks
from k3s_shutdownd.host.mounts import Mounts
from k3s_shutdownd.host.processes import Processes
from k3s_shutdownd.host.procfs import boot_id
from k3s_shutdownd.host.systemd import Systemd
from k3s_shutdownd.k3s.volumes import Volumes
from k3s_shutdownd.kube.admin_api import AdminApi
from k3s_shutdownd.kube.node_api import NodeApi
from k3s_shutdownd.kube.proxy_api import ProxyApi
from k3s_shutdownd.model.installation import Installation
from k3s_shutdownd.shutdown import seams
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import Reports


@dataclass
class Machine:
    installation: Installation
    paths: Paths
    boot_id: str
    api: seams.Api
    admin: seams.Admin | None
    proxy: seams.Proxy | None
    cri: seams.Cri
    csi: seams.Csi
    containerd: seams.Containerd
    hooks: seams.Hooks
    mounts: seams.Mounts
    processes: seams.Processes
    reports: seams.Reports
    systemd: seams.Systemd
    volumes: seams.Volumes
    pod_network_dies_on_clean_exit: Callable[[], bool]
    holds_quorum: bool = False
    """Whether etcd has none without this node, as the last survey found."""

    @classmethod
    def of(cls, installation: Installation, paths: Paths) -> "Machine":
        api = NodeApi(installation)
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
            k3s.pod_network_dies_on_clean_exit,
        )

    @property
    def is_only_server(self) -> bool:
        """Whether the API stops with k3s here."""
        if self.installation.is_etcd_only:
            return self.holds_quorum
        return self.installation.is_server and len(self.api.servers) <= 1

    def adopt(self, installation: Installation) -> None:
        self.installation, self.containerd = installation, Containerd(installation)

    async def close(self) -> None:
        self.cri.close()
        self.mounts.close()
        for client in (self.api, self.admin, self.proxy):
            if client:
                await client.close()
