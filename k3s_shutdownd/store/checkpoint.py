"""The checkpoint is the file under /run that says a shutdown has begun and how far it has come.

It is a log, one JSON object a line, so a step costs one small write and a crash can tear only the last line.
"""

import contextlib
import fcntl
import json
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import FormatError
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.core.report import Entry, Report, Result, Trigger
from k3s_shutdownd.core.schema import Json, Schema
from k3s_shutdownd.host.procfs import identify, is_alive
from k3s_shutdownd.store.finished import CHECKPOINT
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.run_files import DEADLINE_OVERRIDE, DeadlineOverride

_RESERVE = 2**20


class Step(str, Enum):
    """These steps must not be taken twice, or must be undone. Each is noted for a subject, such as a container."""

    PHASE = "phase"
    API_ENDED = "api-ended"
    OPERATOR_HOOK = "operator-hook"
    CONNECTIONS = "connections"
    READY_PODS = "ready-pods"
    WAITING = "waiting"
    STOPPING = "stopping"
    LEFT_TO_KUBELET = "left-to-kubelet"
    MISSED_BY_KUBELET = "missed-by-kubelet"
    VOLUME = "volume"
    K3S_STOPPED = "k3s-stopped"
    CONTAINERD = "containerd"
    PRE_STOP = "pre-stop"
    SIGNAL = "signal"
    REBOOT = "reboot"
    SYSTEM_STOPPED = "system-stopped"
    """The shutdown went through. Only a soft reboot, which keeps /run, lets anyone read this afterwards."""


class Attempt(Enum):
    """This says how far a step has come that must not be taken twice."""

    NONE = "none"
    IN_DOUBT = "in doubt"
    """Whoever began it may have died first."""
    FINISHED = "finished"


_OUTLIVE_A_DRAIN = (
    Step.READY_PODS,
    Step.LEFT_TO_KUBELET,
    Step.MISSED_BY_KUBELET,
    Step.K3S_STOPPED,
    Step.CONTAINERD,
    Step.PRE_STOP,
    Step.SIGNAL,
)


@dataclass(frozen=True)
class Heartbeat:
    pid: int
    started: int
    count: int

    @property
    def process(self) -> Process:
        return Process(self.pid, self.started)


_HEARTBEAT, _HEARTBEAT_WIDTH = Schema[Heartbeat](Heartbeat), 128


@dataclass(frozen=True)
class _Begin:
    begin: Report
    started: float
    limit: float | None


@dataclass(frozen=True)
class _Note:
    step: Step
    subject: str
    at: float
    value: Any


@dataclass(frozen=True)
class _Add:
    entry: Entry


@dataclass(frozen=True)
class _End:
    end: Result


_Line = _Begin | _Note | _Add | _End
_LINE = Schema[_Line](_Line)


def _fields_of(line: _Line) -> Json:
    """A report has its version and its duration wherever it is stored."""
    fields = _LINE.dump(line)
    return {**fields, "begin": line.begin.to_json()} if isinstance(line, _Begin) else fields


