"""These are the effective settings. Times are in seconds."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum

from k3s_shutdownd.core.installation import Location
from k3s_shutdownd.core.pods import CRITICAL_PRIORITY, Pod


class Role(str, Enum):
    STORAGE = "storage"
    FILE_SERVER = "file-server"
    DRIVER = "driver"
    DNS = "dns"
    NETWORK = "network"


@dataclass(frozen=True)
class InfrastructureRule:
    """A rule matches a pod that has everything the rule gives: all its labels, its container and its namespace."""

    name: str
    role: Role = Role.STORAGE
    labels: tuple[tuple[str, str], ...] = ()
    container: str | None = None
    namespace: str | None = None

    def matches(self, pod: Pod) -> bool:
        return (
            all(pod.labels.get(key) == value for key, value in self.labels)
            and (self.container is None or self.container in pod.container_names)
            and self.namespace in (None, pod.namespace)
        )


class Switch(str, Enum):
    AUTO = "auto"
    ALWAYS = "always"
    NEVER = "never"

    def resolve(self, detected: bool) -> bool:
        return detected if self is Switch.AUTO else self is Switch.ALWAYS


@dataclass(frozen=True)
class PriorityGroup:
    """This is one entry of kubelet's `shutdownGracePeriodByPodPriority`."""

    priority: int
    seconds: float


@dataclass(frozen=True)
class Hook:
    """A hook is an operator's command. Only its name is ever shown, because its arguments may hold secrets."""

    name: str
    argv: tuple[str, ...]
    timeout: float = 30


@dataclass(frozen=True)
class Config:
    grace_period: float = 120
    critical_grace_period: float = 0
    priority_groups: tuple[PriorityGroup, ...] = ()
    cleanup_grace_period: float = 30
    disruption_budget_timeout: float = 20
    hand_over_timeout: float = 45
    job_completion_timeout: float = 0
    stop_in_place: Switch = Switch.AUTO
    defer_not_ready: Switch = Switch.AUTO
    order_by_connections: bool = True
    infrastructure: tuple[InfrastructureRule, ...] = ()
    before_drain: tuple[Hook, ...] = ()
    after_drain: tuple[Hook, ...] = ()
    before_reboot: tuple[Hook, ...] = ()
    after_return: tuple[Hook, ...] = ()
    reboot_failed: tuple[Hook, ...] = ()
    stay_cordoned: bool = False
    observe_only: bool = False
    metrics_directory: str | None = None
    k3s_unit: str | None = None
    k3s_data_directory: str | None = None
    kubelet_directory: str | None = None

    @property
    def k3s(self) -> Location:
        return Location(self.k3s_unit, None, self.k3s_data_directory, self.kubelet_directory)

    @property
    def pod_seconds(self) -> float:
        """Returns the time for all pods together. As in kubelet, a list of groups replaces the single period."""
        return sum(group.seconds for group in self.priority_groups) if self.priority_groups else self.grace_period

    @property
    def groups(self) -> list[PriorityGroup]:
        """Returns kubelet's priority groups, lowest first."""
        if self.priority_groups:
            return sorted(self.priority_groups, key=lambda group: group.priority)
        if critical := self.critical_grace_period:
            return [PriorityGroup(0, self.grace_period - critical), PriorityGroup(CRITICAL_PRIORITY, critical)]
        return [PriorityGroup(0, self.grace_period)]

    def group_of(self, priority: int) -> PriorityGroup:
        """Returns the highest group not above the priority, or the first if all are."""
        groups = self.groups
        return next((group for group in reversed(groups) if group.priority <= priority), groups[0])

    def with_periods(self, seconds_of: Callable[[PriorityGroup], float]) -> "Config":
        """Returns the same groups, with other times."""
        groups = [replace(group, seconds=seconds_of(group)) for group in self.groups]
        if self.priority_groups:
            return replace(self, priority_groups=tuple(groups))
        critical = groups[-1].seconds if self.critical_grace_period else 0
        return replace(self, grace_period=sum(group.seconds for group in groups), critical_grace_period=critical)

    @property
    def digest(self) -> str:
        """Tells whether two processes have read the same values, without showing any."""
        return f"{zlib.crc32(ascii(self).encode()):08x}"

    @property
    def total_seconds(self) -> float:
        return self.pod_seconds + self.cleanup_grace_period
