"""Nodes tell each other these messages. Each message is a JSON object in an annotation of the sender's own Node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Annotated

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.placement import Requirement
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.core.report import Report, Result
from k3s_shutdownd.core.schema import Counter, Json, Schema, Seconds, Timestamp, camel_case, converted, key
from k3s_shutdownd.core.services import Webhooks


@camel_case
@dataclass(frozen=True)
class CordonRecord:
    """A cordon record lists what a shutdown really changed, so that we undo nothing else."""

    shutdown_id: str
    boot_id: str
    cordon: bool
    label: bool


@dataclass(frozen=True)
class Rollout:
    """A Deployment may be rolled out like this. The defaults are those that Kubernetes fills in."""

    allows_surge: bool = True
    has_several_replicas: bool = False


Rollouts = Mapping[str, Rollout]
"""The keys are the Deployments' `namespace/name`. One that has the defaults may be left out."""


@camel_case
@dataclass(frozen=True)
class LastShutdown:
    id: str
    action: str
    result: Result
    started_at: Timestamp
    duration: Seconds

    @classmethod
    def of(cls, report: Report) -> "LastShutdown":
        return cls(report.id, report.action, report.result, report.started_at, report.duration)


@camel_case
@dataclass(frozen=True)
class PublishedStatus:
    """Each daemon says this of itself, for `status --all`."""

    version: str
    boot_id: str
    protection: str
    """It is `protected`, `observing` or `unprotected`. It holds only for that boot."""
    last: Annotated[LastShutdown | None, key("lastShutdown")] = None
    reboot_required: bool | None = None
    reboot_timer: bool | None = None
    """This says whether the timer is on. Each of the two is None if that isn't known."""


class WaitReason(str, Enum):
    QUEUE = "queue"
    API = "api"
    HOLD = "hold"
    CHECK = "check"
    GATE = "gate"
    DRAIN = "drain"
    RETURN = "return"


@dataclass(frozen=True)
class RebootWait:
    """This says what a `reboot` waits for."""

    reason: str
    """It is a `WaitReason`, or one that a later release has added."""
    detail: str

    @classmethod
    def of(cls, reason: WaitReason, detail: str) -> "RebootWait":
        return cls(reason.value, detail)


@camel_case
@dataclass(frozen=True)
class RebootRequest:
    """`reboot` waits on this node, or holds the reboot lock."""

    boot_id: str
    pid: Counter
    started: Counter
    claim: Counter = 0
    """It is 0 while `reboot` waits.

    Each claim to the lock has a new number, so that nobody takes it for one that has lapsed.
    """
    ticket: Counter = 0
    """It is higher than that of every node that was waiting when this one began to."""
    waiting: RebootWait | None = None
    goes_last: bool = False
    """A pod here is down while it moves, and would have to move again from a node that has yet to reboot."""

    @property
    def awaits_only_its_turn(self) -> bool:
        """Nothing on its own node is known to stand in its way."""
        return self.waiting is None or self.waiting.reason in (WaitReason.QUEUE, WaitReason.API)

    @property
    def waiter(self) -> Process:
        return Process(self.pid, self.started)


@camel_case
@dataclass(frozen=True)
class HandOverRequest:
    """A node asks a server for this, since only an administrator may change a pod's labels."""

    shutdown_id: str
    seconds: Seconds
    """It lapses after that long, by the clock of whoever reads it."""
    orphans: Sequence[str] = ()
    """These are the uids of the pods to take out of their ReplicaSets."""
    watched: Sequence[str] = ()
    """These pods stay in their ReplicaSets, and their node only wants to hear if no replacement can come."""


@camel_case
@dataclass(frozen=True)
class Refusal:
    """A refusal says why a hand-over has ended early."""

    reason: str
    has_failed: Annotated[bool, key("failed")] = False
    """It was tried, and the replacement didn't come."""
    nowhere_to_go: bool = True
    """The pod is not to be evicted. Format 1 has this key, and it holds after every refusal."""


@camel_case
@dataclass(frozen=True)
class _Deployments:
    """These are the rollouts as an offer lists them."""

    no_surge: Sequence[str]
    several_replicas: Sequence[str]


_DEPLOYMENTS = Schema[_Deployments](_Deployments)


def _read_rollouts(fields: object) -> Rollouts:
    listed = _DEPLOYMENTS.load(fields)
    no_surge, several = set(listed.no_surge), set(listed.several_replicas)
    return {name: Rollout(name not in no_surge, name in several) for name in no_surge | several}


def _write_rollouts(rollouts: Rollouts | None) -> Json:
    known = sorted((rollouts or {}).items())
    no_surge = [name for name, each in known if not each.allows_surge]
    return _DEPLOYMENTS.dump(_Deployments(no_surge, [name for name, each in known if each.has_several_replicas]))


@dataclass(frozen=True)
class Budget:
    """This is what a node needs to know of a PodDisruptionBudget."""

    namespace: str
    name: str
    selector: tuple[Requirement, ...]
    allowed: Counter
    """This many of its pods may go now."""

    def selects(self, pod: Pod) -> bool:
        return pod.namespace == self.namespace and all(each.holds(pod.name, pod.labels) for each in self.selector)


@camel_case
@dataclass(frozen=True)
class Offer:
    """A server's daemon takes requests for hand-overs, and tells the agents what they may not look up."""

    boot_id: str
    """It is void after that boot."""
    webhooks: Webhooks
    rollouts: Annotated[Rollouts | None, converted("deployments", _read_rollouts, _write_rollouts)] = None
    """It is None in the offer of a release that would start a second pod without asking whether it must run alone."""
    refusals: Mapping[str, Refusal] = field(default_factory=dict)
    """The keys come from `answer_key`. A refusal is listed for as long as its request stands."""
    replaced: frozenset[str] = frozenset()
    """This holds the `answer_key` of each orphan whose replacement is ready now."""
    budgets: tuple[Budget, ...] | None = None
    """These PDBs wouldn't let all of their pods go at once.

    It is None in the offer of a release that doesn't list them.
    """


def answer_key(shutdown_id: str, uid: str) -> str:
    return f"{shutdown_id}/{uid}"


@camel_case
@dataclass(frozen=True)
class ClusterShutdownStatus:
    """A node tells the others this when the whole cluster goes down, once it has cordoned itself."""

    announced_at: Timestamp | None = None
    """The node was given `--cluster` at this time, by its wall clock. Those that only follow don't prolong it."""
    ranks: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """This gives each pod's layer and priority, by its address."""
    pairs: Sequence[tuple[str, str]] = ()
    """Each pair is the address of a client, wherever it runs, and that of the pod here that it is connected to."""

    def announces_for(self, wall_clock: float) -> float:
        """Returns the seconds for which other nodes' power-offs still count as part of it.

        A clock far off gives none.
        """
        if self.announced_at is None or abs(wall_clock - self.announced_at) >= timeouts.ANNOUNCEMENT_LIFE:
            return 0
        return timeouts.ANNOUNCEMENT_LIFE - max(0.0, wall_clock - self.announced_at)
