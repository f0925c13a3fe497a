"""This module works out k3s's effective flags from its unit and its config files, since k3s wipes its command line."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from k3s_shutdownd.core.errors import ConfigError
from k3s_shutdownd.host.files import real_path
from k3s_shutdownd.host.yaml_files import BOOLEANS, YamlNode, read_documents, with_drop_ins
from k3s_shutdownd.k3s.units import Unit

_DEFAULT_CONFIG = "/etc/rancher/k3s/config.yaml"
_ALIASES = {"c": "config", "d": "data-dir", "o": "write-kubeconfig"}
_VARIABLES = {"data-dir": "K3S_DATA_DIR", "write-kubeconfig": "K3S_KUBECONFIG_OUTPUT"}

_GATE = "GracefulNodeShutdown"


@dataclass(frozen=True)
class Settings:
    unit: Unit
    flags: list[tuple[str, str]] = field(repr=False)
    """They come in rising order of precedence: environment, config files, command line."""
    problems: list[str]
    """This says what is wrong with each config file that was left out."""

    def values(self, name: str) -> list[str]:
        return [value for flag, value in self.flags if flag == name]

    def value(self, name: str) -> str:
        return (self.values(name) or [""])[-1]

    def is_on(self, name: str) -> bool:
        value = self.value(name).lower()
        return BOOLEANS.get(value, value in ("1", "t", "y"))

    def kubelet_values(self, name: str) -> list[str]:
        arguments = [argument.lstrip("-").partition("=") for argument in self.values("kubelet-arg")]
        following = [*self.values("kubelet-arg")[1:], ""]
        return [
            value if equals else next_argument
            for (key, equals, value), next_argument in zip(arguments, following, strict=False)
            if key.rstrip("+-") == name
        ]

    def kubelet_value(self, name: str) -> str:
        return (self.kubelet_values(name) or [""])[-1]

    def path(self, value: str) -> Path:
        """Returns where a path that k3s was given really leads."""
        return real_path(Path("/", self.unit.working_directory, value))


def read_settings(unit: Unit) -> Settings:
    command_line = list(_command_line_flags(unit.arguments))
    # Unlike with any other flag, the variable beats the command line, and the first flag beats the last.
    named = [unit.environment.get("K3S_CONFIG_FILE"), *(value for name, value in command_line if name == "config")]
    config = Path("/", unit.working_directory, next(filter(None, named), _DEFAULT_CONFIG))
    from_files, problems = _config_flags(config)
    from_variables = [(flag, unit.environment[name]) for flag, name in _VARIABLES.items() if name in unit.environment]
    return Settings(unit, from_variables + from_files + command_line, problems)


def _command_line_flags(arguments: list[str]) -> Iterator[tuple[str, str]]:
    pending = list(arguments)
    while pending:
        word = pending.pop(0)
        if not word.startswith("-"):
            continue
        name, equals, value = word.lstrip("-").partition("=")
        if not equals:
            # We don't know every flag's type, but only the value of a `--*-arg` looks like a flag itself.
            has_value = pending and (name.endswith("-arg") or not pending[0].startswith("-"))
            value = pending.pop(0) if has_value else "true"
        yield _ALIASES.get(name, name), value


def _config_flags(config: Path) -> tuple[list[tuple[str, str]], list[str]]:
    merged: dict[str, list[str]] = {}
    problems = []
    try:
        files = with_drop_ins(config) if config.name else []
    except ConfigError as error:
        return [], [str(error)]
    for file in files:
        try:
            # k3s reads only a file's first document.
            entries = [entry for document in read_documents(file)[:1] for entry in document.pairs()]
        except ConfigError as error:
            problems.append(str(error))
            continue
        for entry in entries:
            key = entry.key.removesuffix("+")
            name = _ALIASES.get(key, key)
            merged[name] = (merged.get(name, []) if key != entry.key else []) + _texts(entry)
    return [(name, value) for name, values in merged.items() for value in values], problems


def _texts(node: YamlNode) -> list[str]:
    items = node.value if isinstance(node.value, tuple) else (node,)
    return [item.value for item in items if isinstance(item.value, str) and "\0" not in item.value]


def graceful_shutdown_source(settings: Settings, data_dir: Path) -> Path | None:
    """Returns the file to edit in order to turn it off, or None if it is off."""
    sources: dict[str, Path | None] = {}
    gate_open = True
    for file, original in _config_files(settings, data_dir):
        # kubelet doesn't start with a broken file, so one that runs has not read it.
        with contextlib.suppress(ConfigError):
            for entry in (entry for document in read_documents(file)[:1] for entry in document.pairs()):
                if entry.key == "shutdownGracePeriod":
                    sources[entry.key] = original if entry.value and entry.duration() else None
                elif entry.key == "shutdownGracePeriodByPodPriority":
                    sources[entry.key] = original if any(map(_has_time, entry.items())) else None
                elif entry.key == "featureGates" and (gate := entry.mapping().get(_GATE)):
                    gate_open = gate.boolean()
    for gate_flag in ",".join(settings.kubelet_values("feature-gates")).split(","):
        name, _, value = gate_flag.partition("=")
        if name.strip() == _GATE:
            gate_open = BOOLEANS.get(value.strip().lower(), True)
    return next(filter(None, sources.values()), None) if gate_open else None


def _has_time(group: YamlNode) -> bool:
    return any(entry.key == "shutdownGracePeriodSeconds" and entry.value != "0" for entry in group.pairs())


def _config_files(settings: Settings, data_dir: Path) -> list[tuple[Path, Path]]:
    """Lists each file that kubelet reads, in order, with the file that it was copied from.

    At each start, k3s copies `config=` and `config-dir=` into its own drop-in directory. Older releases
    pass both to kubelet instead, which applies them in the same order.
    """
    directory = real_path(data_dir / "agent/etc/kubelet.conf.d")
    originals: dict[Path, Path] = {}
    if config := settings.kubelet_value("config"):
        originals[directory / "10-cli-config.conf"] = settings.path(config)
    if config_dir := settings.kubelet_value("config-dir"):
        source = settings.path(config_dir)
        for file in source.rglob("*.conf"):
            originals[directory / "20-cli-config-dir" / file.relative_to(source)] = file
    originals = {copy: original for copy, original in originals.items() if not original.is_relative_to(directory)}
    present = set(directory.rglob("*.conf"))
    return [
        (file if file in present else originals[file], originals.get(file, file))
        for file in sorted(present | originals.keys())
    ]
