"""`report` shows a past shutdown, and what matters most comes first."""

import argparse
import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from k3s_shutdownd.cli.main import width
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
)
from k3s_shutdownd.core.errors import Error, StoreError
from k3s_shutdownd.core.report import (
    EARLIER_DRAIN,
    ONGOING,
    OUTAGE,
    REPLACED,
    Entry,
    Outcome,
    Report,
    Result,
    Topic,
    action_in_words,
)
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.core.text import counted, in_words, printable
from k3s_shutdownd.plan.way_back import outage_began_at
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import Reports, id_of
from k3s_shutdownd.store.way_back import load_ready_before

_BESIDE_THE_BAR = 24
"""A row of the timeline needs this many columns for its indent, the pod's time and how the pod stopped."""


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
            if arguments.verbose:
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
            when, action = local_time(each.started_at), action_in_words(each.action)
            rows.append((str(number), when, action, styled_result(each.result), in_words(each.duration), each.id))
    if as_json:
        print_json("ReportList", {"items": items})
    elif rows:
        table(("N", "STARTED", "ACTION", "RESULT", "TOOK", "ID"), rows)
    else:
        say("No shutdown is on record yet.")


def show_report(report: Report, *, is_awaited: bool = False) -> None:
    """`is_awaited` says that the daemon is still waiting for its pods."""
    _heading(report)
    clean_notes = [note for note in report.about(Topic.NOTE) if note.outcome.is_clean and not note.explains_a_setting]
    outages = [note for note in clean_notes if note.subject.startswith(OUTAGE)]
    _section("Problems", rows=[(styled_outcome(each.outcome), _sentence(each)) for each in report.problems])
    _section("Outages", [_outage(each, report, is_awaited=is_awaited) for each in outages])
    replaced = {note.subject for note in clean_notes if note.detail == REPLACED}
    _timeline([pod for pod in report.about(Topic.POD) if pod.duration is not None], replaced, report.duration)
    _section("Pods", [_sentence(each) for each in report.about(Topic.POD) if each.outcome is Outcome.PLANNED])
    _section("Volumes", list(_volumes(report)))
    hooks = [str(hook) for hook in report.about(Topic.HOOK) if hook.outcome.is_clean]
    caveats = [f"{pod.subject}: {pod.facts['caveat']}" for pod in report.entries if "caveat" in pod.facts]
    notes = [str(note) for note in clean_notes if note not in outages and note.detail != REPLACED]
    _section("Notes", [*caveats, *hooks, *notes])


def show_every_entry(report: Report) -> None:
    _heading(report)
    for topic in Topic:
        if entries := report.about(topic):
            say()
            table(("START", "TOOK", topic.value.upper(), "OUTCOME", "DETAIL"), map(_cells, entries))


def _heading(report: Report) -> None:
    when = local_time(report.started_at)
    rows: list[tuple[str, Cell]]
    if report.result is Result.UNDRAINED:
        rows = [("Result:", styled_result(report.result)), ("Noticed:", f"{when}, at the next boot of {report.node}")]
    else:
        took = "" if report.result is Result.UNFINISHED else f", took {in_words(report.duration)}"
        what = f"{action_in_words(report.action)} of {report.node} at {when}, started by {report.started_by}"
        rows = [("Result:", styled_result(report.result, took)), ("What:", what)]
    table((), [*rows, ("Id:", report.id)])


def _section(title: str, lines: Sequence[str] = (), *, rows: Sequence[Sequence[Cell]] = ()) -> None:
    if lines or rows:
        say()
        say(Styled(title, Style.BOLD))
        table((), rows, indent=2)
        for line in lines:
            say(line, label="  ")


def _outage(outage: Entry, report: Report, *, is_awaited: bool) -> str:
    detail = outage.detail
    if is_awaited and ONGOING in outage.facts:
        seconds = max(time.time() - outage_began_at(report, outage), outage.duration or 0)
        detail = f"still down, for {in_words(seconds)} so far"
    return f"{outage.subject.removeprefix(OUTAGE)}: {detail}"


def _sentence(entry: Entry) -> str:
    kind = {Topic.NOTE: "", Topic.POD: "", Topic.PHASE: "", Topic.OVERRIDE: "the PDB of "}
    claim = f" of {entry.facts['claim']}" if "claim" in entry.facts else ""
    subject = kind.get(entry.topic, f"{entry.topic.value} ") + entry.title + claim
    return f"{subject}: {entry.detail}" if entry.detail else subject


def _timeline(pods: Sequence[Entry], replaced: set[str], total: float) -> None:
    """Each bar runs from when the pod was told to stop until it had."""
    longest = max((len(printable(pod.subject)) for pod in pods), default=0)
    name_width = min(longest, width() * 2 // 5)
    bar_width = max(4, width() - name_width - _BESIDE_THE_BAR - len("||  "))
    rows = [
        (
            _shortened(printable(pod.subject), name_width),
            _bar(pod, total, bar_width),
            in_words(pod.duration or 0),
            _how_it_stopped(pod, replaced),
        )
        for pod in sorted(pods, key=_start)
    ]
    _section(f"Pods, over {in_words(total)}", rows=rows)


def _how_it_stopped(pod: Entry, replaced: set[str]) -> Cell:
    if not pod.outcome.is_clean:
        return styled_outcome(pod.outcome)
    return "handed over" if pod.subject in replaced else str(pod.facts.get("method", ""))


def _bar(pod: Entry, total: float, columns: int) -> str:
    step = max(total, 0.1) / columns
    first = min(int(_start(pod) / step), columns - 1)
    length = max(1, min(math.ceil(pod.at / step), columns) - first)
    return f"|{' ' * first + '=' * length:{columns}}|"


def _shortened(name: str, columns: int) -> str:
    """The end of a pod's name tells it from its siblings."""
    return name if len(name) <= columns else f"{name[: max(1, columns - 9)]}...{name[-6:]}"


def _volumes(report: Report) -> Iterator[str]:
    entries = [each for each in report.entries if each.topic in (Topic.MOUNT, Topic.VOLUME) and each.outcome.is_clean]
    named = {each.facts.get("claim", each.subject): each for each in entries if _is_a_volume(each)}
    for name, last in named.items():
        yield f"{name}: {last.detail or last.outcome.value} after {in_words(last.at)}"
    if others := sum(not _is_a_volume(each) for each in entries):
        yield f"{counted(others, 'mount' if others == len(entries) else 'other mount')} unmounted; --verbose lists them"


def _is_a_volume(entry: Entry) -> bool:
    return "claim" in entry.facts or entry.topic is Topic.VOLUME


def _cells(entry: Entry) -> tuple[Cell, ...]:
    took = "-" if entry.duration is None else f"{entry.duration:.2f} s"
    return f"{_start(entry):.2f} s", took, entry.title, styled_outcome(entry.outcome), entry.detail


def _start(entry: Entry) -> float:
    return max(0, entry.at - (entry.duration or 0))
