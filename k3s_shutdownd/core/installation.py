"""These values say how k3s is set up on this node."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from k3s_shutdownd.core.processes import Process

EMBEDDED_CRI_SOCKET = "/run/k3s/containerd/containerd.sock"


@dataclass(frozen=True)
class Location:
    """This says where k3s is, as it was seen running or as our settings say.

    Either beats what its unit seems to say.
    """

    unit: str | None = None
    is_server: bool | None = None
    data_dir: str | None = None
    kubelet_root: str | None = None
    binaries: str | None = None
    """This is the directory with the programs of the release that runs."""

    def filled_from(self, other: "Location") -> "Location":
        if self.unit and other.unit not in (None, self.unit):
            return self
        return replace(other, **{name: value for name, value in vars(self).items() if value is not None})


@dataclass(frozen=True)
class ContainerdSettings:
    """This holds what k3s's unit and flags decide about its embedded containerd."""

    environment: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """This is k3s's environment, without k3s's own variables. It may hold a proxy's password."""
    unpack_dir: Path | None = None
    """k3s unpacks its binaries under K3S_DATA_DIR, even if a flag moves its data."""
    prefers_bundled: bool = False
    binaries: Path | None = None
    """containerd was seen running from here. After a rollback, `data/current` names another release."""


@dataclass(frozen=True)
class Installation:
    unit: str
    is_server: bool
    data_dir: Path
    kubelet_root: Path
    """Its symlinks are resolved, as mountinfo spells it."""
    node_name: str | None
    """It is None until k3s has joined its cluster for the first time."""
    cri_socket: Path = field(default_factory=lambda: Path(EMBEDDED_CRI_SOCKET))
    admin_kubeconfig: Path | None = None
    proxy_kubeconfig: Path | None = None
    kubelet_shutdown_source: str | None = None
    """This is the file that turns on kubelet's own graceful shutdown, if one does."""
    unsupported: tuple[str, ...] = ()
    """Each sentence gives a reason why this set-up can't be drained fully."""
    has_agent: bool = True
    """Without one a server has no Node, no runtime and no pods."""
    is_etcd_only: bool = False
    killing_lines: tuple[str, ...] = ()
    """By these lines of its unit, stopping k3s may kill every container. Each comes with its place."""
    containerd: ContainerdSettings = field(default=ContainerdSettings(), repr=False)
    main_process: Process | None = field(default=None, compare=False)
    """It is set if the unit was active when it was found."""

    @property
    def role(self) -> str:
        return "server" if self.is_server else "agent"

    @property
    def runs_api(self) -> bool:
        return self.is_server and not self.is_etcd_only

    @property
    def node_kubeconfig(self) -> Path:
        return self.data_dir / "agent/kubelet.kubeconfig"

    @property
    def has_embedded_containerd(self) -> bool:
        return str(self.cri_socket) == EMBEDDED_CRI_SOCKET

    @property
    def runtime_state(self) -> Path:
        """containerd keeps its bundles and mounts beside its socket."""
        return self.cri_socket.parent

    def __str__(self) -> str:
        node = f"the node {self.node_name}" if self.node_name else "no node yet" if self.has_agent else "no node"
        return f"{self.unit} ({self.role}), {node}, data in {self.data_dir}"
