"""What nodes tell each other. Each message is a JSON object in an annotation of the sender's own Node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.pods import Json
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.core.report import Report, Result
from k3s_shutdownd.core.services import Webhooks

CORDON_RECORD_ANNOTATION = "k3s-shutdownd/marks"

DAEMON_STATUS_ANNOTATION = "k3s-shutdownd/status"

REBOOT_ANNOTATION = "k3s-shutdownd/reboot"

REQUEST_ANNOTATION = "k3s-shutdownd/hand-over-request"
REQUEST_LABEL = "k3s-shutdownd/hand-over-requested"
"""So that a server's daemon needs to watch no other node."""

OFFER_ANNOTATION = "k3s-shutdownd/offer"

CLUSTER_SHUTDOWN_ANNOTATION = "k3s-shutdownd/departure"
CLUSTER_SHUTDOWN_LABEL = "k3s-shutdownd/departing"


@dataclass(frozen=True)
class CordonRecord:
    """What a shutdown really changed, so that we undo nothing else."""

    shutdown_id: str
    boot_id: str
    cordon: bool
    label: bool


@dataclass(frozen=True)
class Rollout:
    """The defaults are those that Kubernetes fills in."""

    allows_surge: bool = True
    has_several_replicas: bool = False


Rollouts = Mapping[str, Rollout]
"""By the Deployment's `namespace/name`. One that has the defaults may be left out."""


@dataclass(frozen=True)
class LastShutdown:
    id: str
    action: str
    result: Result
    started_at: float
    duration: float

    @classmethod
    def of(cls, report: Report) -> "LastShutdown":
        return cls(report.id, report.action, report.result, report.started_at, report.duration)

    def to_json(self) -> Json:
        return {
            "id": self.id,
            "action": self.action,
            "result": self.result.value,
            "startedAt": self.started_at,
            "duration": self.duration,
        }


@dataclass(frozen=True)
class PublishedStatus:
    version: str
    boot_id: str
    protection: str
    """`protected`, `observing` or `unprotected`. It holds only for that boot."""
    last: LastShutdown | None = None


@dataclass(frozen=True)
class RebootRequest:
    boot_id: str
    waiter: Process
    claim: int = 0
    """0 while it waits. Each claim to the turn has a new number, so that nobody takes it for one that has lapsed."""


@dataclass(frozen=True)
class HandOverRequest:
    shutdown_id: str
    seconds: float
    """It lapses after that long, by the clock of whoever reads it."""
    orphans: Sequence[str] = ()
    """The uids of the pods to take out of their ReplicaSets."""
    watched: Sequence[str] = ()
    """The uids of those that only want to hear if no replacement can come."""


@dataclass(frozen=True)
class Refusal:
    """Why a hand-over has ended early."""

    reason: str
    has_failed: bool = False
    """It was tried, and the replacement didn't come."""


@dataclass(frozen=True)
class Offer:
    """It takes requests for hand-overs."""

    boot_id: str
    """It is void after that boot."""
    webhooks: Webhooks
    rollouts: Rollouts | None = None
    """None in the offer of a release that would start a second pod without asking whether it must run alone."""
    refusals: Mapping[str, Refusal] = field(default_factory=dict)
    """By `answer_key`, for as long as the request stands."""
    replaced: frozenset[str] = frozenset()
    """The `answer_key` of each orphan whose replacement is ready now."""


def answer_key(shutdown_id: str, uid: str) -> str:
    return f"{shutdown_id}/{uid}"


@dataclass(frozen=True)
class ClusterShutdownStatus:
    announced_at: float | None = None
    """By its wall clock, if it was told `--cluster` itself. Those that only follow don't prolong it."""
    ranks: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """Each pod's layer and priority, by its address."""
    pairs: Sequence[tuple[str, str]] = ()
    """The addresses of each client, wherever it runs, and of its server here."""

    def announces_for(self, wall_clock: float) -> float:
        """The seconds for which other nodes' power-offs still count as part of it. A clock far off gives none."""
        if self.announced_at is None or abs(wall_clock - self.announced_at) >= timeouts.ANNOUNCEMENT_LIFE:
            return 0
        return timeouts.ANNOUNCEMENT_LIFE - max(0.0, wall_clock - self.announced_at)
