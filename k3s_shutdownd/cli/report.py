"""`report`: what matters first, within 100 columns."""

import argparse
import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from k3s_shutdownd.cli.output import (
    Cell,
    Style,
    Styled,
    local_time,
    print_json,
    say,
    styled_outcome,
    styled_result,
    table,
    wrapped,
)
from k3s_shutdownd.core.errors import Error, StoreError
from k3s_shutdownd.core.report import EARLIER_DRAIN, ONGOING, OUTAGE, Entry, Outcome, Report, Result, Topic
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.core.text import counted, printable
from k3s_shutdownd.plan.way_back import outage_began_at
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import Reports, id_of
from k3s_shutdownd.store.way_back import load_ready_before

_NAME_WIDTH = 42
_BAR_WIDTH = 32


def report(arguments: argparse.Namespace, paths: Paths) -> int:
    reports = Reports(paths)
    if arguments.list:
        _list(reports, as_json=arguments.json)
        return _verdict(reports.latest()) if arguments.check else 0
    found = reports.read(_choose(reports.files(), arguments.which or 1))
    if arguments.json:
        print_json("Report", found.to_json())
    else:
        awaited = ready.shutdown_ids if (ready := load_ready_before(paths)) else ()
        for each in _with_earlier_drains(found, reports):
            if each is not found:
                say()
                say(Styled("The drain before it", Style.BOLD))
            if arguments.all:
                show_every_entry(each)
            else:
                show_report(each, is_awaited=each.id in awaited)
    return _verdict(found) if arguments.check else 0


def _with_earlier_drains(found: Report, reports: Reports) -> list[Report]:
    """A shutdown that finds the node drained has little to tell by itself."""
    story = [found]
    with contextlib.suppress(StoreError):
        while ids := [str(e.facts[EARLIER_DRAIN]) for e in story[-1].entries if EARLIER_DRAIN in e.facts]:
            if (drain := reports.find(ids[0])) is None or drain in story:
                break
            story.append(drain)
    return story


def _verdict(found: Report | None) -> int:
    return 0 if found and found.result is Result.CLEAN else 1


def _choose(files: Sequence[Path], which: int | str) -> Path:
    if not files:
        raise Error("no shutdown is on record yet")
    if isinstance(which, int):
        if which > len(files):
            raise Error(f"the history goes back only to number {len(files)}")
        return files[which - 1]
    matches = [file for file in files if id_of(file).startswith(which)]
    if len(matches) != 1:
        raise Error(f"{'several ids' if matches else 'none of the ids'} on this node begin with {which}; see --list")
    return matches[0]


def _list(reports: Reports, *, as_json: bool) -> None:
    items: list[Json] = []
    rows: list[Sequence[Cell]] = []
    for number, file in enumerate(reports.files(), 1):
        try:
            each = reports.read(file)
        except StoreError as error:
            items.append({"number": number, "error": str(error)})
            rows.append((str(number), "-", "-", Styled("unreadable", Style.BAD), "-", str(file)))
        else:
            items.append({"number": number, **each.heading()})
            when = local_time(each.started_at)
            rows.append((str(number), when, each.action, styled_result(each.result), f"{each.duration:.1f}s", each.id))
    if as_json:
        print_json("ReportList", {"items": items})
    elif rows:
        table(("N", "STARTED", "ACTION", "RESULT", "TOOK", "ID"), rows)
    else:
        say("No shutdown is on record yet.")


def show_report(report: Report, *, is_awaited: bool = False) -> None:
    """`is_awaited` says that the daemon is still waiting for its pods."""
    _heading(report)
    clean_notes = [note for note in report.about(Topic.NOTE) if note.outcome.is_clean]
    outages = [note for note in clean_notes if note.subject.startswith(OUTAGE)]
    _section("Problems", [(styled_outcome(each.outcome), _sentence(each)) for each in report.problems])
    _section("Down", [("", _outage(each, report, is_awaited=is_awaited)) for each in outages])
    _timeline([pod for pod in report.about(Topic.POD) if pod.duration is not None], report.duration)
    _section("Pods", [("", _sentence(each)) for each in report.about(Topic.POD) if each.outcome is Outcome.PLANNED])
    _section("Volumes", list(_volumes(report)))
    hooks = [("", str(hook)) for hook in report.about(Topic.HOOK) if hook.outcome.is_clean]
    caveats = [("", f"{pod.subject}: {pod.facts['caveat']}") for pod in report.entries if "caveat" in pod.facts]
    _section("Notes", [*caveats, *hooks, *(("", str(note)) for note in clean_notes if note not in outages)])


