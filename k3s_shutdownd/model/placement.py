"""The scheduler's rules for where a pod may run, as far as they go by a node's own labels and taints."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Taint:
    key: str
    effect: str
    value: str = ""


@dataclass(frozen=True)
class Toleration:
    key: str = ""
    effect: str = ""
    value: str | None = ""
    """None for any."""
    seconds: int | None = None

    def covers(self, taint: Taint) -> bool:
        return self.key in ("", taint.key) and self.effect in ("", taint.effect) and self.value in (None, taint.value)


@dataclass(frozen=True)
class Requirement:
    key: str | None
    """A label's. None stands for the node's name."""
    operator: str
    values: tuple[str, ...] = ()

    def holds(self, name: str, labels: Mapping[str, str]) -> bool:
        value = name if self.key is None else labels.get(self.key)
        match self.operator:
            case "In" | "NotIn":
                return (value in self.values) is (self.operator == "In")
            case "Exists" | "DoesNotExist":
                return (value is not None) is (self.operator == "Exists")
        try:
            difference = int(value or "") - int(self.values[0])
        except (ValueError, IndexError):
            return False
        return difference > 0 if self.operator == "Gt" else difference < 0


@dataclass(frozen=True)
class Affinity:
    """A node must meet every requirement of one term."""

    terms: tuple[tuple[Requirement, ...], ...]

    def admits(self, name: str, labels: Mapping[str, str]) -> bool:
        return any(term and all(each.holds(name, labels) for each in term) for term in self.terms)


@dataclass(frozen=True)
class ClaimedVolume:
    affinity: Affinity | None = None
    attaches_to_one_node: bool = False
    """Kubernetes lets no pod on another node use it until this node has let go. An access mode alone doesn't."""
    host_path: str | None = None
    """Of a `hostPath` or `local` volume."""
    names: frozenset[str] = frozenset()
    """By which kubelet knows it: in `volumesInUse`, or as a part of a mount's path."""

    def is_meant_by(self, name_or_path: str) -> bool:
        return name_or_path in self.names or not self.names.isdisjoint(name_or_path.split("/")[-2:])


def volume_from_api(claim: Mapping[str, Any], volume: Mapping[str, Any], *, driver_attaches: bool) -> ClaimedVolume:
    """`driver_attaches` is the `attachRequired` of its CSI driver, if it has one."""
    spec, names = volume["spec"], {claim["spec"]["volumeName"]}
    if csi := spec.get("csi"):
        handle = csi["volumeHandle"]
        names |= {f"kubernetes.io/csi/{csi['driver']}^{handle}", hashlib.sha256(handle.encode()).hexdigest()}
    # The attach controller goes by the volume's modes, and the scheduler by the claim's.
    is_attached = driver_attaches or "iscsi" in spec or "fc" in spec
    is_for_many = not {"ReadWriteMany", "ReadOnlyMany"}.isdisjoint(spec.get("accessModes", ()))
    is_for_one_pod = "ReadWriteOncePod" in claim["spec"].get("accessModes", ())
    required = spec.get("nodeAffinity", {}).get("required")
    return ClaimedVolume(
        affinity=affinity_from_api(required) if required else None,
        attaches_to_one_node=is_for_one_pod or (is_attached and not is_for_many),
        host_path=(spec.get("hostPath") or spec.get("local") or {}).get("path"),
        names=frozenset(names),
    )


def affinity_from_api(selector: Mapping[str, Any]) -> Affinity:
    def requirements(term: Mapping[str, Any]) -> tuple[Requirement, ...]:
        keyed = [(each["key"], each) for each in term.get("matchExpressions", ())]
        named = [(None, each) for each in term.get("matchFields", ())]
        return tuple(Requirement(key, each["operator"], tuple(each.get("values", ()))) for key, each in keyed + named)

    return Affinity(tuple(map(requirements, selector.get("nodeSelectorTerms") or ())))


def affinities_of_pod(spec: Mapping[str, Any]) -> Sequence[Affinity]:
    """Its node selector and its required node affinity."""
    labels = tuple(Requirement(key, "In", (value,)) for key, value in spec.get("nodeSelector", {}).items())
    required = spec.get("affinity", {}).get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution")
    return (*([Affinity((labels,))] if labels else ()), *([affinity_from_api(required)] if required else ()))


def toleration_from_api(fields: Mapping[str, Any]) -> Toleration:
    value = None if fields.get("operator") == "Exists" else fields.get("value", "")
    return Toleration(fields.get("key", ""), fields.get("effect", ""), value, fields.get("tolerationSeconds"))
