"""This module tells whether the pods that were ready before a shutdown, or their replacements, are ready again."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.report import ONGOING, Entry, Report
from k3s_shutdownd.core.schema import Timestamp, camel_case, not_empty
from k3s_shutdownd.core.text import in_words


@dataclass(frozen=True)
class ReadyWorkload:
    name: str
    """It has its namespace in front."""
    controller: str | None
    pods: Sequence[str]
    """The pods whose objects have these uids were ready on this node."""

    @property
    def namespace(self) -> str:
        return self.name.partition("/")[0]


@camel_case
@dataclass(frozen=True)
class ReadyBefore:
    shutdown_ids: Annotated[Sequence[str], not_empty]
    """There are several if the node was drained first, and powered off later."""
    began_at: Timestamp
    """This time is by the API server's clock. A pod that is no older counts as a replacement."""
    workloads: Sequence[ReadyWorkload]

    def why_not_whole(self, workload: ReadyWorkload, pods: Iterable[Pod], *, may_be_replaced: bool) -> str | None:
        """Once a replacement can't be expected any more, a workload with no pod to wait for has been scaled down."""
        own = self._successors(workload, pods)
        if self.is_whole(workload, own):
            return None
        # A controller leaves a failed pod standing beside its replacement.
        if unready := [pod for pod in own if not pod.is_serving and not (pod.finished and pod.controller)]:
            return min(unready, key=lambda pod: (pod.terminating, str(pod))).unreadiness
        return f"{workload.name} has no replacement yet" if workload.controller and may_be_replaced else None

    def is_whole(self, workload: ReadyWorkload, pods: Iterable[Pod]) -> bool:
        return sum(pod.is_serving for pod in self._successors(workload, pods)) >= len(workload.pods)

    def _successors(self, workload: ReadyWorkload, pods: Iterable[Pod]) -> list[Pod]:
        own = (pod for pod in pods if (pod.workload, pod.controller) == (workload.name, workload.controller))
        return [pod for pod in own if pod.object_uid in workload.pods or pod.created >= self.began_at]


def ready_workloads(pods: Iterable[Pod]) -> list[ReadyWorkload]:
    """A pod that runs to completion is left out, since it needn't ever be ready again."""
    uids: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    for pod in sorted(pods, key=str):
        if pod.object_uid and pod.is_serving and not pod.runs_to_completion:
            uids[pod.workload, pod.controller].append(pod.object_uid)
    return [ReadyWorkload(name, controller, own) for (name, controller), own in uids.items()]


def ongoing_outages(report: Report) -> list[Entry]:
    return [entry for entry in report.entries if ONGOING in entry.facts]


def outage_began_at(report: Report, outage: Entry) -> float:
    """Goes by the node's wall clock, since no other spans a boot."""
    return report.started_at + outage.at - (outage.duration or 0)


def end_outage(report: Report, subject: str, wall_clock: float, until: str) -> None:
    """`until` completes "until". A clock that has gone back tells nothing, and the outage keeps its lower bound."""
    for index, entry in enumerate(report.entries):
        seconds = round(wall_clock - outage_began_at(report, entry), 3)
        if entry.subject == subject and ONGOING in entry.facts:
            report.entries[index] = replace(entry, facts={})
            if seconds >= (entry.duration or 0):
                detail = f"{in_words(seconds)}, until {until}"
                report.entries[index] = replace(entry, duration=seconds, detail=detail, facts={})
