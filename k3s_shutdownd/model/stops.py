"""What the plan says of one pod."""

from collections.abc import Sequence
from dataclasses import dataclass

from k3s_shutdownd.model.classes import PodClass, Verdict
from k3s_shutdownd.model.config import PriorityGroup
from k3s_shutdownd.model.infrastructure import Layer, layer_of
from k3s_shutdownd.model.methods import Method, Purpose
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.model.turns import grace_within


@dataclass(frozen=True)
class HandOver:
    """The pod serves until its Services have a ready endpoint on another node."""

    is_orphaned: bool
    """It is taken out of its ReplicaSet, to start a replacement. If not, the eviction of its siblings starts one."""
    services: tuple[str, ...] = ()


@dataclass(frozen=True)
class Stop:
    pod: Pod
    verdict: Verdict
    purpose: Purpose | None
    """Of its eviction. None if it stops in place."""
    group: PriorityGroup
    priority: int
    """Its group's, where groups are configured."""
    could_move: bool = False
    """Another node could run it, even if it stays for some other reason."""
    hand_over: HandOver | None = None
    has_clients: bool = False
    """Here, that stop before it."""
    has_servers: bool = False
    """Here, that stop after it."""
    earlier: frozenset[str] = frozenset()
    """The uids of the pods of its own rank that stop before it."""
    why_after: str = ""
    gives_up: Sequence[str] = ()

    @property
    def method(self) -> Method:
        return Method.EVICT if self.purpose else Method.IN_PLACE

    @property
    def grace(self) -> int:
        """The pod's own, within its group's period. The deadline may still cut it short."""
        return grace_within(self.pod.grace, self.group.seconds)

    @property
    def layer(self) -> Layer:
        is_infrastructure = self.verdict.pod_class is PodClass.INFRASTRUCTURE
        return layer_of(self.pod, self.verdict.role) if is_infrastructure else Layer.WORKLOAD

    @property
    def rank(self) -> tuple[Layer, bool, int]:
        """Evicted pods go while k3s runs, and the others after it."""
        return self.layer, self.method is Method.IN_PLACE, self.priority

    @property
    def reason(self) -> str:
        return "; ".join(filter(None, (self.verdict.reason, self.why_after, *self.gives_up)))