def show_every_entry(report: Report) -> None:
    _heading(report)
    for topic in Topic:
        if entries := report.about(topic):
            say()
            table(("START", "TOOK", topic.value.upper(), "OUTCOME", "DETAIL"), map(_cells, entries))


def _heading(report: Report) -> None:
    if report.result is Result.UNDRAINED:
        rows = [("Noticed:", f"{local_time(report.started_at)}, at the next boot of {report.node}")]
    else:
        began = f"{report.action} of {report.node}, at {local_time(report.started_at)}, through {report.trigger.value}"
        rows = [("Shutdown:", began), ("Took:", f"{report.duration:.1f} s of {report.deadline:.0f} s")]
    wrapped([("Result:", styled_result(report.result)), *rows, ("Id:", report.id)])


def _section(title: str, rows: Sequence[tuple[Cell, str]]) -> None:
    if rows:
        say()
        say(Styled(title, Style.BOLD))
        wrapped(rows, indent="  " if any(label for label, _ in rows) else "")


def _outage(outage: Entry, report: Report, *, is_awaited: bool) -> str:
    detail = outage.detail
    if is_awaited and ONGOING in outage.facts:
        detail = (
            f"still down, for {max(time.time() - outage_began_at(report, outage), outage.duration or 0):.0f} s so far"
        )
    return f"{outage.subject.removeprefix(OUTAGE)}: {detail}"


def _sentence(entry: Entry) -> str:
    kind = "" if entry.topic in (Topic.NOTE, Topic.POD, Topic.OVERRIDE) else f"{entry.topic.value} "
    claim = f" of {entry.facts['claim']}" if "claim" in entry.facts else ""
    return ": ".join(filter(None, (f"{kind}{entry.subject}{claim}", entry.detail)))


def _timeline(pods: Sequence[Entry], total: float) -> None:
    """Each bar runs from when the pod was told to stop until it had."""
    if pods:
        say()
        scale = f"0 s{f'{total:.1f} s':>{_BAR_WIDTH - 1}}"
        table(("Pods", scale, "", ""), [_bar_row(pod, total) for pod in sorted(pods, key=_start)])


def _bar_row(pod: Entry, total: float) -> tuple[Cell, ...]:
    step = max(total, 0.1) / _BAR_WIDTH
    first = min(int(_start(pod) / step), _BAR_WIDTH - 1)
    length = max(1, min(math.ceil(pod.at / step), _BAR_WIDTH) - first)
    bar = f"|{' ' * first + '=' * length:{_BAR_WIDTH}}|"
    how = str(pod.facts.get("method", "")) if pod.outcome.is_clean else styled_outcome(pod.outcome)
    return f"  {_shortened(printable(pod.subject), _NAME_WIDTH - 2)}", bar, f"{pod.duration:6.1f} s", how


def _shortened(name: str, width: int) -> str:
    """The end of a pod's name tells it from its siblings."""
    return name if len(name) <= width else f"{name[: width - 9]}...{name[-6:]}"


def _volumes(report: Report) -> Iterator[tuple[str, str]]:
    entries = [each for each in report.entries if each.topic in (Topic.MOUNT, Topic.VOLUME) and each.outcome.is_clean]
    named = {str(each.facts.get("claim") or each.subject): each for each in entries if _is_a_volume(each)}
    for name, last in named.items():
        yield "", f"{name}: {last.detail or last.outcome.value} after {last.at:.1f} s"
    if others := sum(not _is_a_volume(each) for each in entries):
        yield "", f"{counted(others, 'other mount' if named else 'mount')} taken down; --all lists every entry"


def _is_a_volume(entry: Entry) -> bool:
    return "claim" in entry.facts or entry.topic is Topic.VOLUME


def _cells(entry: Entry) -> tuple[Cell, ...]:
    took = "-" if entry.duration is None else f"{entry.duration:.2f}s"
    return f"{_start(entry):.2f}s", took, entry.subject, styled_outcome(entry.outcome), entry.detail


def _start(entry: Entry) -> float:
    return max(0, entry.at - (entry.duration or 0))
