"""The recorder owns the report and the journal."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import Error
from k3s_shutdownd.core.placement import ClaimedVolume
from k3s_shutdownd.core.report import Entry, Outcome, Result, Topic
from k3s_shutdownd.core.text import in_words
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.journal import MessageId, log, log_entry
from k3s_shutdownd.host.waiting import in_thread, now, pause_while_busy
from k3s_shutdownd.node.interfaces import Reports
from k3s_shutdownd.plan.not_ready import Decision
from k3s_shutdownd.store.checkpoint import Checkpoint, Step


class Observer:
    """An observer follows a shutdown as it happens."""

    def phase_began(self, name: str) -> None: ...

    def waits(self, cause: str, seconds: float) -> None: ...

    def goes_on(self, cause: str) -> None:
        """This is called every second, with what the shutdown waits for or else with the title of its phase."""

    def remind(self, cause: str, seconds_left: float) -> None:
        """This is called with the same cause, but only now and then."""

    def recorded(self, entry: Entry) -> None: ...


@dataclass(frozen=True)
class _Wait:
    cause: str
    phase: str
    end: Deadline


class Recorder:
    def __init__(self, checkpoint: Checkpoint, reports: Reports, observer: Observer) -> None:
        assert checkpoint.report
        self.report, self.phase = checkpoint.report, ""
        self._checkpoint, self._reports, self.observer = checkpoint, reports, observer
        self._saving, self._last_trouble = asyncio.Lock(), ""
        self._waits: dict[str, _Wait] = {}
        self._said: set[str] = set()
        self.volumes: Mapping[str, ClaimedVolume] = {}
        """The keys are the claims, since that is how people know the volumes."""

    def enter_phase(self, name: str) -> None:
        self.phase = name
        self._checkpoint.enter_phase(name, now())
        self.observer.phase_began(name)

    def record(
        self,
        topic: Topic,
        subject: str,
        outcome: Outcome,
        detail: str = "",
        took: float | None = None,
        **facts: str | int,
    ) -> None:
        self.add(Entry(topic, subject, outcome, self.phase, 0, took, detail, facts), now())

    def add(self, entry: Entry, ended: float) -> None:
        """Records something that ended a while ago."""
        duration = None if entry.duration is None else round(entry.duration, 3)
        entry = replace(entry, at=round(max(0.0, ended - self._checkpoint.started), 3), duration=duration)
        if entry.topic in (Topic.MOUNT, Topic.VOLUME):
            for claim in (claim for claim, volume in self.volumes.items() if volume.is_meant_by(entry.subject)):
                entry = replace(entry, facts={**entry.facts, "claim": claim})
        self._checkpoint.add(entry)
        log_entry(self.report.id, entry)
        self.observer.recorded(entry)

    def has(self, topic: Topic, subject: str) -> bool:
        return any(entry.subject == subject for entry in self.report.about(topic))

    def remark(self, subject: str, detail: str, outcome: Outcome = Outcome.NOTED) -> None:
        """Records a note, unless the report has it already."""
        if not any((note.subject, note.detail) == (subject, detail) for note in self.report.about(Topic.NOTE)):
            self.record(Topic.NOTE, subject, outcome, detail)

    def say_waiting(self, cause: str, deadline: Deadline, about: object = "") -> None:
        """It is said once for each cause, and stands until the next wait about the same thing, such as a pod."""
        self._waits[str(about)] = _Wait(cause, self.phase, deadline)
        if cause not in self._said:
            self._said.add(cause)
            message = f"Waiting up to {in_words(deadline.left)}: {cause.removeprefix('waiting ')}"
            log.info(message, shutdown_id=self.report.id, phase=self.phase)
            self.observer.waits(cause, deadline.left)

    def stop_waiting(self, about: object = "") -> None:
        self._waits.pop(str(about), None)

    @property
    def waits(self) -> list[str]:
        """Returns the causes of the waits that aren't over."""
        return [each.cause for each in self._waits.values() if each.phase == self.phase and not each.end.has_passed]

    def note_wait(self, cause: str) -> None:
        """`status` and the observer show this."""
        self.observer.goes_on(cause)
        if cause != self._checkpoint.values(Step.WAITING).get(""):
            self._checkpoint.note(Step.WAITING, now(), value=cause)

    def note_deadline(self, deadline: Deadline) -> float:
        """Records a deadline that has moved, and returns its seconds after the trigger."""
        self.report.deadline = deadline.at - self._checkpoint.started
        return self.report.deadline

    def note_if_it_applies(self, decision: Decision) -> None:
        if decision.applies:
            self.remark(decision.setting, decision.reason)

    def record_failure(self, error: BaseException) -> None:
        self.remark("Failure", self.explain(error), Outcome.FAILED)

    def explain(self, error: BaseException) -> str:
        if isinstance(error, Error):
            return str(error)
        log.error("Unexpected error; the shutdown goes on", shutdown_id=self.report.id, exc_info=error)
        return f"unexpected {type(error).__name__}: {error}"

    @contextlib.contextmanager
    def despite_failure(self) -> Iterator[None]:
        """Use it for a step that the rest of its phase can do without."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 - recorded, and with its traceback if it is a bug
            self.record_failure(error)

    async def keep_saving(self) -> None:
        """Saves the report again and again, so that after a power cut it tells how far we had come."""
        saved = None
        while True:
            if saved != len(self.report.entries):
                entries = len(self.report.entries)
                saved = entries if await self._save() else None
            await pause_while_busy(timeouts.SETTLE)

    async def conclude(self, deadline: Deadline, result: Result | None = None) -> None:
        """The result goes by the entries, unless it is given."""
        report = self.report
        self._checkpoint.end(result or report.result_so_far)
        if not await deadline.allows(self._save()):
            log.warning("The report isn't on disk yet, and can't be waited for", shutdown_id=report.id)
        (log.warning if report.result is Result.UNCLEAN else log.info)(
            f"Finished: {report.summary()}",
            message_id=MessageId.FINISHED,
            shutdown_id=report.id,
            outcome=report.result,
            duration=report.duration,
        )

    async def _save(self) -> bool:
        async with self._saving:
            snapshot = replace(self.report, entries=list(self.report.entries))
            try:
                await in_thread(lambda: self._reports.save(snapshot))
            except Exception as error:  # noqa: BLE001 - the drain goes on without its report
                if str(error) != self._last_trouble:
                    self._last_trouble = str(error)
                    log.warning(f"The report is in the journal only: {self.explain(error)}", shutdown_id=snapshot.id)
                return False
            return True
