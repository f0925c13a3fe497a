"""One pod's state, and the entry that it ends in."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto

from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.model.report import Entry, Outcome, Topic
from k3s_shutdownd.model.stops import Stop
from k3s_shutdownd.shutdown.pods.runs import KILLED_BY_SIGKILL, Run


class State(Enum):
    UNTOLD = auto()
    """Nobody has told it to stop. It may have nothing running."""
    EVICTED = auto()
    """kubelet is stopping it."""
    STOPPING = auto()
    """We are."""
    STOPPED = auto()
    """Nothing of it runs, but kubelet may yet start a container, so its entry waits."""
    RECORDED = auto()


class Means(str, Enum):
    EVICTED = "evicted"
    IN_PLACE = "in place"
    BY_SIGNALS = "by signals"


@dataclass(frozen=True)
class Notice:
    """How a pod was told to stop."""

    means: Means
    stop: Stop
    at: float
    grace: int


@dataclass(eq=False)
class TrackedPod:
    description: Pod
    state: State = State.UNTOLD
    runs: dict[str, Run] = field(default_factory=dict)
    notice: Notice | None = None
    stopped_in: str = ""
    """The phase."""

    @property
    def running(self) -> list[Run]:
        return [run for run in self.runs.values() if run.is_running]

    @property
    def pod(self) -> Pod:
        """With the containers that run now."""
        return replace(self.description, containers=[run.container for run in self.running])

    @property
    def told_runs(self) -> list[Run]:
        """Those that ran when the pod was told, or began later."""
        return [r for r in self.runs.values() if self.notice and (r.ended_at is None or r.ended_at >= self.notice.at)]

    @property
    def has_started_fully(self) -> bool:
        """kubelet restarts nothing in a pod that is terminating, so then no container can follow."""
        names = {run.container.name for run in self.told_runs}
        return bool(names) and names >= set(self.description.container_names)

    async def exited(self) -> None:
        while running := self.running:
            await running[0].exited()

    def entry(self, now: float) -> tuple[Entry, float]:
        """With the time at which the pod ended."""
        notice, runs = self.notice, self.told_runs
        assert notice
        ended = max((run.ended_at or now for run in runs), default=notice.at)
        endings = ", ".join(f"{run.container.name} {_ending(run, notice)}" for run in runs)
        losses = list(notice.stop.gives_up)
        if runs and self.description.runs_to_completion:
            losses.append("it was interrupted before it had finished")
            endings += f"; {losses[-1]}"
        facts = {"class": notice.stop.verdict.pod_class.value, "method": notice.means.value}
        entry = Entry(
            Topic.POD,
            str(self.description),
            Outcome.KILLED if any(_was_killed(run, notice) for run in runs) else Outcome.STOPPED,
            self.stopped_in,
            duration=ended - notice.at,
            detail=f"{notice.means.value} ({notice.stop.reason}); {endings or 'no container was seen running'}",
            facts={**facts, "grace": notice.grace, **({"caveat": "; ".join(losses)} if losses else {})},
        )
        return entry, ended


def _was_killed(run: Run, notice: Notice) -> bool:
    if run.exit_code is not None:
        return run.exit_code == KILLED_BY_SIGKILL
    # Where kubelet did the killing and has removed the container since, only the clock can tell.
    overstayed = (run.ended_at or 0) >= max(notice.at, run.started_at) + notice.grace
    return run.was_sent_kill or (notice.means is Means.EVICTED and overstayed)


def _ending(run: Run, notice: Notice) -> str:
    if _was_killed(run, notice):
        return f"was killed at its limit of {notice.grace} s"
    return "exited" if run.exit_code is None else f"exited with {run.exit_code}"
