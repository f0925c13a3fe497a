"""The keys of our configuration files: from documents to a Config, and back."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from k3s_shutdownd.config import values
from k3s_shutdownd.model.config import Config, Hook
from k3s_shutdownd.model.document import Node, nearest
from k3s_shutdownd.model.durations import format_duration
from k3s_shutdownd.model.errors import ConfigError

DEFAULT = "default"


@dataclass(frozen=True)
class _Setting:
    field: str
    read: Callable[[Node], Any]


_SETTINGS = {
    "shutdownGracePeriod": _Setting("grace_period", values.kubelet_period),
    "shutdownGracePeriodCriticalPods": _Setting("critical_grace_period", values.kubelet_period),
    "shutdownGracePeriodByPodPriority": _Setting("priority_groups", values.priority_groups),
    "cleanupGracePeriod": _Setting("cleanup_grace_period", lambda node: node.duration(at_least=5)),
    "disruptionBudgetTimeout": _Setting("disruption_budget_timeout", Node.duration),
    "handOverTimeout": _Setting("hand_over_timeout", Node.duration),
    "jobCompletionTimeout": _Setting("job_completion_timeout", Node.duration),
    "stopInPlace": _Setting("stop_in_place", values.switch),
    "deferNotReady": _Setting("defer_not_ready", values.switch),
    "orderByConnections": _Setting("order_by_connections", Node.boolean),
    "infrastructure": _Setting("infrastructure", values.rules),
    "hooks.beforeDrain": _Setting("before_drain", values.hooks),
    "hooks.afterDrain": _Setting("after_drain", values.hooks),
    "stayCordoned": _Setting("stay_cordoned", Node.boolean),
    "observeOnly": _Setting("observe_only", Node.boolean),
    "metricsDirectory": _Setting("metrics_directory", values.absolute_path),
    "k3sUnit": _Setting("k3s_unit", values.service_name),
    "k3sDataDirectory": _Setting("k3s_data_directory", values.absolute_path),
    "kubeletDirectory": _Setting("kubelet_directory", values.absolute_path),
}
_HOOK_KEYS = ("beforeDrain", "afterDrain")
_OF_K3S = re.compile(r"[a-z-]+-arg")
_OF_KUBELET = re.compile(
    r"apiVersion|featureGates|maxPods|eviction|image(GC|M)|(system|kube)Reserved|cgroup|cluster(DNS|Domain)|container"
    r"|failSwapOn|memory|cpu|authentication|authorization|nodeStatus|staticPod|serializeImagePulls|podPidsLimit"
)
_NEAR_MISS = 0.75
"""None of kubelet's own keys is this similar to one of ours."""


def build_config(documents: Iterable[Node]) -> tuple[Config, dict[str, str]]:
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
    places["hooks"] = [place for key in _HOOK_KEYS for place in places.get(f"hooks.{key}", [])]
    return config, {key: ", ".join(places.get(key, [])) or DEFAULT for key in describe(config)}


def describe(config: Config, *, with_commands: bool = False) -> dict[str, Any]:
    """Every key with its effective value, None where it has none. With commands, it reads back as the same Config."""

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
        "hooks": {
            "beforeDrain": [hook(each) for each in config.before_drain],
            "afterDrain": [hook(each) for each in config.after_drain],
        },
        "stayCordoned": config.stay_cordoned,
        "observeOnly": config.observe_only,
        "metricsDirectory": config.metrics_directory,
        "k3sUnit": config.k3s_unit,
        "k3sDataDirectory": config.k3s_data_directory,
        "kubeletDirectory": config.kubelet_directory,
    }


def _assignments(document: Node) -> Iterator[tuple[str, Node, bool]]:
    """Each setting in a document: its key, its value, and whether it appends."""
    entries = document.mapping()
    from_kubelet = "kind" in entries and entries["kind"].value == "KubeletConfiguration"
    if list(entries) == ["kubeletconfig"]:  # as kubelet's /configz endpoint wraps it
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


def _foreign_key(key: str, node: Node) -> ConfigError:
    if _OF_K3S.fullmatch(key):
        return node.error("belongs in k3s's own config.yaml; here, give shutdownGracePeriod as a key of its own")
    if _OF_KUBELET.match(key):
        return node.error("looks like kubelet's; remove it, or add `kind: KubeletConfiguration` to have it ignored")
    return node.unknown_key([*_SETTINGS, "hooks"])


def _hook_assignments(hooks: Node, *, appends: bool) -> Iterator[tuple[str, Node, bool]]:
    """The two lists are separate settings, so a drop-in that gives one keeps the other. Giving neither clears both."""
    for written, node in (hooks.mapping() or dict.fromkeys(_HOOK_KEYS, replace(hooks, value=None))).items():
        key = written.removesuffix("+")
        if key not in _HOOK_KEYS:
            raise node.unknown_key(_HOOK_KEYS)
        yield f"hooks.{key}", node, appends or key != written


def _check_periods(config: Config, places: dict[str, list[str]]) -> None:
    """kubelet's rules for its three keys."""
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