class Checkpoint:
    """A failure to write is ignored: the shutdown matters more than the means to resume it."""

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._file = paths.runtime / CHECKPOINT
        self._reserve = paths.runtime / "reserve"
        self._lock_file = paths.runtime / "progress.lock"
        self._lock: int | None = None
        self._beats = 0
        self.report: Report | None = None
        self.started = 0.0
        self.limit = math.inf
        self._steps: dict[Step, dict[str, tuple[float, Any]]] = defaultdict(dict)

    def load(self) -> Report | None:
        self.report = None
        self._steps.clear()
        with contextlib.suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
            for line in self._file.read_bytes().split(b"\n"):
                with contextlib.suppress(FormatError):
                    self._apply(_LINE.parse(line))
        return self.report

    def try_lock(self) -> bool:
        """Only the holder may run the sequence or undo it. The kernel frees the lock when the holder dies."""
        try:
            self._paths.runtime.mkdir(exist_ok=True)
            lock = os.open(self._lock_file, os.O_CREAT | os.O_RDWR, 0o600)
        except PermissionError:
            raise
        except OSError:
            return True
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            return False
        self._lock = lock
        self.beat()
        return True

    def beat(self) -> None:
        """The lock's holder shows that it isn't suspended. It writes in place, which works even if /run is full."""
        self._beats += 1
        if self._lock is not None and (myself := self._myself):
            with contextlib.suppress(OSError):
                line = _HEARTBEAT.render(Heartbeat(myself.pid, myself.started, self._beats))
                os.pwrite(self._lock, line.ljust(_HEARTBEAT_WIDTH).encode(), 0)

    def last_heartbeat(self) -> Heartbeat | None:
        with contextlib.suppress(OSError, FormatError):
            return _HEARTBEAT.parse(self._lock_file.read_bytes())
        return None

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def set_room_aside(self) -> None:
        """A shutdown frees this room as it begins, so that a full /run has some for this file and for exec hooks."""
        with contextlib.suppress(OSError):
            self._paths.runtime.mkdir(exist_ok=True)
            with self._reserve.open("ab") as file:
                os.posix_fallocate(file.fileno(), 0, _RESERVE)

    def begin(self, report: Report, started: float, limit: float) -> None:
        with contextlib.suppress(OSError):
            self._reserve.unlink()
        self._log(_Begin(report, started, None if limit == math.inf else limit))

    def enter_phase(self, name: str, at: float) -> None:
        myself = self._myself
        self.note(Step.PHASE, at, value={"name": name, "pid": os.getpid(), "started": myself and myself.started})

    def current_phase(self) -> str | None:
        """Returns None unless a live process is at work."""
        phase = self.values(Step.PHASE).get("")
        unfinished = self.report and self.report.result is Result.UNFINISHED
        return phase["name"] if phase and unfinished and is_alive(Process(phase["pid"], phase["started"])) else None

    def current_wait(self) -> str | None:
        """Returns what the process that is at work waits for."""
        return self.values(Step.WAITING).get("") if self.current_phase() else None

    def add(self, entry: Entry) -> None:
        self._log(_Add(entry))

    def end(self, result: Result) -> None:
        self._log(_End(result))

    def note(self, step: Step, at: float, subject: str = "", value: Any = None) -> None:
        self._log(_Note(step, subject, at, value))

    def attempt(self, step: Step, subject: str) -> Attempt:
        if not self.has(step, subject):
            return Attempt.NONE
        return Attempt.IN_DOUBT if self.value(step, subject) is None else Attempt.FINISHED

    def note_attempt(self, step: Step, at: float, subject: str, attempt: Attempt) -> None:
        self.note(step, at, subject, attempt.value if attempt is Attempt.FINISHED else None)

    @contextlib.contextmanager
    def attempting(self, step: Step, at: float, subject: str) -> Iterator[None]:
        self.note_attempt(step, at, subject, Attempt.IN_DOUBT)
        yield
        self.note_attempt(step, at, subject, Attempt.FINISHED)

    def time_of(self, step: Step, subject: str = "") -> float | None:
        noted = self._steps[step].get(subject)
        return noted[0] if noted else None

    def has(self, step: Step, subject: str = "") -> bool:
        return subject in self._steps[step]

    def value(self, step: Step, subject: str) -> Any:
        return self._steps[step][subject][1]

    def values(self, step: Step) -> dict[str, Any]:
        return {subject: value for subject, (_, value) in self._steps[step].items()}

    def covers_shutdown(self, at: float) -> bool:
        """Says whether a shutdown that is triggered at that time has nothing left to do."""
        if self.report is None or self.report.result is Result.UNFINISHED:
            return False
        asked = self.time_of(Step.REBOOT)
        return self.report.trigger is not Trigger.DRAIN or (asked is not None and at < asked + timeouts.REBOOT_DELAY)

    def deadline_override(self) -> DeadlineOverride:
        return DEADLINE_OVERRIDE.read(self._paths) or DeadlineOverride()

    def is_hurried(self) -> bool:
        """Says whether a power-off has asked for its own deadline."""
        return self.deadline_override() != DeadlineOverride()

    def override_deadline(self, override: DeadlineOverride) -> None:
        """Adds to an earlier request, unless that is left from a power-off that never came."""
        earlier = self.deadline_override() if Checkpoint(self._paths).load() else DeadlineOverride()
        both = DeadlineOverride(min(earlier.deadline, override.deadline), earlier.cluster or override.cluster)
        DEADLINE_OVERRIDE.write(self._paths, both)

    def drop_deadline_override(self) -> None:
        DEADLINE_OVERRIDE.remove(self._paths)

    def drop_stale_deadline_override(self) -> None:
        """An override that no shutdown has taken up for a minute is left from a power-off that never came."""
        with contextlib.suppress(OSError):
            if time.time() > (self._paths.runtime / DEADLINE_OVERRIDE.name).stat().st_mtime + timeouts.CLAIM_LIFE:
                self.drop_deadline_override()

    def discard(self) -> None:
        self.drop_deadline_override()
        with contextlib.suppress(OSError):
            self._file.unlink()
        self.report = None
        self.set_room_aside()

    @cached_property
    def _myself(self) -> Process | None:
        return identify(os.getpid())

    def _log(self, line: _Line) -> None:
        self._apply(line)
        with contextlib.suppress(OSError):
            descriptor = os.open(self._file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                # The line break comes first, so that a torn line spoils only itself.
                os.write(descriptor, b"\n" + json.dumps(_fields_of(line)).encode())
            finally:
                os.close(descriptor)

    def _apply(self, line: _Line) -> None:
        match line:
            case _Begin(report, started, limit):
                self.report = replace(report, entries=list(report.entries))
                self.started, self.limit = started, math.inf if limit is None else limit
                self._steps = defaultdict(dict, {step: self._steps[step] for step in _OUTLIVE_A_DRAIN})
            case _Note(step, subject, at, value):
                self._steps[step][subject] = at, value
            case _Add(entry) if self.report:
                self.report.entries.append(entry)
            case _End(result) if self.report:
                self.report.result = result
