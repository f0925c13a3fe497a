"""How each kind of value in our configuration is read."""

import re
import shlex
from pathlib import PurePosixPath

from k3s_shutdownd.model.config import Hook, PriorityGroup, Switch
from k3s_shutdownd.model.document import BOOLEANS, Node
from k3s_shutdownd.model.durations import LONGEST
from k3s_shutdownd.model.infrastructure import Role, Rule


def kubelet_period(node: Node) -> float:
    seconds = node.duration()
    if 0 < seconds < 1:
        raise node.error("must be 0s or at least 1s")
    return seconds


def priority_groups(node: Node) -> tuple[PriorityGroup, ...]:
    entries = [item.record(["priority", "shutdownGracePeriodSeconds"]) for item in node.items()]
    return tuple(
        PriorityGroup(
            priority=entry["priority"].integer(-(2**31), 2**31 - 1),
            seconds=entry["shutdownGracePeriodSeconds"].integer(0, LONGEST),
        )
        for entry in entries
    )


def switch(node: Node) -> Switch:
    if node.keyword in BOOLEANS:
        return Switch.ALWAYS if node.boolean() else Switch.NEVER
    return node.choice(Switch)


def absolute_path(node: Node) -> str:
    if not node.word().startswith("/"):
        raise node.error("must be an absolute path")
    return node.word()


def service_name(node: Node) -> str:
    name = node.word().removesuffix(".service")
    if not re.fullmatch(r"[\w:.@\\-]+", name, re.ASCII):
        raise node.error("must be the name of a systemd service, such as k3s.service")
    return f"{name}.service"


def rules(node: Node) -> tuple[Rule, ...]:
    return tuple(_rule(item) for item in node.items())


def hooks(node: Node) -> tuple[Hook, ...]:
    return tuple(_hook(item) for item in node.items())


def _rule(node: Node) -> Rule:
    entry = node.record(["name"], ["role", "labels", "container", "namespace"])
    labels = entry["labels"].mapping() if "labels" in entry else {}
    rule = Rule(
        name=entry["name"].word(),
        role=entry["role"].choice(Role) if "role" in entry else Rule.role,
        labels=tuple((key, value.text()) for key, value in labels.items()),
        container=entry["container"].word() if "container" in entry else None,
        namespace=entry["namespace"].word() if "namespace" in entry else None,
    )
    if not (rule.labels or rule.container or rule.namespace):
        raise node.error("has an entry that would match every pod; give it labels, a container or a namespace")
    return rule


def _hook(node: Node) -> Hook:
    if isinstance(node.value, str):
        raise node.error("has an entry without command; write it as `- command: ...`")
    entry = node.record(["command"], ["name", "timeout"])
    command = entry["command"]
    if isinstance(command.value, tuple):
        argv = tuple(argument.text() for argument in command.items())
        program = argv[0] if argv else ""
    else:
        argv = ("/bin/sh", "-c", command.text())
        program = command.text()
    if not program.strip():
        raise command.error("can't be empty")
    return Hook(
        name=entry["name"].word() if "name" in entry else _program_name(program),
        argv=argv,
        timeout=entry["timeout"].duration(at_least=1) if "timeout" in entry else Hook.timeout,
    )


def _program_name(script: str) -> str:
    """The name is logged, so it must be neither a leading `TOKEN=secret` nor any other piece of shell syntax."""
    return PurePosixPath(first_program(script) or "sh").name


def first_program(script: str) -> str | None:
    """None if only a shell could tell."""
    try:
        words = shlex.split(script, comments=True)
    except ValueError:
        return None
    program = next((word for word in words if not re.fullmatch(r"\w+=[^(`{]*", word)), "")
    return program if re.fullmatch(r"[\w./+-]*\w", program) else None
