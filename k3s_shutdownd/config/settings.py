"""This module knows the keys of our configuration files, and turns documents into a Config and back."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.config import Config, Hook, InfrastructureRule, PriorityGroup, Role, Switch
from k3s_shutdownd.core.errors import ConfigError
from k3s_shutdownd.core.text import format_duration
from k3s_shutdownd.host.yaml_files import BOOLEANS, YamlNode, nearest

DEFAULT = "default"
_HOOKS = {
    "beforeDrain": "before_drain",
    "afterDrain": "after_drain",
    "beforeReboot": "before_reboot",
    "afterReturn": "after_return",
    "rebootFailed": "reboot_failed",
}
_OF_K3S = re.compile(r"[a-z-]+-arg")
_OF_KUBELET = re.compile(
    r"apiVersion|featureGates|maxPods|eviction|image(GC|M)|(system|kube)Reserved|cgroup|cluster(DNS|Domain)|container"
    r"|failSwapOn|memory|cpu|authentication|authorization|nodeStatus|staticPod|serializeImagePulls|podPidsLimit"
)
_NEAR_MISS = 0.75
"""None of kubelet's own keys is this similar to one of ours."""


def kubelet_period(node: YamlNode) -> float:
    seconds = node.duration()
    if 0 < seconds < 1:
        raise node.error("must be 0s or at least 1s")
    return seconds


def priority_groups(node: YamlNode) -> tuple[PriorityGroup, ...]:
    entries = [item.record(["priority", "shutdownGracePeriodSeconds"]) for item in node.items()]
    return tuple(
        PriorityGroup(
            priority=entry["priority"].integer(-(2**31), 2**31 - 1),
            seconds=entry["shutdownGracePeriodSeconds"].integer(0, timeouts.LONGEST),
        )
        for entry in entries
    )


def switch(node: YamlNode) -> Switch:
    if node.keyword in BOOLEANS:
        return Switch.ALWAYS if node.boolean() else Switch.NEVER
    return node.choice(Switch)


def absolute_path(node: YamlNode) -> str:
    if not node.word().startswith("/"):
        raise node.error("must be an absolute path")
    return node.word()


def service_name(node: YamlNode) -> str:
    name = node.word().removesuffix(".service")
    if not re.fullmatch(r"[\w:.@\\-]+", name, re.ASCII):
        raise node.error("must be the name of a systemd service, such as k3s.service")
    return f"{name}.service"


def rules(node: YamlNode) -> tuple[InfrastructureRule, ...]:
    return tuple(_rule(item) for item in node.items())


def hooks(node: YamlNode) -> tuple[Hook, ...]:
    return tuple(_hook(item) for item in node.items())


def _rule(node: YamlNode) -> InfrastructureRule:
    entry = node.record(["name"], ["role", "labels", "container", "namespace"])
    labels = entry["labels"].mapping() if "labels" in entry else {}
    rule = InfrastructureRule(
        name=entry["name"].word(),
        role=entry["role"].choice(Role) if "role" in entry else InfrastructureRule.role,
        labels=tuple((key, value.text()) for key, value in labels.items()),
        container=entry["container"].word() if "container" in entry else None,
        namespace=entry["namespace"].word() if "namespace" in entry else None,
    )
    if not (rule.labels or rule.container or rule.namespace):
        raise node.error("has an entry that would match every pod; give it labels, a container or a namespace")
    return rule


def _hook(node: YamlNode) -> Hook:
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
    """Returns the program that the command begins with, or None if only a shell could tell."""
    try:
        words = shlex.split(script, comments=True)
    except ValueError:
        return None
    program = next((word for word in words if not re.fullmatch(r"\w+=[^(`{]*", word)), "")
    return program if re.fullmatch(r"[\w./+-]*\w", program) else None


@dataclass(frozen=True)
class _Setting:
    field: str
    read: Callable[[YamlNode], Any]


_SETTINGS = {
    "shutdownGracePeriod": _Setting("grace_period", kubelet_period),
    "shutdownGracePeriodCriticalPods": _Setting("critical_grace_period", kubelet_period),
    "shutdownGracePeriodByPodPriority": _Setting("priority_groups", priority_groups),
    "cleanupGracePeriod": _Setting("cleanup_grace_period", lambda node: node.duration(at_least=5)),
    "disruptionBudgetTimeout": _Setting("disruption_budget_timeout", YamlNode.duration),
    "handOverTimeout": _Setting("hand_over_timeout", YamlNode.duration),
    "jobCompletionTimeout": _Setting("job_completion_timeout", YamlNode.duration),
    "stopInPlace": _Setting("stop_in_place", switch),
    "deferNotReady": _Setting("defer_not_ready", switch),
    "orderByConnections": _Setting("order_by_connections", YamlNode.boolean),
    "infrastructure": _Setting("infrastructure", rules),
    **{f"hooks.{key}": _Setting(field, hooks) for key, field in _HOOKS.items()},
    "stayCordoned": _Setting("stay_cordoned", YamlNode.boolean),
    "observeOnly": _Setting("observe_only", YamlNode.boolean),
    "metricsDirectory": _Setting("metrics_directory", absolute_path),
    "k3sUnit": _Setting("k3s_unit", service_name),
    "k3sDataDirectory": _Setting("k3s_data_directory", absolute_path),
    "kubeletDirectory": _Setting("kubelet_directory", absolute_path),
}


