"""k3s's systemd units, found and merged as systemd.unit(5) describes."""

from dataclasses import dataclass, field
from pathlib import Path, PurePath

from k3s_shutdownd.host.text_files import read_text_or_nothing
from k3s_shutdownd.k3s import unit_syntax
from k3s_shutdownd.k3s.rooted import follow, under

UNIT_DIRECTORIES = (
    "etc/systemd/system.control",
    "run/systemd/system.control",
    "run/systemd/transient",
    "run/systemd/generator.early",
    "etc/systemd/system",
    "etc/systemd/system.attached",
    "run/systemd/system",
    "run/systemd/system.attached",
    "run/systemd/generator",
    "usr/local/lib/systemd/system",
    "usr/lib/systemd/system",
    "lib/systemd/system",
    "run/systemd/generator.late",
)


@dataclass(frozen=True)
class Unit:
    name: str
    is_server: bool
    arguments: list[str] = field(repr=False)
    """k3s's flags, without the subcommand. Like the environment, they may hold its token."""
    environment: dict[str, str] = field(repr=False)
    working_directory: str


def find_units(root: Path) -> list[Unit]:
    """The units that run k3s, enabled ones first."""
    enabled = _names(root, "*.wants/k3s*.service") | _names(root, "*.requires/k3s*.service")
    names = sorted(enabled | _names(root, "k3s*.service"), key=lambda name: (name not in enabled, PurePath(name).stem))
    candidates = [name for name in names if not name.startswith("k3s-shutdownd") and not name.endswith("@.service")]
    return [unit for name in candidates if (unit := read_unit(root, name))]


def read_unit(root: Path, name: str) -> Unit | None:
    """None if the unit is missing, masked, an alias, or runs something else."""
    directives: dict[str, list[str]] = {}
    for file in _files(root, name):
        for key, value in unit_syntax.service_directives(read_text_or_nothing(file)):
            # An empty assignment resets a list.
            directives[key] = [*directives.get(key, []), unit_syntax.expand_specifiers(value, name)] if value else []
    environment = _environment(root, directives)
    working_directory = (directives.get("WorkingDirectory") or ["/"])[-1].removeprefix("-")
    for exec_start in directives.get("ExecStart", []):
        if invocation := _k3s_invocation(unit_syntax.command_line(exec_start, environment), environment):
            subcommand, arguments = invocation
            return Unit(name, subcommand == "server", arguments, environment, working_directory)
    return None


def _directories(root: Path) -> list[Path]:
    return [follow(root, root / directory) for directory in UNIT_DIRECTORIES]


def _names(root: Path, pattern: str) -> set[str]:
    return {file.name for directory in _directories(root) for file in directory.glob(pattern)}


def _files(root: Path, name: str) -> list[Path]:
    """The unit file and then its drop-ins, in the order in which they apply."""
    directories = _directories(root)
    prefix, at, _ = name.removesuffix(".service").partition("@")
    names = [name, f"{prefix}@.service"] if at else [name]
    candidates = [directory / each for each in names for directory in directories]
    main = next((follow(root, file) for file in candidates if file.is_symlink() or file.exists()), None)
    if main is None or not main.is_file() or main.stat().st_size == 0:
        return []
    if main.name not in names and main.name.startswith("k3s") and main.parent in directories:
        return []  # an alias of a unit that is found under its own name
    names += [f"{prefix[: end + 1]}.service" for end in reversed(range(len(prefix))) if prefix[end] == "-"]
    drop_in_directories = [directory / f"{each}.d" for directory in directories for each in names]
    drop_ins: dict[str, Path] = {}
    for directory in drop_in_directories + [directory / "service.d" for directory in directories]:
        for file in follow(root, directory).glob("[!.]*.conf"):
            drop_ins.setdefault(file.name, follow(root, file))
    return [main, *(drop_ins[file_name] for file_name in sorted(drop_ins))]


def _environment(root: Path, directives: dict[str, list[str]]) -> dict[str, str]:
    """Files override `Environment=`, wherever they stand in the unit."""
    words = [word for line in directives.get("Environment", []) for word in unit_syntax.split_words(line)]
    environment = dict(word.split("=", 1) for word in words if "=" in word)
    for pattern in directives.get("EnvironmentFile", []):
        path = under(root, pattern.removeprefix("-"))
        directory = follow(root, path.parent) if path != root else root
        for file in sorted(directory.glob(path.name)) if "*" in path.name else [directory / path.name]:
            environment |= unit_syntax.environment_file(read_text_or_nothing(follow(root, file)))
    return environment


def _k3s_invocation(words: list[str], environment: dict[str, str]) -> tuple[str, list[str]] | None:
    """The subcommand and flags of `k3s [flags] server|agent [flags]`, also behind `env`, `nice` or `sh -c`."""
    if PurePath(words[0]).name in ("sh", "bash", "dash") and len(words) > 2:
        words = unit_syntax.command_line(words[2], environment)
    for start in (index for index, word in enumerate(words) if "k3s" in PurePath(word).name):
        rest = words[start + 1 :]
        for index, word in enumerate(rest):
            if word in ("server", "agent"):
                return word, rest[:index] + rest[index + 1 :]
            is_value = index > 0 and rest[index - 1] in ("-d", "--data-dir", "-c", "--config")
            if not word.startswith("-") and not is_value:
                break
    return None
