"""Which of systemd's services runs k3s, and with what environment."""

import re
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from k3s_shutdownd.core.errors import K3sNotFoundError
from k3s_shutdownd.core.installation import Location
from k3s_shutdownd.host.files import read_text_or_nothing
from k3s_shutdownd.host.services import ServiceUnit
from k3s_shutdownd.host.systemd import UnitState
from k3s_shutdownd.k3s.command_line import Invocation, k3s_invocation

DEFAULT_DATA_DIR = "/var/lib/rancher/k3s"
_OURS = "k3s-shutdownd"
_INSTALLER_DIRECTORY = "/etc/systemd/system"
_USER_UNIT_DIRECTORIES = ("etc/systemd/user", "usr/lib/systemd/user", "home/*/.config/systemd/user")

_QUOTED = r"""'[^']*'|"(?:\\[\s\S]|[^"\\])*\""""
# Quotes count only at the start of a value; dash writes an apostrophe as '"'"'.
_ASSIGNMENT = re.compile(rf"(?<![^\r\n])[ \t]*(\w+)[ \t]*=[ \t]*((?:{_QUOTED})*)((?:\\[\s\S]|[^\\\r\n])*)")


@dataclass(frozen=True)
class Unit:
    name: str
    is_server: bool
    is_active: bool
    arguments: list[str] = field(repr=False)
    """k3s's flags, without the subcommand. Like the environment, they may hold its token."""
    environment: dict[str, str] = field(repr=False)
    working_directory: str
    killing_lines: tuple[str, ...]


def unit_patterns(known: Location) -> list[str]:
    """What to ask systemd for. It forgets a unit that is disabled and stopped, so the likely ones are named."""
    installed = {file.name for file in Path(_INSTALLER_DIRECTORY).glob("k3s*.service")}
    names = [name for name in installed if not name.startswith(_OURS) and not name.endswith("@.service")]
    likely = {*(names or ("k3s.service", "k3s-agent.service")), *([known.unit] if known.unit else ())}
    return ["k3s*.service", "rke2-*.service", *sorted(likely)]


def choose_unit(services: list[ServiceUnit], known: Location) -> Unit:
    """The known one, or else one that runs, or else an enabled one."""
    others = [service for service in services if not service.name.startswith(_OURS)]
    for service in sorted(others, key=lambda each: (each.name != known.unit, _rank(each))):
        is_known = service.name == known.unit and service.load_state == "loaded"
        # Without its quotes, a helper's `logger "k3s server is up"` looks like k3s itself.
        if service.is_oneshot or service.name.startswith("rke2-"):
            continue
        if unit := _unit(service, known if is_known else None):
            return unit
    raise K3sNotFoundError(_why_none(others))


def _rank(service: ServiceUnit) -> tuple[bool, bool, str]:
    return not UnitState(service.active_state, 0).wanted, not service.is_enabled, PurePath(service.name).stem


def _unit(service: ServiceUnit, known: Location | None) -> Unit | None:
    def exists(path: str) -> bool:
        # k3s reads a config file's drop-ins even if the file is missing.
        return any(_exists(Path("/", service.working_directory, each)) for each in (path, f"{path}.d"))

    environment = read_environment(service)
    if not (invocation := k3s_invocation(service, environment, exists)):
        if known is None:
            return None
        has_served = exists(f"{known.data_dir or DEFAULT_DATA_DIR}/server/cred")
        invocation = Invocation("server" if has_served else "agent", [], {})  # A script hides the rest.
    return Unit(
        name=service.name,
        is_server=known.is_server if known and known.is_server is not None else invocation.subcommand == "server",
        is_active=service.active_state == "active",
        arguments=invocation.arguments,
        environment=environment | invocation.assignments,
        working_directory=service.working_directory,
        killing_lines=tuple(_place_of(setting, service) for setting in service.stop_settings),
    )


def _place_of(setting: str, service: ServiceUnit) -> str:
    """Without the value, since a command may hold a secret."""
    for file in reversed(service.files):
        lines = read_text_or_nothing(Path(file)).splitlines()
        if numbers := [number for number, line in enumerate(lines, 1) if re.match(rf"\s*{setting}\s*=", line)]:
            return f"{setting}= at {file}:{numbers[-1]}"
    return f"the lack of {setting}=process in {service.files[0]}"


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except PermissionError:
        raise
    except OSError:  # With many words joined to it, a name can be too long.
        return False


def _why_none(services: list[ServiceUnit]) -> str:
    for service in services:
        if service.name.startswith("rke2-") and service.load_state == "loaded":
            return "this machine runs RKE2, and k3s-shutdownd supports only k3s"
        if service.load_state in ("bad-setting", "error"):
            return f"systemd can't load {service.name}; see `systemctl status {service.name}`"
    if any(any(Path("/").glob(f"{directory}/k3s*.service")) for directory in _USER_UNIT_DIRECTORIES):
        return "this machine runs rootless k3s as a user's unit, which k3s-shutdownd doesn't support"
    return "k3s isn't installed: it doesn't run, and no k3s*.service starts it; if a script does, set k3sUnit"


def read_environment(service: ServiceUnit) -> dict[str, str]:
    """Files override `Environment=`, wherever they stand in the unit."""
    environment = dict(service.environment)
    for pattern in service.environment_files:
        path = Path(pattern)
        for file in sorted(path.parent.glob(path.name)) if "*" in path.name else [path]:
            environment |= _variables(read_text_or_nothing(file))
    return {name: value for name, value in environment.items() if not {name, f"{name}={value}"} & set(service.unset)}


def _variables(text: str) -> dict[str, str]:
    """The syntax is in systemd.exec(5), under EnvironmentFile."""
    return {
        name: "".join(_unquote(part) for part in re.findall(_QUOTED, quoted)) + _unescape(bare.rstrip(), ".")
        for name, quoted, bare in _ASSIGNMENT.findall(text)
    }


def _unquote(text: str) -> str:
    return text[1:-1] if text.startswith("'") else _unescape(text[1:-1], r'["\\`$]')


def _unescape(text: str, escapable: str) -> str:
    return re.sub(rf"\\(?:\n|({escapable}))", r"\1", text)