def build_config(documents: Iterable[YamlNode]) -> tuple[Config, dict[str, str]]:
    """Applies the documents in order. Also returns, for each key of `describe`, where it was set."""
    fields: dict[str, Any] = {}
    places: dict[str, list[str]] = {}
    for document in documents:
        for key, node, appends in _assignments(document):
            setting = _SETTINGS[key]
            if appends:
                if not isinstance(getattr(Config, setting.field), tuple):
                    raise node.error("can't append, because the setting is not a list")
                fields[setting.field] = fields.get(setting.field, ()) + setting.read(node)
                places.setdefault(key, []).append(node.origin)
            # For kubelet, a period of 0s turns the feature off, so every dump of its configuration has one.
            elif node.value is None or (key == "shutdownGracePeriod" and node.duration() == 0):
                fields.pop(setting.field, None)
                places.pop(key, None)
            else:
                fields[setting.field] = setting.read(node)
                places[key] = [node.origin]
    config = Config(**fields)
    _check_periods(config, places)
    places["hooks"] = [place for key in _HOOKS for place in places.get(f"hooks.{key}", [])]
    return config, {key: ", ".join(places.get(key, [])) or DEFAULT for key in describe(config)}


def describe(config: Config, *, with_commands: bool = False) -> dict[str, Any]:
    """Returns every key with its effective value, or None where it has none.

    With commands, it reads back as the same Config.
    """

    def hook(hook: Hook) -> dict[str, Any]:
        shown = {"name": hook.name, "timeout": format_duration(hook.timeout)}
        return {**shown, "command": list(hook.argv)} if with_commands else shown

    return {
        "shutdownGracePeriod": None if config.priority_groups else format_duration(config.grace_period),
        "shutdownGracePeriodCriticalPods": format_duration(config.critical_grace_period),
        "shutdownGracePeriodByPodPriority": [
            {"priority": group.priority, "shutdownGracePeriodSeconds": int(group.seconds)}
            for group in config.priority_groups
        ],
        "cleanupGracePeriod": format_duration(config.cleanup_grace_period),
        "disruptionBudgetTimeout": format_duration(config.disruption_budget_timeout),
        "handOverTimeout": format_duration(config.hand_over_timeout),
        "jobCompletionTimeout": format_duration(config.job_completion_timeout),
        "stopInPlace": config.stop_in_place.value,
        "deferNotReady": config.defer_not_ready.value,
        "orderByConnections": config.order_by_connections,
        "infrastructure": [
            {
                "name": rule.name,
                "role": rule.role.value,
                "labels": dict(rule.labels),
                "container": rule.container,
                "namespace": rule.namespace,
            }
            for rule in config.infrastructure
        ],
        "hooks": {key: list(map(hook, getattr(config, field))) for key, field in _HOOKS.items()},
        "stayCordoned": config.stay_cordoned,
        "observeOnly": config.observe_only,
        "metricsDirectory": config.metrics_directory,
        "k3sUnit": config.k3s_unit,
        "k3sDataDirectory": config.k3s_data_directory,
        "kubeletDirectory": config.kubelet_directory,
    }


def _assignments(document: YamlNode) -> Iterator[tuple[str, YamlNode, bool]]:
    """Yields each setting in a document: its key, its value, and whether it appends."""
    entries = document.mapping()
    from_kubelet = "kind" in entries and entries["kind"].value == "KubeletConfiguration"
    if list(entries) == ["kubeletconfig"]:  # kubelet's /configz endpoint wraps it so.
        entries, from_kubelet = entries["kubeletconfig"].mapping(), True
    for written, node in entries.items():
        key = written.removesuffix("+")
        if key == "hooks":
            yield from _hook_assignments(node, appends=key != written)
        elif key in _SETTINGS:
            yield key, node, key != written
        elif nearest(key, [*_SETTINGS, "hooks"], cutoff=_NEAR_MISS):
            raise node.unknown_key([*_SETTINGS, "hooks"])
        elif not from_kubelet:
            raise _foreign_key(key, node)


def _foreign_key(key: str, node: YamlNode) -> ConfigError:
    if _OF_K3S.fullmatch(key):
        return node.error("belongs in k3s's own config.yaml; here, give shutdownGracePeriod as a key of its own")
    if _OF_KUBELET.match(key):
        return node.error("looks like kubelet's; remove it, or add `kind: KubeletConfiguration` to have it ignored")
    return node.unknown_key([*_SETTINGS, "hooks"])


def _hook_assignments(hooks: YamlNode, *, appends: bool) -> Iterator[tuple[str, YamlNode, bool]]:
    """The lists are separate settings, so a drop-in that gives one keeps the others. Giving none clears them all."""
    for written, node in (hooks.mapping() or dict.fromkeys(_HOOKS, replace(hooks, value=None))).items():
        key = written.removesuffix("+")
        if key not in _HOOKS:
            raise node.unknown_key(list(_HOOKS))
        yield f"hooks.{key}", node, appends or key != written


def _check_periods(config: Config, places: dict[str, list[str]]) -> None:
    """Applies kubelet's rules for its three keys."""
    total, critical, groups = (f"shutdownGracePeriod{suffix}" for suffix in ("", "CriticalPods", "ByPodPriority"))
    if config.priority_groups and (total in places or config.critical_grace_period):
        other = total if total in places else critical
        raise ConfigError(
            f"{places[groups][-1]}: {groups} can't be combined with {other} ({places[other][-1]}); "
            "remove one of them, or set the period to 0s"
        )
    if config.critical_grace_period > config.grace_period:
        raise ConfigError(
            f"{places[critical][-1]}: {critical} is a part of {total}, "
            f"so it can't be longer than {format_duration(config.grace_period)}"
        )
