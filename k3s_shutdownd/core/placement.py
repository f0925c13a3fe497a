"""These are the scheduler's rules for where a pod may run, as far as they go by a node's own labels and taints."""

from collections.abc import Mapping
from dataclasses import dataclass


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
    """None matches any value."""
    seconds: int | None = None

    def covers(self, taint: Taint) -> bool:
        return self.key in ("", taint.key) and self.effect in ("", taint.effect) and self.value in (None, taint.value)


@dataclass(frozen=True)
class Requirement:
    key: str | None
    """This is a label's key. None stands for the node's name."""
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
    """This is the path of a `hostPath` or `local` volume."""
    driver: str | None = None
    handle: str | None = None
    """These two are the name of its CSI driver, and that driver's name for it."""
    names: frozenset[str] = frozenset()
    """kubelet knows it by these names, in `volumesInUse` or as a part of a mount's path."""

    def is_meant_by(self, name_or_path: str) -> bool:
        return name_or_path in self.names or not self.names.isdisjoint(name_or_path.split("/")[-2:])
