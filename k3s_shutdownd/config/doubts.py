"""Settings that are valid and can't work. Earlier releases accept them, so they are warnings."""

import re
import shutil
import subprocess
from collections.abc import Iterator

from k3s_shutdownd.config.values import first_program
from k3s_shutdownd.k3s.containerd import SYSTEMD_PATH
from k3s_shutdownd.model.config import Config, Hook
from k3s_shutdownd.model.durations import format_duration
from k3s_shutdownd.model.infrastructure import Rule

_NAME = re.compile(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?")
_LABEL = re.compile(r"[\w./-]*", re.ASCII)
_SHELL_OPERATORS = {"|", "&&", "||", ">", ">>", "2>&1"}


def doubts_about(config: Config) -> list[str]:
    """None of them quotes a command, which may hold a secret."""
    hooks = (*config.before_drain, *config.after_drain)
    return [
        *(f"the hook {hook.name} {doubt}" for hook in hooks for doubt in _about_hook(hook, config)),
        *(f"the rule {rule.name} {doubt}" for rule in config.infrastructure for doubt in _about_rule(rule)),
    ]


def _about_hook(hook: Hook, config: Config) -> Iterator[str]:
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
    if hook.timeout > max(config.total_seconds, Hook.timeout):
        limit = format_duration(config.total_seconds)
        yield f"has a timeout above the deadline of {limit}; raise shutdownGracePeriod, or lower it"


def _about_rule(rule: Rule) -> Iterator[str]:
    for key, value in (("namespace", rule.namespace), ("container", rule.container)):
        if value and not _NAME.fullmatch(value):
            yield f"can match no pod: its {key} must be one exact name, with no wildcard"
    if not all(_LABEL.fullmatch(part) for label in rule.labels for part in label):
        yield "can match no pod: its labels must be exact, with no wildcard or operator"


def _is_a_command(argument: str) -> bool:
    """As in `[sync, sleep 5]`. A program that takes a command is given it after an option."""
    return " " in argument.strip() and _is_installed(argument.split()[0])


def _is_installed(program: str) -> bool:
    return shutil.which(program, path=SYSTEMD_PATH) is not None


def _is_known_to_the_shell(word: str) -> bool:
    """It may be a keyword or a builtin. This runs nothing of the hook."""
    argv = ["/bin/sh", "-c", 'command -v -- "$0"', word]
    return subprocess.run(argv, env={"PATH": SYSTEMD_PATH}, cwd="/", capture_output=True, check=False).returncode == 0
