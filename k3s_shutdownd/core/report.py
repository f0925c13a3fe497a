"""The record of one shutdown."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from k3s_shutdownd.core.errors import StoreError
from k3s_shutdownd.core.pods import Json
from k3s_shutdownd.core.text import counted

FORMAT_VERSION = 1
OUTAGE = "Outage of "
"""How the subject of a note begins that says for how long something was down."""
CALLED_OFF = "Called off"
"""The subject of the note that says why."""


class Trigger(str, Enum):
    LOGIND = "logind"
    STOP_HOOK = "stop-hook"
    DRAIN = "drain"
    NONE = "none"


class Result(str, Enum):
    CLEAN = "clean"
    UNCLEAN = "unclean"
    UNFINISHED = "unfinished"
    CALLED_OFF = "called-off"
    OBSERVED = "observed"
    UNDRAINED = "undrained"
    """A boot ended, and no shutdown had begun."""

    @property
    def is_troubled(self) -> bool:
        return self in (Result.UNCLEAN, Result.UNFINISHED, Result.UNDRAINED)


class Topic(str, Enum):
    PHASE = "phase"
    POD = "pod"
    MOUNT = "mount"
    VOLUME = "volume"
    PROCESS = "process"
    HOOK = "hook"
    OVERRIDE = "override"
    NOTE = "note"


class Outcome(str, Enum):
    DONE = "done"
    SKIPPED = "skipped"
    NOTED = "noted"
    PLANNED = "planned"
    STOPPED = "stopped"
    UNMOUNTED = "unmounted"
    RELEASED = "released"

    FAILED = "failed"
    TIMED_OUT = "timed-out"
    DEGRADED = "degraded"
    OVERRIDDEN = "overridden"
    KILLED = "killed"
    FORCED = "forced"
    DETACHED = "detached"
    LEFT = "left"

    @property
    def is_clean(self) -> bool:
        return self.value in ("done", "skipped", "noted", "planned", "stopped", "unmounted", "released")


@dataclass(frozen=True)
class Entry:
    """One thing that happened."""

    topic: Topic
    subject: str
    outcome: Outcome
    phase: str = ""
    at: float = 0
    """When it ended, in seconds after the trigger."""
    duration: float | None = None
    detail: str = ""
    facts: Mapping[str, str | int] = field(default_factory=dict)

    def __str__(self) -> str:
        if self.topic is Topic.NOTE:
            return f"{self.subject}: {self.detail}"
        took = "" if self.duration is None else f" after {self.duration:.2f} s"
        detail = f": {self.detail}" if self.detail else ""
        return f"{self.topic.value.capitalize()} {self.subject} {self.outcome.value.replace('-', ' ')}{took}{detail}"

    def to_json(self) -> Json:
        return {
            "topic": self.topic.value,
            "subject": self.subject,
            "outcome": self.outcome.value,
            "phase": self.phase,
            "at": self.at,
            "duration": self.duration,
            "detail": self.detail,
            "facts": dict(self.facts),
        }

    @classmethod
    def from_json(cls, fields: Json) -> "Entry":
        return cls(
            Topic(fields["topic"]),
            str(fields["subject"]),
            Outcome(fields["outcome"]),
            str(fields["phase"]),
            float(fields["at"]),
            None if fields["duration"] is None else float(fields["duration"]),
            str(fields["detail"]),
            dict(fields["facts"]),
        )


@dataclass
class Report:
    id: str
    node: str
    boot_id: str
    trigger: Trigger
    action: str
    """`poweroff`, `reboot`, `halt` and so on, as systemd names them, or `drain`."""
    started_at: float
    """By the node's wall clock, which may be wrong. Nothing is ordered or timed by it."""
    deadline: float
    result: Result = Result.UNFINISHED
    entries: list[Entry] = field(default_factory=list)

    @property
    def duration(self) -> float:
        return max((entry.at for entry in self.entries), default=0)

    @property
    def problems(self) -> list[Entry]:
        return [entry for entry in self.entries if not entry.outcome.is_clean]

    @property
    def result_so_far(self) -> Result:
        return Result.UNCLEAN if self.problems else Result.CLEAN

    def about(self, topic: Topic) -> list[Entry]:
        return [entry for entry in self.entries if entry.topic is topic]

    def summary(self) -> str:
        if self.result is Result.UNDRAINED:
            return "undrained, as after a power cut, a crash or a forced reboot"
        if self.result is Result.UNFINISHED:
            return f"{self.action}, unfinished"
        kinds = {"pod": self.about(Topic.POD), "mount": self.about(Topic.MOUNT), "problem": self.problems}
        counts = ", ".join(counted(len(entries), noun) for noun, entries in kinds.items())
        return f"{self.action}, {self.result.value} in {self.duration:.1f} s ({counts})"

    def heading(self) -> Json:
        return {
            "id": self.id,
            "node": self.node,
            "bootId": self.boot_id,
            "trigger": self.trigger.value,
            "action": self.action,
            "startedAt": self.started_at,
            "deadline": self.deadline,
            "duration": self.duration,
            "result": self.result.value,
        }

    def to_json(self) -> Json:
        return {"formatVersion": FORMAT_VERSION, **self.heading(), "entries": [e.to_json() for e in self.entries]}

    @classmethod
    def from_json(cls, fields: Json) -> "Report":
        try:
            if fields["formatVersion"] != FORMAT_VERSION:
                raise StoreError(f"format version {fields['formatVersion']} needs a newer k3s-shutdownd")
            return cls(
                str(fields["id"]),
                str(fields["node"]),
                str(fields["bootId"]),
                Trigger(fields["trigger"]),
                str(fields["action"]),
                float(fields["startedAt"]),
                float(fields["deadline"]),
                Result(fields["result"]),
                [Entry.from_json(entry) for entry in fields["entries"]],
            )
        except (KeyError, TypeError, ValueError) as error:
            raise StoreError("it isn't a whole report") from error
