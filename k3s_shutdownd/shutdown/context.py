"""What the phases of one shutdown share."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterable, Iterator
from dataclasses import replace
from typing import Any

from k3s_shutdownd.host.journal import log, log_entry
from k3s_shutdownd.host.waiting import Tasks, now
from k3s_shutdownd.model.budget import Budget, budget_for
from k3s_shutdownd.model.config import Config
from k3s_shutdownd.model.errors import ApiError, Error
from k3s_shutdownd.model.plan import Tier, plan_within
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.model.report import Entry, Outcome, Topic
from k3s_shutdownd.shutdown.api_session import SILENCE, ApiSession
from k3s_shutdownd.shutdown.machine import Machine
from k3s_shutdownd.shutdown.mirror import Mirror
from k3s_shutdownd.shutdown.stock import Census, Stock, identifiers, take_stock
from k3s_shutdownd.store.checkpoint import Checkpoint, Step, Urgency

Skipped = str | None
"""What a phase returns: why it had nothing to do, or None if it did its work."""

_KILL_ALLOWANCE = 3.5


class Observer:
    """Follows a shutdown as it happens."""

    def phase_began(self, name: str) -> None: ...

    def recorded(self, entry: Entry) -> None: ...


class Shutdown:
    def __init__(
        self, machine: Machine, config: Config, checkpoint: Checkpoint, mirror: Mirror, observer: Observer
    ) -> None:
        assert checkpoint.report
        self.machine, self.config, self.checkpoint = machine, config, checkpoint
        self.mirror, self.observer = mirror, observer
        self.report = checkpoint.report
        self.urgency = Urgency()
        self.hurried = asyncio.Event()
        self.phase = ""
        self.phase_end = 0.0
        self.api = ApiSession(min(SILENCE, self.budget.total / 4), self._record_silence)
        if checkpoint.has(Step.API_ENDED):
            self.api.ended.set()
        self.stock = Stock({})
        self.census = Census(machine, lambda: self.stock.pods.values())
        self.owned: set[str] = set()
        """The ids of every pod, sandbox and container seen so far. We signal only processes that carry one."""
        self.unready: set[str] = set()
        self.deleted: set[str] = set()
        self.deleting = asyncio.Lock()
        self.not_ready_deferred = False
        self.can_stop_sandboxes = True
        self.mount_troubles: dict[str, str] = {}
        self.exit_codes: dict[str, asyncio.Task[int | None]] = {}
        """By container, from the kernel, which knows them seconds before a busy runtime does."""
        self.errands = Tasks(self.record_failure)
        """Work that needn't hold up the next step, but should be finished."""
        self.endings = Tasks(self.record_failure)
        """Pods that have exited, and whose exit codes are being fetched for the record."""
        self.duties = Tasks(self.record_failure)
        """Work that ends when the shutdown does."""
        self._ended_containers: set[str] = set()
        self._once: dict[tuple[Step, str], asyncio.Task[None]] = {}

    @property
    def budget(self) -> Budget:
        return budget_for(self.config, min(self.checkpoint.limit, self.urgency.deadline - self.checkpoint.started))

    @property
    def deadline(self) -> float:
        return self.checkpoint.started + self.budget.total

    @property
    def elapsed(self) -> float:
        return round(now() - self.checkpoint.started, 3)

    @property
    def phase_time_left(self) -> float:
        return max(0.0, self.phase_end - now())

    def plan(self, pods: Iterable[Pod]) -> list[Tier]:
        """Within the current phase's time, less what it takes to kill a pod that overstays."""
        left = self.phase_time_left
        return plan_within(pods, self.config, self.budget, left - min(_KILL_ALLOWANCE, left / 5))

    async def take_stock(self) -> None:
        self.stock = await take_stock(self.machine, self.mirror.pods.items.values(), self._ended_containers)
        self.owned |= identifiers(self.stock.pods.values())
        for container in (container for pod in self.stock.running for container in pod.containers):
            if container.shim and container.id not in self.exit_codes:
                watch = self.machine.processes.exit_code(container.processes[0])
                self.exit_codes[container.id] = self.duties.start(watch)

    def note_stopped(self, pod: Pod) -> None:
        self._ended_containers |= {container.id for container in pod.containers}
        self.stock.pods[pod.uid] = replace(pod, containers=())

    def once(
        self, step: Step, subject: str, work: Callable[[], Coroutine[Any, Any, None]]
    ) -> "asyncio.Task[None] | None":
        """Starts the work unless it was started before. It outlives a restart of the phase, but not of the process."""

        async def run(began: float) -> None:
            await work()
            self.checkpoint.note(step, began, subject, "finished")

        if not self.checkpoint.has(step, subject):
            self.checkpoint.note(step, now(), subject)
            self._once[step, subject] = self.duties.start(run(now()))
        return self._once.get((step, subject))

    def was_cut_off(self, step: Step, subject: str) -> bool:
        """Whether an earlier process began that work and didn't live to finish it."""
        return (step, subject) not in self._once and self.checkpoint.value(step, subject) is None

    def record(
        self,
        topic: Topic,
        subject: str,
        outcome: Outcome,
        detail: str = "",
        took: float | None = None,
        **facts: str | int,
    ) -> None:
        duration = None if took is None else round(took, 3)
        self.add(Entry(topic, subject, outcome, self.phase, self.elapsed, duration, detail, facts))

    def add(self, entry: Entry) -> None:
        self.checkpoint.add(entry)
        log_entry(self.report.id, entry)
        self.observer.recorded(entry)

    def remark(self, subject: str, detail: str, outcome: Outcome = Outcome.NOTED) -> None:
        """Records a note, unless the report has it already."""
        if not any((note.subject, note.detail) == (subject, detail) for note in self.report.about(Topic.NOTE)):
            self.record(Topic.NOTE, subject, outcome, detail)

    def record_failure(self, error: BaseException) -> None:
        self.remark("Failure", self.explain(error), Outcome.FAILED)

    def explain(self, error: BaseException) -> str:
        if isinstance(error, Error):
            return str(error)
        log.error("Unexpected error; the shutdown goes on", shutdown_id=self.report.id, exc_info=error)
        return f"unexpected {type(error).__name__}: {error}"

    @contextlib.contextmanager
    def despite_failure(self) -> Iterator[None]:
        """For a step that the rest of its phase can do without."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 - recorded, and with its traceback if it is a bug
            if self.api.is_open or not isinstance(error, ApiError):  # Its silence is on the record already.
                self.record_failure(error)

    def post_event(self, reason: str, message: str, *, warning: bool = False) -> None:
        async def post() -> None:
            with contextlib.suppress(ApiError):
                await self.api.call_for_pod(lambda: self.machine.api.post_event(reason, message, warning=warning))

        self.errands.start(post())

    def end_api(self) -> None:
        """Also for whoever takes over."""
        self.checkpoint.note(Step.API_ENDED, now())
        self.api.ended.set()

    def _record_silence(self, problem: str) -> None:
        self.end_api()
        self.remark("API", f"out of reach ({problem}); the remaining pods stop in place", Outcome.DEGRADED)
