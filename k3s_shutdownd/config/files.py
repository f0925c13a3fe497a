"""This module loads our configuration, falls back on the last good values, and warns of settings that can't work."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from k3s_shutdownd.config.settings import build_config, describe, first_program
from k3s_shutdownd.core.config import Config, Hook, InfrastructureRule
from k3s_shutdownd.core.errors import ConfigError, StoreError
from k3s_shutdownd.core.text import format_duration
from k3s_shutdownd.host.files import replace_file
from k3s_shutdownd.host.systemd import SYSTEMD_PATH
from k3s_shutdownd.host.yaml_files import read_documents, with_drop_ins
from k3s_shutdownd.store.paths import Paths

FORMAT_VERSION = 1
TEXTFILE_COLLECTORS = (Path("/var/lib/prometheus/node-exporter"), Path("/var/lib/node_exporter/textfile_collector"))

_NAME = re.compile(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?")
_LABEL = re.compile(r"[\w./-]*", re.ASCII)
_SHELL_OPERATORS = {"|", "&&", "||", ">", ">>", "2>&1"}


@dataclass(frozen=True)
class Loaded:
    config: Config
    origins: dict[str, str]
    """This gives `file:line` or `default` for each key. A list that several files add to names them all."""
    problem: str | None = None
    """This says why the files weren't used, and what is in force instead."""


def load_config(paths: Paths, *, remember: bool = False, collectors: Sequence[Path] = TEXTFILE_COLLECTORS) -> Loaded:
    """Always gives a Config, so that a typing mistake can't leave the node unprotected. May raise PermissionError."""
    last_good = paths.state / "last-good-config.json"
    try:
        loaded = _read_all(paths)
    except ConfigError as error:
        loaded = _fall_back(last_good, error)
    if remember and not loaded.problem:
        _remember(last_good, loaded.config)
    # Unlike Path.is_dir, os.path.isdir doesn't raise for a directory that we may not enter.
    metrics = loaded.config.metrics_directory or next(filter(os.path.isdir, collectors), paths.runtime)
    return replace(loaded, config=replace(loaded.config, metrics_directory=str(metrics)))


def validate_file(path: Path) -> Config:
    """Reads one file without its drop-ins."""
    config, _ = build_config(read_documents(path))
    return config


def validate_all(paths: Paths) -> Config:
    return _read_all(paths).config


def _read_all(paths: Paths) -> Loaded:
    return Loaded(
        *build_config([document for file in with_drop_ins(paths.config) for document in read_documents(file)])
    )


def _remember(path: Path, config: Config) -> None:
    defaults = describe(Config())
    settings = {key: value for key, value in describe(config, with_commands=True).items() if value != defaults[key]}
    text = json.dumps({"formatVersion": FORMAT_VERSION, "settings": settings}, indent=2, ensure_ascii=False)
    with contextlib.suppress(StoreError):
        replace_file(path, text + "\n", durable=True)


def _fall_back(last_good: Path, error: ConfigError) -> Loaded:
    with contextlib.suppress(ConfigError):
        # JSON is YAML, so the saved values pass the same checks as the files that they came from.
        for document in read_documents(last_good):
            saved = document.record(["formatVersion", "settings"])
            if saved["formatVersion"].value == str(FORMAT_VERSION):
                return Loaded(*build_config([saved["settings"]]), f"{error}. The last good values are in force.")
    return Loaded(*build_config([]), f"{error}. The defaults are in force.")


def warnings_about(config: Config) -> list[str]:
    """None of them quotes a command, which may hold a secret."""
    in_a_shutdown = (*config.before_drain, *config.after_drain)
    hooks = (*in_a_shutdown, *config.before_reboot, *config.after_return, *config.reboot_failed)
    return [
        *(f"the hook {hook.name} {warning_text}" for hook in hooks for warning_text in _about_command(hook)),
        *(f"the hook {hook.name} {text}" for hook in in_a_shutdown for text in _about_timeout(hook, config)),
        *(
            f"the rule {rule.name} {warning_text}"
            for rule in config.infrastructure
            for warning_text in _about_rule(rule)
        ),
    ]


def _about_command(hook: Hook) -> Iterator[str]:
    program, *arguments = hook.argv
    if hook.argv[:2] == ("/bin/sh", "-c") and len(arguments) > 1:
        first = first_program(arguments[1])
        if first and "PATH" not in arguments[1] and not _is_known_to_the_shell(first):
            yield "runs a program that isn't installed, or isn't on a service's PATH"
    elif not _is_installed(program) and " " in program.strip():
        shape = "is a list of shell lines" if arguments else "has its program and arguments in one list item"
        yield f"{shape}; write the command as one string, without brackets or dashes"
    elif not _is_installed(program):
        yield "runs a program that isn't installed, or isn't on a service's PATH"
    elif _SHELL_OPERATORS.intersection(arguments) or any(map(_is_a_command, arguments[:1])):
        yield "has shell syntax in a list, which no shell reads; write the command as one string"


def _about_timeout(hook: Hook, config: Config) -> Iterator[str]:
    if hook.timeout > max(config.total_seconds, Hook.timeout):
        limit = format_duration(config.total_seconds)
        yield f"has a timeout above the deadline of {limit}; raise shutdownGracePeriod, or lower it"


def _about_rule(rule: InfrastructureRule) -> Iterator[str]:
    for key, value in (("namespace", rule.namespace), ("container", rule.container)):
        if value and not _NAME.fullmatch(value):
            yield f"can match no pod: its {key} must be one exact name, with no wildcard"
    if not all(_LABEL.fullmatch(part) for label in rule.labels for part in label):
        yield "can match no pod: its labels must be exact, with no wildcard or operator"


def _is_a_command(argument: str) -> bool:
    """Spots a list of whole commands, as in `[sync, sleep 5]`.

    A program that takes a command is given it after an option.
    """
    return " " in argument.strip() and _is_installed(argument.split()[0])


def _is_installed(program: str) -> bool:
    return shutil.which(program, path=SYSTEMD_PATH) is not None


def _is_known_to_the_shell(word: str) -> bool:
    """A program may be a keyword or a builtin. This runs nothing of the hook."""
    argv = ["/bin/sh", "-c", 'command -v -- "$0"', word]
    return subprocess.run(argv, env={"PATH": SYSTEMD_PATH}, cwd="/", capture_output=True, check=False).returncode == 0
