"""A pod plan is what the plan says of one pod."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, Flag, auto

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.config import PriorityGroup, Role
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.plan.infrastructure import Layer


class PodClass(str, Enum):
    MOVABLE = "movable"
    RESIDENT = "resident"
    INFRASTRUCTURE = "infrastructure"


@dataclass(frozen=True)
class Classification:
    pod_class: PodClass
    reason: str
    role: Role | None = None
    stops_with_the_api: bool = False
    """It stops just before k3s does, and ahead of every other pod that stays."""
    yields_to_priority: bool = False
    """It stays after all if its eviction would put it ahead of a pod of lower priority."""


class Action(Enum):
    STAY = auto()
    """It stops in place, and starts again at boot."""
    STOP_THEN_REPLACE = auto()
    """It stops in place, and is deleted once it has exited, so that its replacement never runs beside it."""
    HAND_OVER = auto()
    """It is evicted once its replacement is ready."""
    EVICT = auto()
    REPLACE_AT_BOOT = auto()
    """It has nowhere to go, but is evicted all the same, since it has to stop while k3s runs."""

    @property
    def moves(self) -> bool:
        return self not in (Action.STAY, Action.REPLACE_AT_BOOT)


class Method(str, Enum):
    EVICT = "evict"
    IN_PLACE = "in place"


class BudgetCheck(Enum):
    """This says how a pod's PodDisruptionBudget is asked.

    One that refuses is waited for, and then overridden on the record.
    """

    NONE = auto()
    """No PDB counts the pod, or no wait could meet one."""
    BY_EVICTION = auto()
    BEFORE_K3S_STOPS = auto()
    """It is asked by a dry run, while every pod that stops in place still runs."""
    AFTER_ITS_CLIENTS = auto()
    """It is asked by a dry run, after the pod's clients have stopped.

    Storage may let itself be stopped only once nothing here uses it.
    """
    IN_VAIN = auto()
    """It would refuse because of pods that we keep here. A shutdown doesn't ask it, and `reboot` can't go without."""


class ServiceExit(Flag):
    """At these moments, a pod is marked not ready. kubelet may undo an earlier one. What is left follows last."""

    LAST = 0
    AT_THE_CORDON = auto()
    BEFORE_ITS_EVICTION = auto()
    BEFORE_K3S_STOPS = auto()
    AFTER_K3S_STOPS = auto()
    BEFORE_ITS_SIGNAL = auto()


@dataclass(frozen=True)
class HandOver:
    """The pod runs until its replacement is ready, and its Services have a ready endpoint on another node."""

    is_orphaned: bool
    """It is taken out of its ReplicaSet, to start a replacement. If not, the eviction of its siblings starts one."""
    services: tuple[str, ...] = ()


@dataclass(frozen=True)
class PodPlan:
    pod: Pod
    classification: Classification
    action: Action
    group: PriorityGroup
    priority: int
    """Where groups are configured, this is its group's priority."""
    layer: Layer = Layer.WORKLOAD
    could_move: bool = False
    """Another node could run it, even if it stays for some other reason."""
    hand_over: HandOver | None = None
    """A pod that stops in place for the sake of the order can have one too."""
    advice: str = ""
    """This says how to let it move."""
    has_clients: bool = False
    """It has clients here, which stop before it."""
    has_dependencies: bool = False
    """It has dependencies here, which stop after it."""
    dependencies_stay_up: bool = False
    """Once those have stopped, their Services lead it to pods on other nodes."""
    earlier: frozenset[str] = frozenset()
    """The pods with these uids have its own rank, and stop before it."""
    why_after: str = ""
    gives_up: Sequence[str] = ()
    budget: BudgetCheck = BudgetCheck.NONE
    overdraws: str = ""
    """This says why its PDB refuses, although a dry run, which asks for one pod at a time, may say yes."""
    doubt: str = ""
    """This says what stays unknown, if its PDB would be asked in vain."""
    exports: str = ""
    """It serves the volume with this handle. It is evicted only once this node has unmounted that."""
    leaves_services: ServiceExit = ServiceExit.LAST
    may_finish: bool = False
    """It runs to completion, and is given time for that before any pod stops."""
    outlives_remote_clients: bool = False
    """Its clients' nodes are going down too."""

    @property
    def is_evicted(self) -> bool:
        return self.action not in (Action.STAY, Action.STOP_THEN_REPLACE)

    @property
    def moves(self) -> bool:
        """Another node takes over its work, even if the pod itself stops in place."""
        return self.action.moves or (self.hand_over is not None and self.hand_over.is_orphaned)

    @property
    def method(self) -> Method:
        return Method.EVICT if self.is_evicted else Method.IN_PLACE

    @property
    def grace(self) -> int:
        """Returns the pod's own grace, within its group's period. The deadline may still cut it short."""
        return grace_within(self.pod.grace, self.group.seconds)

    @property
    def holds_data(self) -> bool:
        """It is storage, and may have the last healthy copy of something."""
        return self.layer is not Layer.WORKLOAD and self.classification.role in (Role.STORAGE, Role.FILE_SERVER)

    @property
    def rank(self) -> tuple[Layer, bool, int]:
        """Evicted pods go while k3s runs, and the others after it."""
        return self.layer, self.method is Method.IN_PLACE, self.priority

    @property
    def reason(self) -> str:
        return "; ".join(filter(None, (self.classification.reason, self.why_after, *self.gives_up)))

    def staying(self, reason: str) -> "PodPlan":
        return replace(self, action=Action.STAY, classification=replace(self.classification, reason=reason))


def grace_within(asked: int, seconds: float) -> int:
    """Never returns 0, which would drop the pod's object while its containers still run."""
    return max(1, min(asked, math.floor(seconds + timeouts.GLANCE)))
