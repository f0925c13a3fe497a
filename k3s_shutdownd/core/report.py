"""A report is the record of one shutdown."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum

from k3s_shutdownd.core.schema import FORMAT_VERSION, Json, Schema, camel_case
from k3s_shutdownd.core.text import counted, in_words

OUTAGE = "Outage of "
"""The subject of a note begins with this if the note says for how long something was down."""
CALLED_OFF = "Called off"
"""The note with this subject says why a drain was called off."""
GAVE_UP = "Reboot failed"
"""The note with this subject says why `reboot` gave up."""
REPLACED = "its replacement is ready"
"""A note on a pod says this once its hand-over has succeeded."""
ONGOING = "ongoing"
"""An outage has this fact while its end hasn't been seen."""
EARLIER_DRAIN = "drain"
"""This fact holds the id of a drain that was standing when the shutdown began."""


_PHASE_TITLES = {
    "fence": "cordoning",
    "before drain": "running the beforeDrain hooks",
    "hand over": "starting replacements",
    "await jobs": "waiting for Jobs",
    "let jobs finish": "letting Jobs finish",
    "evict": "evicting pods",
    "release volumes": "releasing volumes",
    "await replacements": "waiting for replacements",
    "ask budgets": "asking PodDisruptionBudgets",
    "mark not ready": "marking the node NotReady",
    "await fences": "waiting for the other nodes to cordon",
    "stop k3s": "stopping k3s",
    "stop residents": "stopping the remaining pods",
    "unmount volumes": "unmounting volumes",
    "stop infrastructure": "stopping storage, DNS and network pods",
    "sweep": "cleaning up",
    "after drain": "running the afterDrain hooks",
    "seal": "finalizing",
    "observe": "recording the plan",
}


def phase_title(name: str) -> str:
    """A phase's name is released, and stays in JSON and in the journal's fields. People read its title."""
    return _PHASE_TITLES.get(name, name)


def action_in_words(action: str) -> str:
    return "power-off" if action == "poweroff" else action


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
    def in_words(self) -> str:
        return self.value.replace("-", " ")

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
    def in_words(self) -> str:
        return self.value.replace("-", " ")

    @property
    def is_clean(self) -> bool:
        return self.value in ("done", "skipped", "noted", "planned", "stopped", "unmounted", "released")


@camel_case
@dataclass(frozen=True)
class Entry:
    """An entry is one thing that happened."""

    topic: Topic
    subject: str
    outcome: Outcome
    phase: str = ""
    at: float = 0
    """It ended this many seconds after the trigger."""
    duration: float | None = None
    detail: str = ""
    facts: Mapping[str, str | int] = field(default_factory=dict)

    @property
    def explains_a_setting(self) -> bool:
        """Such a note is true of most shutdowns, and is shown only to those who ask for everything."""
        return self.topic is Topic.NOTE and self.subject in ("deferNotReady", "stopInPlace")

    @property
    def title(self) -> str:
        """This is the subject as people know it."""
        return phase_title(self.subject) if self.topic is Topic.PHASE else self.subject

    def __str__(self) -> str:
        if self.topic is Topic.NOTE:
            return f"{self.subject}: {self.detail}"
        is_timed = self.duration is not None and self.outcome is not Outcome.SKIPPED
        took = f" after {self.duration:.2f} s" if is_timed else ""
        detail = f": {self.detail}" if self.detail else ""
        what = f"{self.topic.value.capitalize()} {self.subject}"
        if self.topic is Topic.PHASE:
            what = f"{self.title[:1].upper()}{self.title[1:]}:"
        elif self.topic is Topic.OVERRIDE:
            what = f"PDB of {self.subject}"
        return f"{what} {self.outcome.in_words}{took}{detail}"


@camel_case
@dataclass
class Report:
    id: str
    node: str
    boot_id: str
    trigger: Trigger
    action: str
    """It is `poweroff`, `reboot`, `halt` and so on, as systemd names them, or `drain`."""
    started_at: float
    """This time is by the node's wall clock, which may be wrong. Nothing is ordered or timed by it."""
    deadline: float
    result: Result = Result.UNFINISHED
    entries: list[Entry] = field(default_factory=list)
    by_timer: bool = False
    """It was the nightly timer's service that ran `reboot`."""

    @property
    def started_by(self) -> str:
        if self.trigger is Trigger.DRAIN:
            return "the timer" if self.by_timer else "a command"
        return "systemd, without logind" if self.trigger is Trigger.STOP_HOOK else "logind"

    @property
    def opening(self) -> str:
        """The journal and the Event begin with this."""
        purpose = "" if self.action == "drain" else f" for a {action_in_words(self.action)}"
        return f"Draining the node{purpose}, started by {self.started_by}"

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
        """It is true for our own `reboot` command, and not for `systemctl reboot`."""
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
        outcome = f"{action_in_words(self.action)}, {self.result.in_words}"
        if self.result is Result.UNFINISHED:
            return outcome
        if why := self.note(GAVE_UP) or self.note(CALLED_OFF):
            return f"{outcome} ({why.detail})"
        counts = [counted(len(self.about(Topic.POD)), "pod")]
        if self.problems:
            counts.append(counted(len(self.problems), "problem"))
        return f"{outcome}, took {in_words(self.duration)} ({', '.join(counts)})"

    def heading(self) -> Json:
        """Returns all the fields but the entries."""
        fields = REPORT.dump(replace(self, entries=[]))
        del fields["entries"]
        return {**fields, "duration": self.duration}

    def to_json(self) -> Json:
        return {"formatVersion": FORMAT_VERSION, **self.heading(), "entries": list(map(ENTRY.dump, self.entries))}


ENTRY, REPORT = Schema[Entry](Entry), Schema[Report](Report)
