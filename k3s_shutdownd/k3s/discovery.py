"""Finding k3s with no configuration of ours."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from k3s_shutdownd.host.services import Service
from k3s_shutdownd.host.systemd import Systemd
from k3s_shutdownd.host.waiting import in_thread, result_within
from k3s_shutdownd.host.yaml_files import read_mapping
from k3s_shutdownd.k3s.certificates import node_name
from k3s_shutdownd.k3s.containerd import containerd_settings
from k3s_shutdownd.k3s.kubelet import graceful_shutdown_source
from k3s_shutdownd.k3s.rooted import follow, under
from k3s_shutdownd.k3s.settings import DEFAULT_DATA_DIR, Settings, read_settings
from k3s_shutdownd.k3s.units import choose_unit, unit_patterns
from k3s_shutdownd.model.errors import ConfigError, K3sNotFoundError, SystemdError
from k3s_shutdownd.model.installation import EMBEDDED_CRI_SOCKET, Installation

T = TypeVar("T")

_DISK_TIMEOUT = 3.0
_DOCKER_CRI_SOCKET = "/run/k3s/cri-dockerd/cri-dockerd.sock"
_UNSUPPORTED_FLAGS = {
    "docker": "k3s runs with --docker, whose CRI endpoint stops with k3s, so pods can't be stopped in place.",
    "rootless": "k3s runs with --rootless, so its pods and mounts are in namespaces that k3s-shutdownd can't reach.",
    "disable-agent": "k3s runs with --disable-agent, so this machine has no Node and no pods to drain.",
}


async def find_k3s(root: Path = Path("/")) -> Installation:
    """Of several k3s units, the one that runs. Calls systemctl once."""
    patterns = await _from_disk(lambda: unit_patterns(root))
    try:
        services = await Systemd().services(*patterns)
    except SystemdError as error:
        if os.geteuid() != 0:  # Only root reaches systemd without D-Bus.
            raise PermissionError from error
        raise K3sNotFoundError(f"can't look for k3s's unit: {error}") from error
    return await _from_disk(lambda: installation_among(services, root))


def installation_among(services: list[Service], root: Path) -> Installation:
    return _installation(read_settings(root, choose_unit(services, root)))


async def _from_disk(read: Callable[[], T]) -> T:
    stalled = K3sNotFoundError("reading k3s's files takes too long; is its disk stalled?")
    return await result_within(_DISK_TIMEOUT, in_thread(read), stalled)


def _installation(settings: Settings) -> Installation:
    data_dir = settings.path(settings.value("data-dir") or DEFAULT_DATA_DIR)
    kubelet_shutdown_source = graceful_shutdown_source(settings, data_dir)
    proxy_kubeconfig = follow(settings.root, data_dir / "agent/kubeproxy.kubeconfig")
    return Installation(
        unit=settings.unit.name,
        is_server=settings.unit.is_server,
        data_dir=data_dir,
        # --data-dir doesn't move kubelet's directory.
        kubelet_root=settings.path(settings.kubelet_value("root-dir") or "/var/lib/kubelet"),
        node_name=node_name(follow(settings.root, data_dir / "agent/client-kubelet.crt")),
        cri_socket=_cri_socket(settings, data_dir),
        admin_kubeconfig=_admin_kubeconfig(settings, data_dir) if settings.unit.is_server else None,
        proxy_kubeconfig=proxy_kubeconfig if proxy_kubeconfig.is_file() else None,
        kubelet_shutdown_source=str(kubelet_shutdown_source) if kubelet_shutdown_source else None,
        unsupported=_unsupported(settings, data_dir),
        containerd=containerd_settings(settings),
    )


def _unsupported(settings: Settings, data_dir: Path) -> tuple[str, ...]:
    reasons = [reason for flag, reason in _UNSUPPORTED_FLAGS.items() if settings.is_on(flag)]
    reasons += [f"A config file of k3s's is broken, so its settings are unknown: {why}." for why in settings.problems]
    # systemd shows arguments without their quotes, so part of one can pass for a flag.
    if not reasons and settings.unit.is_active and not follow(settings.root, data_dir / "agent").is_dir():
        reasons.append(
            f"{settings.unit.name} runs, but not in the data directory that its settings seem to name. Restart it if "
            "they have changed, and move any argument that holds a space from its unit to k3s's config.yaml."
        )
    return tuple(reasons)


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
