"""Finding k3s with no configuration of ours."""

import contextlib
from pathlib import Path

from k3s_shutdownd.host.yaml_files import read_mapping
from k3s_shutdownd.k3s.certificates import node_name
from k3s_shutdownd.k3s.kubelet import graceful_shutdown_source
from k3s_shutdownd.k3s.rooted import follow, under
from k3s_shutdownd.k3s.settings import DEFAULT_DATA_DIR, Settings, read_settings
from k3s_shutdownd.k3s.units import UNIT_DIRECTORIES, find_units
from k3s_shutdownd.model.errors import ConfigError, K3sNotFoundError
from k3s_shutdownd.model.installation import EMBEDDED_CRI_SOCKET, Installation

_DOCKER_CRI_SOCKET = "/run/k3s/cri-dockerd/cri-dockerd.sock"
_USER_UNIT_DIRECTORIES = ("etc/systemd/user", "usr/lib/systemd/user", "home/*/.config/systemd/user")
_UNSUPPORTED_FLAGS = {
    "docker": "k3s runs with --docker, whose CRI endpoint stops with k3s, so pods can't be stopped in place.",
    "rootless": "k3s runs with --rootless, so its pods and mounts are in namespaces that k3s-shutdownd can't reach.",
    "disable-agent": "k3s runs with --disable-agent, so this machine has no Node and no pods to drain.",
}


def find_installations(root: Path = Path("/")) -> list[Installation]:
    """One for each unit that runs k3s, enabled ones first. Never empty."""
    units = find_units(root)
    if not units:
        raise K3sNotFoundError(_why_none(root))
    return [_installation(read_settings(root, unit)) for unit in units]


def _installation(settings: Settings) -> Installation:
    data_dir = settings.path(settings.value("data-dir") or DEFAULT_DATA_DIR)
    kubelet_shutdown_source = graceful_shutdown_source(settings, data_dir)
    return Installation(
        unit=settings.unit.name,
        is_server=settings.unit.is_server,
        data_dir=data_dir,
        # --data-dir doesn't move kubelet's directory.
        kubelet_root=settings.path(settings.kubelet_value("root-dir") or "/var/lib/kubelet"),
        node_name=node_name(follow(settings.root, data_dir / "agent/client-kubelet.crt")),
        cri_socket=_cri_socket(settings, data_dir),
        admin_kubeconfig=_admin_kubeconfig(settings, data_dir) if settings.unit.is_server else None,
        kubelet_shutdown_source=str(kubelet_shutdown_source) if kubelet_shutdown_source else None,
        unsupported=(
            *(reason for flag, reason in _UNSUPPORTED_FLAGS.items() if settings.is_on(flag)),
            *(f"A config file of k3s's is broken, so its settings are unknown: {why}." for why in settings.problems),
        ),
    )


def _cri_socket(settings: Settings, data_dir: Path) -> Path:
    # With --docker, the flag names Docker's own socket, which doesn't speak CRI.
    endpoint = _DOCKER_CRI_SOCKET if settings.is_on("docker") else settings.value("container-runtime-endpoint")
    # k3s writes this file as it starts, so it stays true when the flags are edited afterwards.
    with contextlib.suppress(ConfigError):
        written = read_mapping(follow(settings.root, data_dir / "agent/etc/crictl.yaml")).get("runtime-endpoint")
        endpoint = written if isinstance(written, str) and written else endpoint
    socket = Path(endpoint.removeprefix("unix://") or EMBEDDED_CRI_SOCKET)
    # Installation recognises the embedded containerd by this very path, whatever the root.
    return socket if socket == EMBEDDED_CRI_SOCKET else under(settings.root, socket)


def _admin_kubeconfig(settings: Settings, data_dir: Path) -> Path | None:
    """k3s's private copy comes first, because people edit the public one and point it elsewhere."""
    private = follow(settings.root, data_dir / "server/cred/admin.kubeconfig")
    public = [settings.path(path) for path in (settings.value("write-kubeconfig"), "/etc/rancher/k3s/k3s.yaml") if path]
    return next((path for path in (private, *public) if path.is_file()), None)


def _why_none(root: Path) -> str:
    def has_unit(directories: tuple[str, ...], pattern: str) -> bool:
        return any(any(root.glob(f"{directory}/{pattern}")) for directory in directories)

    if has_unit(UNIT_DIRECTORIES, "rke2-*.service"):
        return "this machine runs RKE2, and k3s-shutdownd supports only k3s"
    if has_unit(_USER_UNIT_DIRECTORIES, "k3s*.service"):
        return "this machine runs rootless k3s as a user's unit, which k3s-shutdownd doesn't support"
    return "k3s isn't installed: no k3s*.service that isn't masked runs `k3s server` or `k3s agent`"
