"""This module finds out which of systemd's services runs k3s, and with what command line and environment."""

import itertools
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from k3s_shutdownd.core.errors import K3sNotFoundError, K3sNotInstalledError
from k3s_shutdownd.core.installation import Location
from k3s_shutdownd.host.files import read_text_or_nothing
from k3s_shutdownd.host.systemd import ServiceUnit, UnitState

_SUBCOMMANDS = ("server", "agent")
_OPERATORS = ";&|<>"
_SHELLS = ("sh", "bash", "dash")
# All the flags whose paths we read, up to where the path begins.
_PATH_FLAG = re.compile(
    r"--?(?:[cdo]|config|data-dir|write-kubeconfig|container-runtime-endpoint)[= ](?:unix://)?"
    r"|--?kubelet-arg[= ]-*(?:root-dir|config|config-dir)="
)

DEFAULT_DATA_DIR = "/var/lib/rancher/k3s"
_OURS = "k3s-shutdownd"
_INSTALLER_DIRECTORY = "/etc/systemd/system"
_USER_UNIT_DIRECTORIES = ("etc/systemd/user", "usr/lib/systemd/user", "home/*/.config/systemd/user")

_QUOTED = r"""'[^']*'|"(?:\\[\s\S]|[^"\\])*\""""
# Quotes count only at the start of a value; dash writes an apostrophe as '"'"'.
_ASSIGNMENT = re.compile(rf"(?<![^\r\n])[ \t]*(\w+)[ \t]*=[ \t]*((?:{_QUOTED})*)((?:\\[\s\S]|[^\\\r\n])*)")


@dataclass(frozen=True)
class Invocation:
    subcommand: str
    arguments: list[str]
    assignments: dict[str, str]
    """`env` or a shell sets these variables for k3s."""


def k3s_invocation(
    service: ServiceUnit, environment: Mapping[str, str], exists: Callable[[str], bool]
) -> Invocation | None:
    """Recognises `k3s [flags] server|agent [flags]`, also behind `env`, `nice` or `sh -c`."""
    pieces = [service.program, *service.arguments.split(" ")]
    variables = environment if service.expands_variables else None
    shell = next((index for index, piece in enumerate(pieces) if PurePath(piece).name in _SHELLS), len(pieces))
    if option := next((i for i in range(shell + 1, len(pieces)) if re.fullmatch(r"-[a-z]*c[a-z]*", pieces[i])), None):
        # The script is one argument, so the quotes within it are still there.
        script = _substitute(" ".join(pieces[option + 1 :]), variables)
        if found := _invocation(_expand(_split(script, _OPERATORS), environment), _OPERATORS):
            return found
    return _invocation(_rejoin_paths(_expand(pieces, variables), exists))


def _invocation(words: list[str], operators: str = "") -> Invocation | None:
    for start in (index for index, word in enumerate(words) if "k3s" in PurePath(word).name and "=" not in word):
        rest = list(itertools.takewhile(lambda word: not word or word.strip(operators), words[start + 1 :]))
        assignments = dict(word.split("=", 1) for word in words[:start] if re.match(r"\w+=", word))
        for index, word in enumerate(rest):
            if word in _SUBCOMMANDS:
                return Invocation(word, rest[:index] + rest[index + 1 :], assignments)
            is_value = index > 0 and rest[index - 1] in ("-d", "--data-dir", "-c", "--config")
            if not word.startswith("-") and not is_value:
                break
    return None


def _rejoin_paths(words: list[str], exists: Callable[[str], bool]) -> list[str]:
    """Makes one word again of a path that has spaces. What other values fall apart into is ignored as stray words."""
    joined: list[str] = []
    while words:
        word, *words = words
        # The flag is in this word, or in the one before it.
        texts = (word, f"{joined[-1]} {word}") if joined and "=" not in joined[-1] else (word,)
        if flag := next(filter(None, map(_PATH_FLAG.match, texts)), None):
            count = _words_in_path(flag.string[flag.end() :], words, exists)
            word, words = " ".join([word, *words[:count]]), words[count:]
        joined.append(word)
    return joined


def _words_in_path(start: str, following: list[str], exists: Callable[[str], bool]) -> int:
    """The disk decides, since k3s also tolerates stray words. Until k3s has made the path, it ends at the next flag."""
    for count in reversed(range(len(following) + 1)):
        if exists(" ".join([start, *following[:count]])):
            return count
    return len(
        list(itertools.takewhile(lambda word: word[:1] not in ("", "-") and word not in _SUBCOMMANDS, following))
    )


