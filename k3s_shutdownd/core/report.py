"""The record of one shutdown."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum

from k3s_shutdownd.core.schema import FORMAT_VERSION, Json, Schema, camel_case
from k3s_shutdownd.core.text import counted

OUTAGE = "Outage of "
"""How the subject of a note begins that says for how long something was down."""
CALLED_OFF = "Called off"
"""The subject of the note that says why."""
GAVE_UP = "Reboot failed"
"""The subject of the note that says why `reboot` gave up."""
ONGOING = "ongoing"
"""The fact of an outage whose end hasn't been seen."""
EARLIER_DRAIN = "drain"
"""The fact that holds the id of a drain which this shutdown found standing."""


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


@camel_case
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


@camel_case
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

    @property
    def is_drain_for_a_reboot(self) -> bool:
        """That of our own command, and not a `systemctl reboot`."""
        return (self.trigger, self.action) == (Trigger.DRAIN, "reboot")

    def about(self, topic: Topic) -> list[Entry]:
        return [entry for entry in self.entries if entry.topic is topic]

    def note(self, subject: str) -> Entry | None:
        return next((entry for entry in self.about(Topic.NOTE) if entry.subject == subject), None)

    def call_off(self, cause: str, at: float) -> None:
        self.result = Result.CALLED_OFF
        self.entries.append(Entry(Topic.NOTE, CALLED_OFF, Outcome.NOTED, at=round(at, 3), detail=cause))

    def summary(self) -> str:
        if self.result is Result.UNDRAINED:
            return "undrained, as after a power cut, a crash or a forced reboot"
        if self.result is Result.UNFINISHED:
            return f"{self.action}, unfinished"
        if gave_up := self.note(GAVE_UP):
            return f"{self.action}, {self.result.value} ({gave_up.detail})"
        kinds = {"pod": self.about(Topic.POD), "mount": self.about(Topic.MOUNT), "problem": self.problems}
        counts = ", ".join(counted(len(entries), noun) for noun, entries in kinds.items())
        return f"{self.action}, {self.result.value} in {self.duration:.1f} s ({counts})"

    def heading(self) -> Json:
        """All but the entries."""
        fields = REPORT.dump(replace(self, entries=[]))
        del fields["entries"]
        return {**fields, "duration": self.duration}

    def to_json(self) -> Json:
        return {"formatVersion": FORMAT_VERSION, **self.heading(), "entries": list(map(ENTRY.dump, self.entries))}


ENTRY, REPORT = Schema[Entry](Entry), Schema[Report](Report)
