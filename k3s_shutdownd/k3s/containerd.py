"""How k3s starts its containerd, so that we can start it alone once k3s has stopped."""

from dataclasses import dataclass, field
from pathlib import Path

from k3s_shutdownd.k3s.rooted import follow, under
from k3s_shutdownd.k3s.settings import Settings
from k3s_shutdownd.k3s.units import DEFAULT_DATA_DIR
from k3s_shutdownd.model.errors import K3sNotFoundError
from k3s_shutdownd.model.installation import EMBEDDED_CRI_SOCKET, ContainerdSettings, Installation

SYSTEMD_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str] = field(repr=False)
    """The whole environment. It may hold a proxy's password."""
    log: Path


def containerd_settings(settings: Settings, binaries: str | None) -> ContainerdSettings:
    """Taken when k3s is found, so that a shutdown needn't ask systemd again. containerd has no use for the token."""
    environment = settings.unit.environment
    unpack_dir = environment.get("K3S_DATA_DIR")
    return ContainerdSettings(
        tuple((name, value) for name, value in environment.items() if not name.startswith("K3S_")),
        under(settings.root, unpack_dir) if unpack_dir else None,
        settings.is_on("prefer-bundled-bin"),
        under(settings.root, binaries) if binaries else None,
    )


def containerd_command(installation: Installation, root: Path = Path("/")) -> Command:
    data_dir, settings = installation.data_dir, installation.containerd
    environment = dict(settings.environment)
    # k3s doesn't unpack at all if the default directory has its release.
    unpack_dirs = [settings.unpack_dir, data_dir, under(root, DEFAULT_DATA_DIR)]
    binaries = _bundled_binaries(root, settings.binaries, [directory for directory in unpack_dirs if directory])

    host, auxiliary = environment.get("PATH", SYSTEMD_PATH), str(binaries / "aux")
    search_path = [str(binaries.parent.parent / "cni"), str(binaries)]
    search_path += [auxiliary, host] if settings.prefers_bundled else [host, auxiliary]

    # Recent releases put all but the first in config.toml, with the same values. Older ones need the flags.
    argv = [
        str(binaries / "containerd"),
        *("-c", str(data_dir / "agent/etc/containerd/config.toml")),
        *("-a", str(EMBEDDED_CRI_SOCKET)),
        *("--state", str(EMBEDDED_CRI_SOCKET.parent)),
        *("--root", str(data_dir / "agent/containerd")),
    ]
    if level := environment.get("CONTAINERD_LOG_LEVEL"):
        argv += ["--log-level", level]
    env = _containerd_environment({**environment, "PATH": ":".join(search_path)})
    return Command(argv, env, data_dir / "agent/containerd/containerd.log")


def _bundled_binaries(root: Path, seen: Path | None, data_dirs: list[Path]) -> Path:
    """Never the host's containerd: another version could migrate k3s's database beyond return."""
    stores = [follow(root, data_dir / "data") for data_dir in data_dirs]
    current = [*([seen] if seen else []), *(store / "current/bin" for store in stores)]
    unpacked = [path for store in stores for path in store.glob("*/bin") if not path.parent.name.endswith("-tmp")]
    for candidate in current + sorted(unpacked, key=lambda path: path.lstat().st_mtime, reverse=True):
        # Only the directory is resolved: containerd may be a link to k3s, which goes by the name it is called by.
        directory = follow(root, candidate)
        if follow(root, directory / "containerd").is_file():
            return directory
    raise K3sNotFoundError(f"can't find k3s's containerd in {' or '.join(dict.fromkeys(map(str, stores)))}")


def _containerd_environment(k3s_environment: dict[str, str]) -> dict[str, str]:
    """k3s's own, in which CONTAINERD_X overrides X."""
    inherited, overrides = {}, {}
    for name, value in k3s_environment.items():
        if name in ("NOTIFY_SOCKET", "CONTAINERD_LOG_LEVEL"):
            continue
        if name.startswith("CONTAINERD_"):
            overrides[name.removeprefix("CONTAINERD_")] = value
        else:
            inherited[name] = value
    return inherited | overrides
