"""Which of systemd's services runs k3s."""

from dataclasses import dataclass, field
from pathlib import Path, PurePath

from k3s_shutdownd.host.services import Service
from k3s_shutdownd.host.systemd import UnitState
from k3s_shutdownd.k3s.command_line import k3s_invocation
from k3s_shutdownd.k3s.environment import read_environment
from k3s_shutdownd.k3s.rooted import follow, under
from k3s_shutdownd.model.errors import K3sNotFoundError

_OURS = "k3s-shutdownd"
_INSTALLER_DIRECTORY = "etc/systemd/system"
_USER_UNIT_DIRECTORIES = ("etc/systemd/user", "usr/lib/systemd/user", "home/*/.config/systemd/user")


@dataclass(frozen=True)
class Unit:
    name: str
    is_server: bool
    is_active: bool
    arguments: list[str] = field(repr=False)
    """k3s's flags, without the subcommand. Like the environment, they may hold its token."""
    environment: dict[str, str] = field(repr=False)
    working_directory: str


def unit_patterns(root: Path) -> list[str]:
    """What to ask systemd for. It forgets a unit that is disabled and stopped, so the likely ones are named."""
    installed = {file.name for file in (root / _INSTALLER_DIRECTORY).glob("k3s*.service")}
    names = [name for name in installed if not name.startswith(_OURS) and not name.endswith("@.service")]
    return ["k3s*.service", "rke2-*.service", *sorted(names or ("k3s.service", "k3s-agent.service"))]


def choose_unit(services: list[Service], root: Path) -> Unit:
    """One that runs, or else an enabled one."""
    others = [service for service in services if not service.name.startswith(_OURS)]
    for service in sorted(others, key=_rank):
        # Without its quotes, a helper's `logger "k3s server is up"` looks like k3s itself.
        if not service.is_oneshot and not service.name.startswith("rke2-") and (unit := _unit(service, root)):
            return unit
    raise K3sNotFoundError(_why_none(others, root))


def _rank(service: Service) -> tuple[bool, bool, str]:
    return not UnitState(service.active_state, 0).wanted, not service.is_enabled, PurePath(service.name).stem


def _unit(service: Service, root: Path) -> Unit | None:
    def exists(path: str) -> bool:
        # k3s reads a config file's drop-ins even if the file is missing.
        return any(_exists(root, Path(service.working_directory, each)) for each in (path, f"{path}.d"))

    environment = read_environment(root, service)
    if not (invocation := k3s_invocation(service, environment, exists)):
        return None
    subcommand, arguments = invocation
    is_active = service.active_state == "active"
    return Unit(service.name, subcommand == "server", is_active, arguments, environment, service.working_directory)


def _exists(root: Path, path: Path) -> bool:
    try:
        return follow(root, under(root, path)).exists()
    except PermissionError:
        raise
    except OSError:  # With many words joined to it, a name can be too long.
        return False


def _why_none(services: list[Service], root: Path) -> str:
    for service in services:
        if service.name.startswith("rke2-") and service.load_state == "loaded":
            return "this machine runs RKE2, and k3s-shutdownd supports only k3s"
        if service.load_state in ("bad-setting", "error"):
            return f"systemd can't load {service.name}; see `systemctl status {service.name}`"
    if any(any(root.glob(f"{directory}/k3s*.service")) for directory in _USER_UNIT_DIRECTORIES):
        return "this machine runs rootless k3s as a user's unit, which k3s-shutdownd doesn't support"
    return "k3s isn't installed: no k3s*.service that isn't masked runs `k3s server` or `k3s agent`"