def _expand(words: list[str], variables: Mapping[str, str] | None) -> list[str]:
    """Expands as systemd.service(5) says: `$NAME` alone becomes any number of words, and `${NAME}` part of one."""
    expanded = []
    for word in words:
        if variables is not None and re.fullmatch(r"\$\w+", word):
            expanded += _split(variables.get(word[1:], ""))
        else:
            expanded.append(_substitute(word, variables))
    return expanded


def _substitute(text: str, variables: Mapping[str, str] | None) -> str:
    if variables is None:
        return text
    return re.sub(r"\$\$|\$\{(\w+)\}", lambda match: variables.get(match[1], "") if match[1] else "$", text)


def _split(text: str, operators: str = "") -> list[str]:
    words = shlex.shlex(text, posix=True, punctuation_chars=operators)
    words.whitespace_split, words.commenters = True, ""
    try:
        return list(words)
    except ValueError:  # systemd lets an unclosed quote pass in a variable.
        return [word.strip("\"'") for word in text.split()]


@dataclass(frozen=True)
class Unit:
    name: str
    is_server: bool
    is_active: bool
    main_pid: int
    arguments: list[str] = field(repr=False)
    """These are k3s's flags, without the subcommand. Like the environment, they may hold its token."""
    environment: dict[str, str] = field(repr=False)
    working_directory: str
    killing_lines: tuple[str, ...]


def unit_patterns(known: Location) -> list[str]:
    """Returns what to ask systemd for. It forgets a unit that is disabled and stopped, so the likely ones are named."""
    installed = {file.name for file in Path(_INSTALLER_DIRECTORY).glob("k3s*.service")}
    names = [name for name in installed if not name.startswith(_OURS) and not name.endswith("@.service")]
    likely = {*(names or ("k3s.service", "k3s-agent.service")), *([known.unit] if known.unit else ())}
    return ["k3s*.service", "rke2-*.service", *sorted(likely)]


def choose_unit(services: list[ServiceUnit], known: Location) -> Unit:
    """Chooses the known unit, or else one that runs, or else an enabled one."""
    others = [service for service in services if not service.name.startswith(_OURS)]
    for service in sorted(others, key=lambda each: (each.name != known.unit, _rank(each))):
        is_known = service.name == known.unit and service.load_state == "loaded"
        # Without its quotes, a helper's `logger "k3s server is up"` looks like k3s itself.
        if service.is_oneshot or service.name.startswith("rke2-"):
            continue
        if unit := _unit(service, known if is_known else None):
            return unit
    if obstacle := _why_unusable(others):
        raise K3sNotFoundError(obstacle)
    raise K3sNotInstalledError(
        "k3s isn't installed: it doesn't run, and no k3s*.service starts it; if a script does, set k3sUnit"
    )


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
        main_pid=service.main_pid,
        arguments=invocation.arguments,
        environment=environment | invocation.assignments,
        working_directory=service.working_directory,
        killing_lines=tuple(_place_of(setting, service) for setting in service.stop_settings),
    )


def _place_of(setting: str, service: ServiceUnit) -> str:
    """Leaves the value out, since a command may hold a secret."""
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


def _why_unusable(services: list[ServiceUnit]) -> str | None:
    for service in services:
        if service.name.startswith("rke2-") and service.load_state == "loaded":
            return "this machine runs RKE2, and k3s-shutdownd supports only k3s"
        if service.load_state in ("bad-setting", "error"):
            return f"systemd can't load {service.name}; see `systemctl status {service.name}`"
    if any(any(Path("/").glob(f"{directory}/k3s*.service")) for directory in _USER_UNIT_DIRECTORIES):
        return "this machine runs rootless k3s as a user's unit, which k3s-shutdownd doesn't support"
    return None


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
        name: "".join(_unquote(part) for part in re.findall(_QUOTED, quoted)) + _unescape_variable(bare.rstrip(), ".")
        for name, quoted, bare in _ASSIGNMENT.findall(text)
    }


def _unquote(text: str) -> str:
    return text[1:-1] if text.startswith("'") else _unescape_variable(text[1:-1], r'["\\`$]')


def _unescape_variable(text: str, escapable: str) -> str:
    return re.sub(rf"\\(?:\n|({escapable}))", r"\1", text)
