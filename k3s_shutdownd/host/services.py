"""Services as `systemctl show` prints them: drop-ins merged and specifiers expanded, but not variables."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

PROPERTIES = (
    *("Id", "LoadState", "ActiveState", "UnitFileState", "Type"),
    *("ExecStartEx", "Environment", "EnvironmentFiles", "UnsetEnvironment", "WorkingDirectory"),
    *("KillMode", "ExecStop", "ExecStopPost", "FragmentPath", "DropInPaths"),
)

# An argument's line ends are printed as they are, so only a known name begins a property.
_NEXT_PROPERTY = rf"(?=(?:{'|'.join(PROPERTIES)})=)"
_COMMAND = re.compile(r"\{ path=(.*?) ; argv\[\]=(.*) ; flags=([^;]*) ; start_time=", re.DOTALL)
_ASSIGNMENT = re.compile(r'"((?:\\.|[^"\\])*)"|([^ ]+)')
_ESCAPES = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))


@dataclass(frozen=True)
class ServiceUnit:
    name: str
    load_state: str
    active_state: str
    is_enabled: bool
    is_oneshot: bool
    program: str
    arguments: str = field(repr=False)
    """Joined by spaces, with no quotes to tell where each ends. Like the environment, they may hold secrets."""
    expands_variables: bool
    environment: dict[str, str] = field(repr=False)
    """Without what the files add."""
    environment_files: list[str]
    working_directory: str
    unset: list[str] = field(repr=False)
    """Names, or whole assignments, that are taken out of the environment last."""
    stop_settings: list[str]
    """The names of those that make stopping it do more than end its main process."""
    files: list[str]
    """The unit's own and its drop-ins, in the order in which they apply."""


def parse_services(output: str) -> list[ServiceUnit]:
    """Each once, though systemctl prints a unit for every name and pattern that leads to it."""
    services = [_parse_service(block) for block in re.split(rf"\n\n{_NEXT_PROPERTY}", output.strip("\n")) if block]
    return list({service.name: service for service in services}.values())


def stop_settings_among(values: Mapping[str, str]) -> list[str]:
    kill_mode = ["KillMode"] if values.get("KillMode") in ("control-group", "mixed") else []
    return kill_mode + [name for name in ("ExecStop", "ExecStopPost") if values.get(name)]


def _parse_service(block: str) -> ServiceUnit:
    values: dict[str, str] = defaultdict(str)
    files = []
    for line in re.split(rf"\n{_NEXT_PROPERTY}", block):
        name, _, value = line.partition("=")
        values[name] = value
        if name == "EnvironmentFiles" and value:
            files.append(value.rpartition(" (ignore_errors=")[0])
    command = _COMMAND.match(values["ExecStartEx"])
    program, argv, flags = command.groups() if command else ("", "", "")
    # argv begins with the program's path, or with another name to run under.
    arguments = argv[len(program) + 1 :] if argv.startswith(f"{program} ") else argv.partition(" ")[2]
    return ServiceUnit(
        name=values["Id"],
        load_state=values["LoadState"],
        active_state=values["ActiveState"],
        is_enabled=values["UnitFileState"].startswith("enabled"),
        is_oneshot=values["Type"] == "oneshot",
        program=program,
        arguments=arguments,
        expands_variables="no-env-expand" not in flags,
        environment=_environment(values["Environment"]),
        environment_files=files,
        working_directory=values["WorkingDirectory"].removeprefix("!") or "/",  # "!" says that it may be missing
        unset=_words(values["UnsetEnvironment"]),
        stop_settings=stop_settings_among(values),
        files=[values["FragmentPath"], *_words(values["DropInPaths"])],
    )


def _environment(text: str) -> dict[str, str]:
    return {name: value for name, _, value in (word.partition("=") for word in _words(text))}


def _words(text: str) -> list[str]:
    """The quoting looks like a shell's, but has C's escapes too, which shlex would leave in."""
    return [bare or re.sub(r"\\([0-7]{3}|.)", _unescape, quoted) for quoted, bare in _ASSIGNMENT.findall(text)]


def _unescape(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 8)) if len(escape[1]) > 1 else _ESCAPES.get(escape[1], escape[1])
